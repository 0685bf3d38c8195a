import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.dataplane import MIB, drift, noise, safetensors, weights
from support.volumes import Volume, flip, objects, restored

from ckptfs.catalog.state import EPOCH
from ckptfs.errors import Fenced, UsageError
from ckptfs.remote import Denied, ObjectInfo, RemoteSpec
from ckptfs.remote.directory import DirectoryRemote
from ckptfs.repository.snapshots import Segment, Snapshot
from ckptfs_lifecycle.replication.copier import Copier, Goal, current_goal, plan_sweep
from ckptfs_lifecycle.replication.replicator import Replicator, lags
from ckptfs_lifecycle.tools.verify.report import verify_and_repair


@pytest.fixture
def volume(tmp_path, primary, replica):
    return Volume(tmp_path / "store", primary, replica, grace=0, max_unused=0)


@pytest.fixture
def calls(monkeypatch, replica):
    """Every request to the replica. `calls.before(verb, key)` runs ahead of each."""

    class Calls(list):
        before = staticmethod(lambda verb, key: None)

    made = Calls()

    def watch(verb):
        real = getattr(DirectoryRemote, verb)

        def watched(self, key="", *rest, **options):
            if self.url == str(replica):
                made.before(verb, key)
                made.append((verb, key))
            return real(self, key, *rest, **options)

        monkeypatch.setattr(DirectoryRemote, verb, watched)

    for verb in ("put", "get", "list", "delete"):
        watch(verb)
    return made


def test_a_replica_gets_packs_then_segments_then_the_snapshot_then_deletes(volume, primary, replica, calls):
    volume.save("old", noise(MIB, 1))
    calls.clear()
    with volume.writing() as writing:
        volume.save("new", noise(3 * MIB, 2), writing)
        volume.remove_and_collect("old", writing)
    steps = [(verb, key.partition("/")[0]) for verb, key in calls if verb in ("put", "delete") and "/" in key]
    assert [step for number, step in enumerate(steps) if steps[number - 1] != step] == [
        *(("put", folder) for folder in ("packs", "meta", "snapshots")),
        *(("delete", folder) for folder in ("snapshots", "meta", "packs")),
    ]
    assert objects(replica) == objects(primary)
    shutil.rmtree(primary)
    assert restored(replica) == volume.files


def test_a_replica_restores_after_a_crash_at_any_request(volume, replica, calls):
    volume.save("a", noise(100_000, 1))
    before, states = dict(volume.files), []
    with volume.writing() as writing:
        volume.save("b", noise(100_000, 2), writing)
        volume.remove_and_collect("a", writing)

        def keep(verb, _key):
            if verb in ("put", "delete"):
                states.append(shutil.copytree(replica, replica.with_name(f"at{len(states)}")))

        calls.before = keep
    seen = [restored(state) for state in states]
    assert before in seen and volume.files in seen
    assert all(each in (before, volume.files) for each in seen)


def test_an_idle_replica_gets_no_request(volume, replica, calls):
    volume.save("a", b"data")
    calls.clear()
    with volume.store() as store:
        Replicator(store, RemoteSpec(str(replica))).catch_up()
        assert lags(store) == [{"url": str(replica), "lag": 0, "error": None}]
    assert calls == []


def test_gc_during_a_copy_moves_the_goal_and_keeps_what_was_sent(volume, replica, calls):
    volume.sync()
    with volume.writing(memory=MIB) as writing:
        for seed, name in enumerate(["kept", "doomed", "later"]):
            volume.save(name, noise(100_000, seed), writing)

        def collect_once(verb, key):
            if verb == "put" and key.startswith("packs/") and "doomed" in volume.files:
                volume.remove_and_collect("doomed", writing)

        calls.before = collect_once
    sent = [key for verb, key in calls if verb == "put" and key.startswith("packs/")]
    assert len(sent) == len(set(sent)) == 2
    assert restored(replica) == volume.files and "doomed" not in volume.files


@pytest.mark.parametrize("where", ["keyframe", "delta", "index"])
def test_damage_does_not_spread_and_a_repair_lets_the_replica_go_on(tmp_path, primary, replica, where):
    volume = Volume(tmp_path / "store", primary)
    volume.save("keyframe", safetensors(w=weights(1)))
    volume.save("delta", safetensors(w=drift(weights(1), 1)))
    assert any(place.chunk.base for place in volume.places("delta"))
    for name in volume.files:
        volume.hot_file(name)
    if where == "index":
        flip(primary / (pack := volume.places("delta")[0].pack), -60)
    else:
        pack = volume.damage(primary, where)
    volume.sync(primary, replica)
    assert not (replica / pack).exists() and not objects(replica, "snapshots")
    assert f"{replica} is not up to date" in volume.said[-1] and pack in volume.said[-1]
    with volume.store(primary, replica) as store:
        assert lags(store)[0]["lag"] is None and "verify" in lags(store)[0]["error"]
        assert verify_and_repair(store, b"", 1, print).exit_code == 0
        assert lags(store)[0] == {"url": str(replica), "lag": 0, "error": None}
    assert restored(replica) == volume.files


