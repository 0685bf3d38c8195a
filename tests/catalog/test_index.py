"""The index in parts: a node loads what it reads, and loses nothing by what it has not loaded."""

import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import safetensors.numpy
from support.live import noise
from support.volumes import Volume, flip, objects, restored

from ckptfs.catalog import lazy_index, limits
from ckptfs.catalog.garbage import Garbage
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.published import Published
from ckptfs.data.write import packer
from ckptfs.errors import CkptfsError, Damaged, Unreachable
from ckptfs.store.contents import Contents
from ckptfs.store.remotes import open_reader
from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.publish.index import IndexUpdate
from ckptfs_lifecycle.retention.gc import collector
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.follower import Follower
from ckptfs_lifecycle.session.index_loading import IndexLoading
from ckptfs_lifecycle.tools.verify import checker, repair
from ckptfs_lifecycle.transfer.importer import import_tree

PART_BYTES = 500
EAGER = {"grace": "0", "max_unused": "0"}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(limits, "INDEX_PART_BYTES", PART_BYTES)
    monkeypatch.setattr(limits, "INDEX_WAIT_BYTES", 0)
    monkeypatch.setattr(packer, "BYTES_PER_INDEX_BYTE", 1 << 40)
    monkeypatch.setattr(lazy_index, "_RECHECK_PAUSES", (0,))


def quiet(_):
    pass


