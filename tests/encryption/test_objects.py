"""What an encrypted remote shows, and that every change to it is found."""

import ast
import base64
import hashlib
import json
import shutil
import socket
import zlib
from pathlib import Path

import pytest
import zstandard
from support.dataplane import MIB, bf16, drift, noise, safetensors, weights
from support.volumes import Volume, flip, objects, restored

from ckptfs.errors import Damaged, KeyRefused
from ckptfs.remote import RemoteSpec
from ckptfs.repository import lease, records, roles
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs.repository.encryption import VolumeKey
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import open_reader
from ckptfs_accel import Codec
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.tools.verify.report import verify, verify_and_repair
from ckptfs_lifecycle.transfer.importer import import_tree

NAME = "project-nightingale"


def train(volume):
    """Save files that take each kind of chunk: raw, compressed, a keyframe, a delta and a rounded copy."""
    first = weights(1)
    with volume.writing() as writing:
        volume.save(f"{NAME}/step-1/model.safetensors", safetensors(secret_layer=first), writing)
        volume.save(f"{NAME}/step-2/model.safetensors", safetensors(secret_layer=drift(first, 2)), writing)
        volume.save(f"{NAME}/export.safetensors", safetensors(secret_layer=bf16(first)), writing)
        volume.save(f"{NAME}/noise", noise(30_000), writing)
        volume.save(f"{NAME}/notes.txt", b"the loss is 1.9\n" * 100, writing)


def known(volume):
    """Return, by kind, what somebody who had the files and knew the nodes would look for."""
    with volume.store() as store:
        places = [place for name in volume.files for place in volume.places(name)]
        assert {Codec.RAW, Codec.ZSTD, Codec.PLANES, Codec.DELTA, ROUNDED} <= {p.chunk.codec for p in places}
        sums = [hashlib.sha256(data).digest() for data in volume.files.values()]
        return {
            "name": [NAME.encode(), b"model.safetensors", b"secret_layer"],
            "bytes": [b"the loss is", *(noise(30_000)[at : at + 12] for at in range(0, 29_000, 1000))],
            "hash": [place.chunk.hash[:12] for place in places],
            "sha256": sums,
            "sample": [place.chunk.sketch[:12] for place in places if place.chunk.sketch],
            "node": [store.id.encode(), f'"{socket.gethostname()}"'.encode(), bytes(volume.remotes[0])],
        }


def readings(data):
    """Yield an object as it is, and whatever zstd frames it has."""
    yield data
    at = -1
    while (at := data.find(zstandard.FRAME_HEADER, at + 1)) >= 0:
        try:
            yield zstandard.ZstdDecompressor().decompressobj().decompress(data[at:])
        except zstandard.ZstdError:
            continue


def shown(volume, wanted):
    """Return the kinds of `wanted` that some object of a remote, or its key, has in some spelling."""
    files = [path for remote in volume.remotes for path in remote.rglob("*") if path.is_file()]
    texts = [text for path in files for text in readings(path.read_bytes())]
    texts += [bytes(path.relative_to(volume.path.parent)) for path in files]
    spellings = (bytes, lambda each: each.hex().encode(), base64.b64encode)
    return {
        kind
        for kind, needles in wanted.items()
        if any(spell(needle) in text for needle in needles for spell in spellings for text in texts)
    }


def test_no_object_shows_a_name_a_byte_a_hash_or_a_key(volume, key_file, tmp_path, monkeypatch):
    volume.flags["sha256"] = True
    train(volume)
    with volume.store() as store:
        secrets = [store.keyring.volume_key().secret, bytes.fromhex(key_file.read_text().strip()[-64:])]
    assert shown(volume, known(volume) | {"key": secrets}) == set()
    for remote in volume.remotes:
        assert restored(remote) == volume.files
        for data in objects(remote, "packs").values():
            assert len(zlib.compress(data)) >= len(data)

    monkeypatch.delenv("CKPTFS_KEY_FILE")  # The same search finds every kind in a plain volume.
    plain = Volume(tmp_path / "plain store", tmp_path / "plain", tmp_path / "plain replica", sha256=True)
    train(plain)
    assert shown(plain, wanted := known(plain)) == wanted.keys()