def test_a_lost_file_does_not_keep_later_saves_from_the_replica(tmp_path, primary, replica):
    volume = Volume(tmp_path / "store", primary)
    volume.save("lost", noise(3 * MIB))
    volume.damage(primary, "lost", 0)
    with volume.store() as store:
        assert verify_and_repair(store, b"", 1, print).exit_code == 1
    volume.remotes = primary, replica
    volume.save("run/later", b"later")
    assert restored(replica, path=b"run") == {"later": b"later"}


def test_a_damaged_pack_or_segment_is_taken_from_a_good_copy(tmp_path, volume, primary, replica):
    volume.save("a", noise(MIB))
    pack = volume.damage(primary, "a")
    for key in objects(primary, "meta"):
        if not key.endswith(".copy"):
            flip(primary / key)
    volume.sync(primary, replica, third := tmp_path / "third")
    assert objects(third, "packs", "meta") == objects(replica, "packs", "meta") and (third / pack).exists()


def test_a_replica_that_denies_deletes_still_gets_snapshots(volume, replica, calls):
    def deny(verb, _key):
        if verb == "delete":
            raise Denied("Object Lock")

    volume.save("a", noise(1000))
    calls.before = deny
    with volume.writing() as writing:
        volume.remove_and_collect("a", writing)
    with volume.store() as store:
        assert lags(store)[0] == {"url": str(replica), "lag": 0, "error": "Object Lock"}
    volume.save("b", b"more")
    assert restored(replica) == {"b": b"more"}


def test_a_replica_whose_disk_is_absent_is_not_made_anew(volume, replica):
    volume.save("a", b"1")
    away = replica.rename(replica.with_name("away"))
    volume.save("b", b"2")
    assert not replica.exists() and "not up to date" in volume.said[-1]
    with volume.store() as store:
        assert lags(store)[0]["lag"] >= 1
    away.rename(replica)
    volume.sync()
    assert restored(replica) == volume.files


def test_foreign_files_and_other_volumes_are_refused(tmp_path, primary):
    (foreign := tmp_path / "photos").mkdir()
    (foreign / "cat.jpg").write_bytes(b"cat")
    Volume(tmp_path / "other-store", other := tmp_path / "other").save("a", b"theirs")
    volume, theirs = Volume(tmp_path / "store", primary), objects(other)
    with pytest.raises(UsageError, match=r"cat\.jpg"):
        volume.sync(primary, foreign)
    assert not primary.exists()
    volume.save("a", b"ours")
    with pytest.raises(UsageError, match="another volume"):
        volume.sync(primary, other)
    assert objects(other) == theirs and [path.name for path in foreign.iterdir()] == ["cat.jpg"]


def test_a_sweeper_that_wakes_after_a_takeover_spares_what_its_successor_is_copying(
    tmp_path, volume, primary, replica, calls
):
    volume.save("a", noise(1000, 1))
    with volume.store() as store:
        copier, goal = Copier(store, RemoteSpec(str(replica)), threading.Event()), current_goal(store)
        volume.remotes = (primary,)
        volume.save("b", noise(1000, 2))  # Committed, though the paused process never learns of it.
        epoch = store.catalog.get(EPOCH)
        successor, seen = Volume(tmp_path / "successor", primary, replica, grace=0), []
        successor.files = dict(volume.files)
        with successor.writing() as writing:

            def wake(verb, key):
                """The successor has sent the pack of "b", but not yet the snapshot that needs it."""
                if verb == "put" and key.startswith("meta/"):
                    calls.before = lambda verb, key: None
                    with ThreadPoolExecutor(1) as other:  # As in a mount, where gc has a thread of its own.
                        other.submit(successor.remove_and_collect, "b", writing).result(60)
                    with suppress(Fenced):
                        copier.sweep(goal, epoch)
                    seen.append(key)

            calls.before = wake
            Replicator(writing.store, RemoteSpec(str(replica))).catch_up()
            assert seen and restored(replica) == volume.files


def test_a_sweep_spares_later_epochs_strangers_and_what_the_primary_keeps():
    goal = Goal(
        Snapshot("snapshots/00000002-2", "v", 0, 0, [Segment(["meta/00000001-a"], 1)]), ["packs/00000001-a"]
    )
    spared = [*goal.packs, *goal.snapshot.metadata_keys(), "packs/00000003-later", "packs/00000001-grace"]
    spared += ["packs/notes.txt", "epochs/00000001", "ckptfs.json"]
    doomed = ["snapshots/00000001-1", "packs/00000001-dead"]
    there = [ObjectInfo(key, 1, 0) for key in sorted(spared + doomed)] + [ObjectInfo("tmp/fresh", 1, 9999)]
    assert plan_sweep(there, goal, {"packs/00000001-grace", "snapshots/00000001-1"}, 2, 10_000) == doomed