def weights(step, model=0):
    """Successive steps of a model differ a little, so that each is stored as deltas."""
    start = np.random.default_rng(model).normal(size=(3, 70_000)).astype(np.float32)
    drift = np.random.default_rng([model, step]).normal(size=start.shape).astype(np.float32)
    return safetensors.numpy.save({f"w{n}": row for n, row in enumerate(start + 1e-5 * drift)})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Three models of three steps each."""
    top = tmp_path_factory.mktemp("original")
    made = Volume(top / "first", top / "primary", **EAGER)
    with pytest.MonkeyPatch.context() as patch, made.writing() as writing:
        patch.setattr(limits, "INDEX_PART_BYTES", PART_BYTES)
        for model, name in enumerate("abc"):
            for step in range(3):
                made.save(name + "xyz"[step], weights(step, model), writing)
    assert made.places("ay")[-1].chunk.base
    return made


@pytest.fixture
def volume(original, tmp_path, primary):
    shutil.copytree(original.path.parent, tmp_path, dirs_exist_ok=True)
    made = Volume(tmp_path / "first", primary, **EAGER)
    made.files = dict(original.files)
    made.sync()
    return made


def successor(volume, name="second", **flags):
    made = Volume(volume.path.with_name(name), *volume.remotes, **EAGER, **flags)
    made.files = volume.files
    return made


@contextmanager
def reader(volume, name="reader"):
    with successor(volume, name, read_only=True).store() as store:
        attach.catch_up(store, attach.open_volume(store, quiet), quiet)
        yield store


def version_of(store, name):
    return store.catalog.tree.resolve(name.encode()).version


def read(store, name):
    with Contents(store) as contents:
        return contents.read(version_of(store, name), 0, 1 << 30)


def loaded(store):
    parts = store.catalog.chunks.parts
    return len(parts.all()) - len(parts.next_unloaded(1000))


def problems(writing):
    return checker.check(writing.store, b"", 1, quiet).problems


def test_a_new_node_loads_only_the_parts_that_it_reads(volume, new_catalog):
    with volume.store() as store:
        savings = store.catalog.chunks.savings()
    with successor(volume, catalog=new_catalog()).writing() as writing:
        store = writing.store
        assert loaded(store) == 0 and store.catalog.chunks.savings() == savings
        with store.catalog.read():
            assert read(store, "ay") == volume.files["ay"]
        assert 0 < loaded(store) < len(store.catalog.chunks.parts.all()) / 2
        assert store.catalog.chunks.savings() == savings
        assert not store.catalog.chunks.with_bad_extents([v.id for v in store.catalog.versions.all()])
        with pytest.raises(Damaged, match="gc stopped"):
            Garbage(store.catalog).require_whole_index()
        assert not problems(writing)


def test_a_chunk_is_found_although_the_hints_are_wrong(volume, monkeypatch):
    monkeypatch.setattr(lazy_index.LazyIndex, "_hints", lambda *_: [])
    assert restored(*volume.remotes) == volume.files


def test_extents_that_are_not_loaded_are_never_taken_for_zeros(volume, primary):
    with reader(volume) as store:
        clone = store.catalog.versions.clone(version_of(store, "bx"), None)
        away = primary.rename(primary.with_name("away"))
        with pytest.raises(CkptfsError, match="primary"):
            store.catalog.chunks.extents(clone)
        away.rename(primary)
        with Contents(store) as contents:
            assert contents.read(clone, 0, 1 << 30) == volume.files["bx"]


def test_a_chunk_that_is_stored_twice_ends_in_one_place(volume, primary):
    """The keyframe comes again after its own delta, which would close a cycle if it could have a base."""
    second = successor(volume)
    with second.writing() as writing:
        for name, step in (("again", 1), ("first again", 0), ("new", 7)):
            second.save(name, weights(step), writing)
        assert not writing.store.catalog.chunks.parts.is_whole()
    assert not any(place.chunk.base for place in second.places("new"))
    assert restored(primary) == volume.files
    before = sum(map(len, objects(primary, "packs").values()))
    third = successor(volume, "third")
    with third.writing() as writing:
        collect(writing.store, writing.publisher())
        assert not problems(writing)
        third.save("later", weights(8), writing)
    assert third.places("later")[-1].chunk.base
    assert sum(map(len, objects(primary, "packs").values())) < before
    assert restored(primary) == volume.files


def test_a_new_copy_of_a_chunk_is_kept_in_place_of_one_whose_pack_has_vanished(volume, primary):
    (primary / volume.places("ax")[-1].pack).unlink()
    second = successor(volume)
    with second.writing() as writing:
        second.save("again", weights(0), writing)
        collect(writing.store, writing.publisher())
    assert restored(primary) == volume.files


def test_an_upload_waits_for_an_index_that_is_small_beside_it(volume, monkeypatch):
    monkeypatch.setattr(packer, "BYTES_PER_INDEX_BYTE", 10)
    (second := successor(volume)).save("next", weights(3))
    assert second.places("next")[-1].chunk.base


def test_a_writer_loads_the_rest_while_nothing_is_being_saved(volume):
    with successor(volume).writing() as writing:
        store, loading = writing.store, IndexLoading(writing.store, lambda: True)
        store.catalog.changes.make_due()
        assert loading.step() and loaded(store) == 0
        assert any(loading.step() is None for _ in range(20))
        assert store.catalog.chunks.parts.is_whole()


def save_together(volume, writing, names):
    """Files that share a pack, so that gc must repack when some go."""
    (source := volume.path.with_name("source")).mkdir()
    for name in names:
        (source / name).write_bytes(noise(30_000, name))
        volume.files[f"d/{name}"] = noise(30_000, name)
    import_tree(writing, source, b"d")


def remove(volume, writing, *paths):
    tree = writing.store.catalog.tree
    for path in paths:
        directory, _, name = path.rpartition("/")
        tree.remove(tree.resolve(directory.encode()).id, name.encode(), 0)
        del volume.files[path]


def test_a_reader_goes_on_after_gc_has_replaced_the_parts_of_its_snapshot(volume, primary, monkeypatch):
    monkeypatch.setattr(collector, "CHUNKS_A_COMMIT", 1)
    with volume.writing() as writing:
        save_together(volume, writing, "pqrstuvw")
    with reader(volume) as store:
        with volume.writing() as writing:
            remove(volume, writing, "d/p", "d/q", "d/r", "cz")
            assert collect(writing.store, writing.publisher()).rewritten_bytes
            volume.save("last", weights(0, 9), writing)
        assert not all((primary / part.key).exists() for part in last_snapshot(store.catalog).parts)
        assert read(store, "d/s") == volume.files["d/s"]
        Follower(store).follow()
        assert {name: read(store, name) for name in volume.files} == volume.files
    with reader(volume, "new") as store:
        assert read(store, "d/s") == volume.files["d/s"]
        assert loaded(store) <= 2  # The hints have followed the chunk.


def test_a_writer_that_was_overtaken_takes_a_replaced_part_for_no_damage(volume):
    (second := successor(volume)).sync()
    with successor(volume, "third").writing() as writing:
        remove(volume, writing, "cx", "cy", "cz")
        collect(writing.store, writing.publisher())
    with second.store() as store, pytest.raises(CkptfsError, match="Another node has written") as caught:
        read(store, "cz")
    assert not isinstance(caught.value, Damaged)


def test_gc_leaves_no_part_in_an_emptied_volume(volume, primary):
    second = successor(volume)
    with second.writing() as writing:
        remove(second, writing, *list(second.files))
        collect(writing.store, writing.publisher())
        assert last_snapshot(writing.store.catalog).parts == ()
    assert sum(map(len, objects(primary).values())) < 1500


def test_a_new_node_knows_which_files_have_a_bad_chunk(volume):
    with volume.writing() as writing:
        writing.store.catalog.chunks.mark_bad(volume.places("ax")[-1].chunk.hash)
        writing.sync()
    with reader(volume) as store:
        versions = {version_of(store, name): name for name in volume.files}
        assert {versions[v] for v in store.catalog.chunks.with_bad_extents(versions)} == {"ax", "ay", "az"}


def test_a_lost_part_costs_only_its_files_until_the_writer_repairs_it(volume, primary):
    with volume.store() as store:
        number = store.catalog.published.version(version_of(store, "cz")).part
        (key,) = (part.key for part in store.catalog.chunks.parts.all() if part.number == number)
    flip(primary / key)
    assert restored(primary) == volume.files
    (primary / f"{key}.copy").unlink()
    with successor(volume).writing() as writing:
        assert read(writing.store, "ax") == volume.files["ax"]
        with pytest.raises(Damaged, match=key):
            read(writing.store, "cz")
        before = objects(primary, "packs")
        with pytest.raises(Damaged, match=key):
            collect(writing.store, writing.publisher())
        assert objects(primary, "packs") == before
    with volume.writing() as writing:
        found = checker.check(writing.store, b"", 0, quiet)
        assert {problem.key for problem in found.problems} == {key, f"{key}.copy"}
        repair.repair(writing.store, writing.publisher(), found)
        assert not problems(writing)
    assert restored(primary) == volume.files


def test_a_replica_gets_what_the_writer_had_not_loaded(volume, primary, replica):
    second = successor(volume)
    second.sync(primary, replica)
    shutil.rmtree(primary)
    assert restored(replica) == volume.files


def test_a_hot_file_stays_until_its_chunks_are_known_to_be_in_the_remote(volume, primary):
    hot = volume.hot_file("ax")
    successor(volume).save("more", weights(0, 5))
    (primary / volume.places("ax")[-1].pack).unlink()
    with volume.writing() as writing:
        assert not writing.store.catalog.versions.evict(int(hot.name))
    assert hot.read_bytes() == volume.files["ax"]


def test_records_of_segments_move_to_the_index_with_the_next_commit(tmp_path, primary, monkeypatch):
    old = Volume(tmp_path / "first", primary, **EAGER)
    with monkeypatch.context() as patch, old.writing() as writing:
        patch.setattr(limits, "INDEX_PART_BYTES", 1 << 30)
        for step in range(4):
            old.save("abcd"[step], weights(step), writing)
    packs = objects(primary, "packs")
    with successor(old).writing() as writing:
        writing.publisher().publish()
        snapshot = last_snapshot(writing.store.catalog)
    assert sum(s.size for s in snapshot.segments) < sum(part.size for part in snapshot.parts)
    assert objects(primary, "packs") == packs and restored(primary) == old.files


def test_a_version_that_goes_while_its_part_loads_is_not_read_as_zeros(volume, monkeypatch):
    with successor(volume).writing() as writing:
        versions, usual = writing.store.catalog.versions, lazy_index._read
        doomed = versions.clone(version_of(writing.store, "ax"), None)

        def reaping_first(*arguments):
            versions.add_refs(b"test", [doomed])
            versions.release(b"test")
            versions.reap()
            return usual(*arguments)

        monkeypatch.setattr(lazy_index, "_read", reaping_first)
        with Contents(writing.store) as contents, pytest.raises(CkptfsError, match="replaced"):
            contents.read(doomed, 0, 100)


def test_what_a_killed_restore_held_does_not_stop_gc(volume, primary):
    with reader(volume, "second") as store:
        store.catalog.versions.add_refs(b"restore-1", [version_of(store, "cz")])
    with volume.writing() as writing:
        volume.remove_and_collect("cz", writing)
    second = successor(volume)
    with second.writing() as writing:
        second.remove_and_collect("bz", writing)
    assert restored(primary) == volume.files


def test_a_lost_part_does_not_keep_other_files_from_being_prefetched(volume, primary):
    with volume.store() as store:
        number = store.catalog.published.version(version_of(store, "az")).part
        (key,) = (part.key for part in store.catalog.chunks.parts.all() if part.number == number)
    for copy in (key, f"{key}.copy"):
        (primary / copy).unlink()
    with reader(volume) as store:
        with pytest.raises(Damaged, match=f"a[xyz] .*could not be fetched. {key}"):
            prefetcher.prefetch(store, b"")
        assert store.catalog.versions[version_of(store, "cz")].complete


def test_reads_that_queue_for_the_index_do_not_each_wait_out_an_outage(volume, monkeypatch):
    asked = []

    def silent(_, part):
        asked.append(part)
        time.sleep(0.3)
        raise Unreachable("It does not answer.")

    with reader(volume) as store, closing(open_reader(store)) as chunks, ThreadPoolExecutor(18) as pool:
        versions = [version_of(store, name) for name in volume.files]
        with monkeypatch.context() as patch:
            patch.setattr(lazy_index, "_read", silent)
            patch.setattr(lazy_index, "_BATCH", 1)
            reads = [pool.submit(chunks.extents, version) for version in versions]
            reads += [pool.submit(list, chunks.fetch([bytes([n]) * 32])) for n in range(9)]
            assert all(isinstance(each.exception(), Unreachable) for each in reads)
        assert len(asked) <= 4
        assert all(map(chunks.extents, versions))


class Crash(Exception):
    pass


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))])
def test_random_writers_that_crash_while_they_record_a_commit_lose_nothing(
    tmp_path, primary, monkeypatch, seed
):
    chance, volume = random.Random(seed), Volume(tmp_path / "0", primary, **EAGER)
    volume.sync()

    def sometimes_crashing(owner, name):
        usual = getattr(owner, name)

        def call(*arguments):
            if armed and chance.random() < 0.25:
                raise Crash
            return usual(*arguments)

        monkeypatch.setattr(owner, name, call)

    armed = False
    sometimes_crashing(Published, "put_all")
    sometimes_crashing(IndexUpdate, "record")
    for turn in range(8):
        if chance.random() < 0.5:
            volume = successor(volume, str(chance.randrange(3)))
        with volume.writing() as writing:
            for name in chance.sample(sorted(volume.files), chance.randint(0, len(volume.files) // 2)):
                read(writing.store, name)
            for name in chance.sample("abcdefgh", 2):
                if name not in volume.files:
                    volume.save(name, weights(chance.randrange(3), chance.randrange(2)), writing)
                else:
                    remove(volume, writing, name)
            armed = True
            with pytest.raises(Crash):
                collect(writing.store, writing.publisher()) if turn % 2 else writing.publisher().publish()
                raise Crash
            armed = False
            writing.sync()
        assert restored(primary) == volume.files
    with successor(volume, "last").writing() as writing:
        collect(writing.store, writing.publisher())
        assert not problems(writing)
    assert restored(primary) == volume.files
