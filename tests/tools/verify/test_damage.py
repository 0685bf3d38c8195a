"""One flipped bit is never returned as data, is found, and is repaired wherever a good copy exists."""

import shutil
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dataplane import MIB, bf16, drift, noise, safetensors, weights
from support.volumes import Volume, flip, objects, restored

from ckptfs.errors import Damaged
from ckptfs.store import seal
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.tools.verify.report import verify, verify_and_repair
from ckptfs_lifecycle.tools.verify.sample import next_share

FIRST, SECOND = "run/model-1.safetensors", "run/model-2.safetensors"


def run(volume, share=1, *, path="", repair=False):
    with volume.store() as store:
        report = (verify_and_repair if repair else verify)(store, path.encode(), share, volume.said.append)
    return report.as_json() | {"code": report.exit_code}


def states(report, kind="files"):
    return {each["path"]: each["state"] for each in report[kind]}


def save_two(volume):
    with volume.writing() as writing:
        volume.save(FIRST, safetensors(w=weights(1)), writing)
        volume.save(SECOND, safetensors(w=drift(weights(1), 1)), writing)
    assert any(place.chunk.base for place in volume.places(SECOND))


def assert_repaired(volume, share=1):
    before = [objects(remote) for remote in volume.remotes]
    report = run(volume, share, repair=True)
    assert report["code"] == 0 and report["problems"], report
    assert run(volume)["problems"] == []
    mended = {(problem["place"], problem["key"]) for problem in report["problems"]}
    for remote, old in zip(volume.remotes, before, strict=True):
        assert restored(remote) == volume.files
        assert all(
            old.get(key, data) == data or (str(remote), key) in mended
            for key, data in objects(remote).items()
        )


def harm(volume, remote, what):
    pack = remote / volume.places(FIRST)[-1].pack
    newest = max(key for key in objects(remote, "snapshots") if not key.endswith(".copy"))
    if what in ("keyframe", "delta"):
        volume.damage(remote, FIRST if what == "keyframe" else SECOND)
    elif what in ("header", "index", "footer"):
        flip(pack, {"header": 2, "index": -60, "footer": -1}[what])
    elif what == "missing pack":
        pack.unlink()
    elif what == "short pack":
        pack.write_bytes(pack.read_bytes()[:5000])
    elif what == "marker":
        flip(remote / "ckptfs.json", 30)
    elif what == "missing marker":
        (remote / "ckptfs.json").unlink()
    elif what == "missing snapshots":
        shutil.rmtree(remote / "snapshots")
    else:
        keys = [newest] if "snapshot" in what else [k for k in objects(remote, "meta") if ".copy" not in k]
        for key in keys + [f"{key}.copy" for key in keys] * ("both" in what):
            flip(remote / key)


INSIDE_PACKS = ["keyframe", "delta", "header", "index", "footer"]
VISIBLE = ["missing pack", "short pack", "marker", "missing marker", "missing snapshots"]
VISIBLE += ["snapshot", "both snapshots", "segment", "both segments"]


@pytest.mark.parametrize("what", INSIDE_PACKS + VISIBLE)
def test_damage_to_the_only_remote_is_repaired_from_the_store(volume, primary, what):
    save_two(volume)
    for name in volume.files:
        volume.hot_file(name)
    assert run(volume)["code"] == 0
    harm(volume, primary, what)
    with suppress(Damaged):
        assert restored(primary) == volume.files
    assert run(volume, 0)["code"] == (what in VISIBLE)
    assert run(volume)["code"] == 1
    assert_repaired(volume, share=0 if what in VISIBLE else 1)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("what", ["keyframe", "index", "missing pack", "marker", "both segments"])
def test_either_remote_is_repaired_from_the_other(volume, primary, replica, what, side):
    volume.remotes = primary, replica
    save_two(volume)
    packs = objects(primary, "packs")
    harm(volume, volume.remotes[side], what)
    report = run(volume)
    assert {problem["place"] for problem in report["problems"]} == {str(volume.remotes[side])}
    assert "lost" not in states(report).values()
    assert_repaired(volume)
    assert objects(primary, "packs") == objects(replica, "packs") == packs


def test_a_pack_is_pieced_together_from_two_damaged_copies(volume, primary, replica):
    volume.remotes = primary, replica
    volume.save("a", noise(2 * MIB))
    assert volume.damage(primary, "a", 0) == volume.damage(replica, "a", 1)
    assert_repaired(volume)


def test_an_emptied_replica_is_filled_again(volume, primary, replica):
    volume.remotes = primary, replica
    volume.save("a", noise(1000))
    shutil.rmtree(replica)
    assert run(volume)["code"] == 3
    replica.mkdir()
    assert run(volume)["code"] == 1
    assert_repaired(volume)


def test_a_new_node_repairs_with_the_remotes_alone(tmp_path, volume, primary, replica):
    volume.remotes = primary, replica
    save_two(volume)
    for what in ("keyframe", "marker", "snapshot"):
        harm(volume, primary, what)
    other = Volume(tmp_path / "other", primary, replica)
    other.files = volume.files
    assert_repaired(other)


