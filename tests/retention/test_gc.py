import itertools
import shutil
import threading
from contextlib import suppress

import pytest
from support.stress_models import Model

from ckptfs.catalog.garbage import PackUse
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import MAINTENANCE_ERROR, SWEPT_AT
from ckptfs.config.retention import make_policy
from ckptfs.errors import Damaged, Fenced, Unreachable
from ckptfs.remote import Denied
from ckptfs.repository import keys
from ckptfs.repository.lease import claim
from ckptfs.repository.repository import Repository
from ckptfs_lifecycle.retention import pins
from ckptfs_lifecycle.retention.gc import forecast, plan
from ckptfs_lifecycle.retention.maintenance import maintain
from ckptfs_lifecycle.tools.verify.checker import check


@pytest.fixture
def kept(volume):
    """The files of run/step-4, which rest on chunks of the three pruned checkpoints before it."""
    model = Model()
    saves = [volume.save(f"run/step-{step}", model.train()) for step in (1, 2, 3, 4)]
    volume.prune(keep_last=1)
    return saves[-1]


def shared_by_another_process(catalog, lock):
    """Hold a lock without counting it as this thread's, whose order of locks is checked."""
    return catalog._engine.lock(lock.name_of(), shared=True, wait=True)


def allows_deletes(volume):
    return [key for verb, key in volume.watched.calls if verb == "delete"]


def test_gc_frees_all_but_what_the_kept_checkpoint_needs(volume, kept):
    volume.set(grace=0, max_unused=0)
    before, promised = volume.objects(), forecast.estimate(volume.store, volume.repository)
    assert volume.objects() == before
    done = volume.gc()
    assert done.expired == promised.expired == ["run/step-1", "run/step-2", "run/step-3"]
    assert done.deleted_bytes == pytest.approx(promised.deleted_bytes, rel=0.02)
    assert done.rewritten_bytes == pytest.approx(promised.rewritten_bytes, rel=0.02)
    assert volume.packed() < 1.2 * sum(map(len, kept.values()))
    assert len(volume.objects("snapshots/")) == 2
    assert volume.store.catalog.get(SWEPT_AT)
    assert volume.restored("run/step-4") == kept
    again = volume.gc()
    assert (again.deleted_objects, again.rewritten_bytes) == (0, 0)


def test_the_last_good_checkpoint_outlives_deletion_until_its_run_is_removed(volume, kept):
    volume.remove("run/step-4")
    volume.gc()
    volume.undelete("run/step-4")
    assert volume.restored("run/step-4") == kept
    volume.remove("run")
    volume.gc()
    assert volume.packed() == 0
    assert sum(volume.objects().values()) < 2000


def test_a_pin_holds_a_checkpoint_that_was_deleted(volume, kept):
    pins.pin(volume.store, b"run/step-2")
    volume.remove("run")
    volume.gc()
    assert volume.paths(deleted=True) == ["run/step-2"]
    pins.unpin(volume.store, b"run/step-2")
    volume.gc()
    assert volume.packed() == 0


def test_the_same_state_under_two_names_is_uploaded_once_and_outlives_either(volume):
    """pytorch-lightning#18670"""
    state = Model().train()["optimizer.safetensors"]
    volume.save("run", {"epoch-1.safetensors": state})
    once = volume.objects("packs/")
    volume.save("run", {"last.safetensors": state})
    assert volume.objects("packs/") == once
    volume.remove("run/epoch-1.safetensors")
    volume.gc()
    assert volume.restored("run") == {"last.safetensors": state}


def test_repacking_takes_the_emptiest_packs_and_stops_at_the_limit():
    live = {1: 90, 2: 20, 3: 100, 4: 50, 5: 10}
    usage = [PackUse(id, "", 100_000, "stored", 0, 1, 1, size * 1000, 0) for id, size in live.items()]
    chosen = [[pack.id for pack in plan.choose_repacks(usage, limit, 5)] for limit in (50, 20, 10, 0)]
    assert chosen == [[], [2], [2, 4], [1, 2, 4]]


def test_a_rewritten_pack_waits_for_readers_elsewhere(volume, kept):
    volume.gc(max_unused=100)
    old, done = volume.objects("packs/"), volume.gc(grace=3600)
    assert done.waiting_bytes > done.rewritten_bytes > 0
    assert volume.objects("packs/").keys() > old.keys()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.slow(on="postgres")
def test_gc_can_die_at_every_request_that_writes(volume, moment):
    model = Model()
    for number in itertools.count():
        for step in (2 * number, 2 * number + 1):
            files = volume.save(f"run/step-{step}", model.train() | {"extra.bin": b"%d" % number * 500})
        volume.prune(keep_last=1)
        seen = set()

        def die(verb, key, seen=seen, number=number):
            if verb in ("put", "delete"):
                seen.add((verb, key.removesuffix(".copy") if verb == "put" else key.split("/")[0]))
                if len(seen) > number:
                    raise Killed

        setattr(volume.watched, moment, die)
        with suppress(Killed):
            volume.gc()
            break
        setattr(volume.watched, moment, lambda verb, key: None)
        assert volume.restored(f"run/step-{step}") == files
        volume.gc()
        assert volume.packed() < 1.3 * sum(map(len, files.values()))
    assert number >= 6


def test_a_snapshot_that_seemed_to_fail_is_replaced_before_its_segments_go(volume, kept):
    volume.gc()

    def lose_reply(verb, key):
        if verb == "put" and key.startswith("snapshots/"):
            raise Unreachable("The reply was lost.")

    volume.watched.after = lose_reply
    with pytest.raises(Unreachable):
        volume.publisher.publish(compact=True)
    volume.watched.after = lambda verb, key: None
    landed = volume.repository.newest_snapshot()
    volume.gc()
    assert volume.repository.newest_snapshot() > landed
    assert volume.restored("run/step-4") == kept