def test_no_module_opens_a_remote_without_the_key_by_oversight():
    """Such a repository would write in the clear. `open_repository` in store/remotes.py passes the key."""
    top = Path(__file__).parents[2]
    keyless = {
        str(path.relative_to(top / folder))
        for folder in ("ckptfs", "lifecycle", "cli")
        for path in (top / folder).rglob("*.py")
        if "Repository" in (text := path.read_text())
        for call in ast.walk(ast.parse(text))
        if isinstance(call, ast.Call) and len(call.args) == 1
        if ast.unparse(call.func) in ("Repository", "Repository.open")
    }
    only_identify = {
        "repository/repository.py",
        "store/keyring.py",
        "ckptfs_lifecycle/tools/doctor/remotes.py",
    }
    assert keyless == only_identify


def test_a_record_of_any_kind_is_sealed_and_opens_only_under_its_own_key(tmp_path):
    key = VolumeKey.for_new_volume()
    repository = Repository.open(RemoteSpec(str(tmp_path)), lambda: key)
    new = [(b"z a later kind", noise(40))]
    (part,), _ = repository.write_segment(1, new)
    assert repository.read_part(part) == new and new[0][1] not in (tmp_path / part).read_bytes()
    shutil.copy(tmp_path / part, tmp_path / "meta/other")
    with pytest.raises(Damaged):
        repository.read_part("meta/other")
    with pytest.raises(KeyRefused):
        repository.without_key().read_part(part)
    (forged,), _ = repository.without_key().write_segment(1, [(records.path_key(b"x"), None)])
    with pytest.raises(Damaged):
        repository.read_part(forged)


def test_every_flipped_byte_of_a_pack_or_a_lease_is_found(tmp_path):
    key = VolumeKey.for_new_volume()
    repository = Repository.open(RemoteSpec(str(tmp_path)), lambda: key)
    pack, payloads = repository.new_pack(1), {b"a" * 32: b"same", b"b" * 32: b"", b"c" * 32: b"same"}
    for hash, payload in payloads.items():
        pack.add(Chunk(hash, 0, 0, 9, Codec.RAW), payload)
    pack.seal()
    repository.write_pack(pack)
    data = repository.read_pack(pack.name)
    assert len(data) == pack.size and repository.pack_index(pack.name, data) == pack.chunks
    assert repository.read_payloads(pack.name, pack.chunks) == payloads
    assert len({data[chunk.start :][:4] for chunk in pack.chunks[::2]}) == 2  # No nonce is used twice.
    for at in range(len(data)):
        changed = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        if repository.split_pack(pack.name, changed, pack.chunks) == payloads:
            with pytest.raises(Damaged):
                repository.pack_index(pack.name, changed)

    lease.claim(repository, "store", 30)
    assert lease.current_holder(repository).store == "store"
    for at in range((epoch := tmp_path / "epochs/00000001").stat().st_size):
        flip(epoch, at)
        assert lease.current_holder(repository).host == "an unknown host"
        flip(epoch, at)


def swap(paths):
    first, second = (path.read_bytes() for path in paths[:2])
    paths[0].write_bytes(second)
    paths[1].write_bytes(first)


HARMS = {
    "changed": lambda paths: flip(paths[0]),
    "cut": lambda paths: paths[0].write_bytes(paths[0].read_bytes()[:-1]),
    "swapped": swap,
    "deleted": lambda paths: paths[0].unlink(),
}