def test_a_lost_keyframe_hurts_its_deltas_and_is_never_used_again(volume, primary):
    save_two(volume)
    volume.save("run/model-0.safetensors", safetensors(other=weights(5, 9000)))
    volume.damage(primary, FIRST)
    report = run(volume, repair=True)
    assert report["code"] == 1 and states(report, "checkpoints") == {FIRST: "lost", SECOND: "lost"}
    assert volume.version(FIRST).damaged and volume.version(SECOND).damaged
    assert run(volume, 0)["code"] == 1
    assert run(volume, path="run/model-0.safetensors")["code"] == 0
    with volume.store() as store:
        assert heal(store, print, dry_run=True)
    volume.save("new/third", third := safetensors(w=drift(weights(1), 2)))
    volume.save("new/first", volume.files[FIRST])
    assert restored(primary, path=b"new") == {"first": volume.files[FIRST], "third": third}
    assert run(volume, 0)["code"] == 0 and not volume.version(SECOND).damaged


def test_a_bad_twin_hurts_its_master(volume, primary):
    volume.save("half", safetensors(w=bf16(weights(1))))
    volume.save("master", safetensors(w=weights(1)))
    volume.damage(primary, "half")
    assert states(run(volume)) == {"half": "lost", "master": "lost"}


def test_a_hot_keyframe_stays_until_it_has_mended_its_cold_deltas(volume, primary):
    save_two(volume)
    hot = volume.hot_file(FIRST)
    volume.damage(primary, FIRST)
    assert states(run(volume)) == {FIRST: "repairable", SECOND: "repairable"}
    with volume.store() as store:
        assert prefetcher.evict(store, b"") == (0, [FIRST.encode()])
    assert_repaired(volume, share=0)
    with volume.store() as store:
        prefetcher.evict(store, b"")
    assert not hot.exists()


@pytest.mark.parametrize("what", ["bit", "hole", "short", "long", "gone"])
def test_a_hot_file_is_repaired_from_the_remote(volume, what):
    volume.save("a", data := noise(MIB) + bytes(5 * MIB))
    hot = volume.hot_file("a")
    if what in ("bit", "hole"):
        flip(hot, 10 if what == "bit" else -10)
    elif what == "gone":
        hot.unlink()
    else:
        hot.write_bytes(data[:100] if what == "short" else data + b"more")
    assert run(volume, 0)["code"] == (what not in ("bit", "hole"))
    assert states(run(volume)) == {"a": "repairable"}
    assert_repaired(volume)
    assert hot.read_bytes() == data


def test_a_hot_file_and_a_pack_mend_each_other(volume, primary):
    volume.save("a", noise(2 * MIB))
    flip(volume.hot_file("a"), -1)
    volume.damage(primary, "a", 0)
    assert_repaired(volume)


def test_a_hot_file_that_a_writer_has_is_not_rewritten(volume, monkeypatch):
    volume.save("log", noise(1000))
    flip(hot := volume.hot_file("log"))
    before = hot.read_bytes()
    monkeypatch.setattr("ckptfs_lifecycle.session.writer.recover", lambda *_: None)  # which would seal it
    with volume.store() as store:
        seal.begin(store.catalog, store.catalog.tree.resolve(b"log").id, volume.version("log").hot)
    assert states(run(volume, repair=True)) == {"log": "repairable"}
    assert hot.read_bytes() == before


def test_recorded_sha256s_are_checked(volume):
    volume.flags["sha256"] = True
    volume.save("a", bytes(5 * MIB) + noise(1000) + bytes(5 * MIB))
    assert run(volume)["checked"]["sha256"] == 1 and run(volume)["code"] == 0
    with volume.store() as store:
        store.catalog.versions.update(volume.version("a").id, sha256=bytes(32))
    report = run(volume)
    assert states(report) == {"a": "lost"} and "SHA-256" in report["problems"][0]["fault"]


def test_an_absent_remote_is_not_damage(volume, primary, replica):
    volume.remotes = primary, replica
    volume.save("a", noise(1000))
    for remote in (primary, replica):
        away = remote.rename(remote.with_name("away"))
        report = run(volume)
        assert (report["code"], report["problems"]) == (3, [])
        away.rename(remote)
    volume.damage(primary, "a")
    replica.rename(replica.with_name("away"))
    assert states(run(volume)) == {"a": "repairable"} and not volume.version("a").damaged


def test_what_another_writer_has_collected_is_not_damage(tmp_path, volume, primary):
    volume.save("a", noise(1000))
    other = Volume(tmp_path / "other", primary, grace=0)
    other.files = dict(volume.files)
    with other.writing() as writing:
        other.remove_and_collect("a", writing)
    assert run(volume)["code"] == 0 and not volume.version("a").damaged


def test_shares_take_turns_from_the_remote_alone(volume, primary):
    with volume.writing() as writing:
        for seed in range(4):
            volume.save(f"f{seed}", noise(10_000, seed), writing)
    volume.damage(primary, "f2")
    codes = []
    for _ in range(4):
        with stores.reading(None, {"remote": [str(primary)]}, print) as store:
            codes.append(verify(store, b"", 0.2, print).exit_code)
    assert sorted(codes) == [0, 0, 0, 1]


@given(st.dictionaries(st.text("abc", max_size=4), st.integers(1, 1000)), st.integers(1, 20), st.text("08f"))
def test_enough_shares_cover_everything(sizes, runs, after):
    seen = set()
    for _ in range(runs):
        chosen, after = next_share(sizes, after, 1 / runs)
        seen |= chosen
    assert seen == sizes.keys()