def test_a_gc_that_is_fenced_after_its_commit_deletes_nothing(volume, kept):
    def take_over(verb, key):
        if (verb, key) == ("list", "meta/"):
            claim(Repository(volume.watched.inner), "another store", 30, takeover=True)

    volume.watched.before = take_over
    with pytest.raises(Fenced):
        volume.gc()
    assert allows_deletes(volume) == []


@pytest.mark.parametrize("prefix", ["", "snapshots/", "meta/"])
def test_a_listing_that_fails_stops_gc(volume, kept, prefix):
    def fail(verb, key):
        if (verb, key) == ("list", prefix):
            raise Unreachable("The listing broke off.")

    volume.watched.before = fail
    with pytest.raises(Unreachable):
        volume.gc()
    assert allows_deletes(volume) == []


def test_a_missing_pack_or_a_newer_snapshot_stops_gc(volume, kept):
    newer = volume.remote / keys.snapshot_key(1, 10**9)
    shutil.copy(volume.remote / volume.repository.newest_snapshot(), newer)
    with pytest.raises(Damaged, match="newer than this store"):
        volume.gc()
    newer.unlink()
    max((volume.remote / "packs").iterdir(), key=lambda pack: pack.stat().st_mtime_ns).unlink()
    for _ in range(2):
        with pytest.raises(Damaged, match="is missing"):
            volume.gc()
    assert allows_deletes(volume) == []
    assert len(volume.paths(deleted=True)) == 3
    check(volume.store, b"", 0, print)
    assert volume.gc().expired == ["run/step-1", "run/step-2"]  # step-3 is now the last good one.


def test_a_save_does_not_rest_on_a_pack_that_gc_found_missing(volume, kept):
    shutil.rmtree(volume.remote / "packs")
    with pytest.raises(Damaged, match="is missing"):
        volume.gc()
    volume.save("run/step-5", kept)
    assert volume.restored("run/step-5") == kept


def test_a_rotten_chunk_is_not_copied(volume, kept):
    first = min((volume.remote / "packs").iterdir(), key=lambda pack: pack.stat().st_mtime_ns)
    first.write_bytes(bytes(byte ^ (at % 1000 == 500) for at, byte in enumerate(first.read_bytes())))
    assert any(first.name in problem for problem in volume.gc().problems)
    assert first.exists()


def test_leftovers_go_but_not_later_epochs_objects_or_strangers(volume, kept):
    leftovers = [
        keys.new_pack_key(0),
        keys.new_pack_key(1),
        f"meta/00000001-{'a' * 24}",
        f"tmp/{'b' * 32}.part",
    ]
    others = [keys.new_pack_key(2), f"meta/00000002-{'a' * 24}", "packs/README", "tmp/notes.txt", "notes.txt"]
    volume.store.catalog.chunks.begin_pack(leftovers[1], 4)
    for key in [*leftovers, *others, "epochs/00000000"]:
        volume.watched.put(key, b"junk")
    volume.gc()
    left = volume.objects()
    assert [key for key in leftovers + others if key in left] == others
    assert [key for key in left if key.startswith("epochs/")] == ["epochs/00000001"]


def test_gc_neither_waits_for_a_packer_nor_takes_its_upload(volume, kept):
    before, uploading = volume.packed(), keys.new_pack_key(1)
    volume.store.catalog.chunks.begin_pack(uploading, 4)
    volume.watched.put(uploading, b"half")
    with shared_by_another_process(volume.store.catalog, Lock.PACKING):
        volume.gc()
    assert uploading in volume.objects()
    assert volume.packed() < before * 0.7


def test_several_gcs_at_once(volume, kept):
    done = []
    threads = [threading.Thread(target=lambda: done.append(volume.gc())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(len(each.expired) for each in done) == [0, 0, 3]
    assert volume.restored("run/step-4") == kept


def test_maintenance_prunes_reports_denials_and_then_leaves_the_remote_alone(volume):
    def deny(verb, key):
        if verb == "delete":
            raise Denied("Object Lock.")

    volume.set(grace=0, retention=(make_policy({"keep_last": 1}),))
    volume.watched.before = deny
    for step in (1, 2):
        files = volume.save(f"run/step-{step}", Model(step).train())
        maintain(volume.store, volume.publisher, prune=False)
    assert len(volume.paths()) == 2
    maintain(volume.store, volume.publisher, prune=True)
    assert "Object Lock" in volume.store.catalog.get(MAINTENANCE_ERROR)
    before, volume.watched.before = volume.packed(), lambda verb, key: None
    maintain(volume.store, volume.publisher, prune=True)
    assert volume.store.catalog.get(MAINTENANCE_ERROR) is None
    assert volume.packed() < 0.6 * before
    assert volume.restored("run/step-2") == files
    volume.watched.calls.clear()
    maintain(volume.store, volume.publisher, prune=True)
    assert volume.watched.calls == []


def test_a_restore_holds_its_files_only_while_it_runs(volume, kept):
    versions = volume.store.catalog.versions
    versions.add_refs(b"restore " + b"\xff" * 16, [version.id for version in versions.all()])
    volume.remove("run")
    with shared_by_another_process(volume.store.catalog, Lock.RESTORE):
        volume.gc()
    assert volume.packed() > sum(map(len, kept.values()))
    volume.gc()
    assert volume.packed() == 0