@pytest.mark.slow(on="changed")
@pytest.mark.slow(on="cut")
@pytest.mark.slow(on="deleted")
@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_object_is_found_and_repaired(volume, primary, harm):
    with volume.writing() as writing:
        for seed in range(2):  # Two packs of the same size, which only their content tells apart.
            volume.save(f"file{seed}", noise(20_000, seed), writing)
    packs = [primary / volume.places(f"file{seed}")[0].pack for seed in range(2)]
    slot = next(primary.glob("keys/*.copy"))
    snapshots = sorted(primary.glob("snapshots/*[0-9]"), reverse=True)
    for paths in (packs, snapshots, [slot, snapshots[-1]]):
        HARMS[harm](paths)
    with volume.store() as store:
        found = {(problem.kind, problem.key) for problem in verify(store, b"", 1, print).found.problems}
    names = [str(path.relative_to(primary)) for path in (packs[0], snapshots[0], slot)]
    assert found >= set(zip(("pack", "metadata", "key"), names, strict=True))
    with volume.store() as store:
        assert verify_and_repair(store, b"", 1, print).exit_code == 0
    assert restored(primary) == volume.files


@pytest.mark.slow
def test_with_no_good_copy_a_read_fails_and_the_rest_of_the_pack_is_saved(volume, primary, replica):
    volume.save("large", data := noise(9 * MIB))
    places = volume.places("large")
    which = next(n for n, place in enumerate(places[:-1]) if place.pack == places[n + 1].pack)
    for remote in (primary, replica):
        volume.damage(remote, "large", which)
    with volume.store() as store:
        report = verify_and_repair(store, b"", 1, print)
        assert report.left.files == {b"large": True}
        reader, extents = open_reader(store), store.catalog.chunks.extents(volume.version("large").id)
        with pytest.raises(Damaged):
            reader.read(extents, extents[which].offset, 1)
        at = extents[which + 1].offset + 5
        assert reader.read(extents, at, 100) == data[at : at + 100]
        reader.close()
    assert volume.places("large")[which + 1].pack != places[which + 1].pack


def test_dedup_and_gc_work_and_a_new_pack_is_not_rewritten(volume, primary, replica, tmp_path):
    (source := tmp_path / "source").mkdir()
    files = {name: noise(50_000, seed) for seed, name in enumerate("abc")}
    for name, data in files.items():
        (source / name).write_bytes(data)
    with volume.writing() as writing:
        import_tree(writing, source, b"")
        volume.files |= files
        before = objects(primary, "packs")
        volume.save("copy", files["b"], writing)
        assert objects(primary, "packs") == before
        volume.remove_and_collect("a", writing)
        after = objects(primary, "packs")
        assert after.keys() - before.keys() and sum(map(len, after.values())) < 101_000
        assert not collect(writing.store, writing.publisher()).rewritten_bytes
    assert objects(replica, "packs") == after
    assert restored(primary) == restored(replica) == volume.files


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["deleted", "damaged"])
def test_without_its_marker_the_volume_is_still_encrypted(volume, primary, replica, harm, monkeypatch):
    for remote in (primary, replica):
        marker = remote / "ckptfs.json"
        sound = marker.read_bytes()
        marker.unlink() if harm == "deleted" else flip(marker, 30)
        assert roles.describe(Repository.open(RemoteSpec(str(remote))), print).encrypted
        assert restored(remote) == volume.files
    with volume.store() as store:
        assert verify_and_repair(store, b"", 0, print).exit_code == 0
    assert (primary / "ckptfs.json").read_bytes() == sound and "encryption" in json.loads(sound)["features"]


def test_a_marker_that_denies_the_encryption_makes_nobody_write_in_the_clear(volume, primary, tmp_path):
    repository = Repository.open(RemoteSpec(str(primary)))
    repository.replace_marker(repository.marker_for(repository.read_volume()))
    with pytest.raises(KeyRefused):
        Volume(tmp_path / "new", primary).save("x", noise(99))
    volume.save("second", noise(99))
    assert not any(noise(99) in data for data in objects(primary).values())
    with volume.store() as store:
        assert [problem.kind for problem in verify_and_repair(store, b"", 0, print).found.problems] == [
            "marker"
        ]
    assert restored(primary) == volume.files
