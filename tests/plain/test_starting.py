"""What a job finds in a plain directory, and what becomes of the files that were there."""

import errno
import json
import os
import shutil

import pytest
from support.mounts import tree_of
from support.plain import PAIR, Machine, pair, save, steps, tags
from support.volumes import restored

from ckptfs.errors import CkptfsError, UsageError
from ckptfs_lifecycle.plain import copier, start


def test_a_new_node_gets_the_ordinary_files_and_what_a_resume_may_ask_for(machine):
    def job(top):
        for step in (10, 20, 30, 40, 50):
            save(place := top / f"run/checkpoint-{step}", step, "model.safetensors", "optimizer.pt")
            state = {"global_step": step, "best_model_checkpoint": "/elsewhere/checkpoint-10"}
            (place / "trainer_state.json").write_text(json.dumps(state))
        (top / "run/current").symlink_to("checkpoint-30")
        (top / "run/notes.txt").write_text("lr 3e-4")
        steps(1, 2, run="other")(top)

    saved = tree_of(machine.run(job))
    found = tree_of((other := machine.twin("other")).run())
    left_out = ("run/checkpoint-20", "run/checkpoint-40", "other/step_1")
    assert found == {path: each for path, each in saved.items() if not path.startswith(left_out)}
    assert tree_of(other.run(fetch="all")) == saved


def test_what_was_never_fetched_is_not_deleted_and_is_replaced_whole(machine):
    def job(top):
        shutil.rmtree(top / "run")
        save(top / "run/step_1", "new", PAIR[0])

    machine.run(steps(1, 2, 3))
    (other := machine.twin("other")).run(job)
    assert tags(restored(other.remote)) == pair("run/step_2", 2) | {"run/step_1/model.pt": "new"}


def test_files_that_were_there_first_stay_and_become_durable(machine):
    steps(1, 2)(machine.dir)
    before = tree_of(machine.dir)
    assert tree_of(machine.run()) == before
    assert tags(restored(machine.remote)) == pair("run/step_1", 1) | pair("run/step_2", 2)


def test_a_torn_checkpoint_that_was_there_first_is_kept_out_of_the_way(machine):
    steps(1, 2)(machine.dir)
    os.truncate(machine.dir / "run/step_2/optimizer.pt", 500)
    assert tags(machine.run()) == pair("run/step_1", 1)
    assert machine.set_aside().keys() == pair("run/step_2", 2).keys()


def test_what_differs_from_the_volume_and_is_not_known_to_be_newer_is_set_aside(machine):
    machine.run(lambda top: (steps(1, 2)(top), (top / "notes.txt").write_text("theirs")))
    other = machine.twin("other")
    shutil.copytree(machine.dir / "run/step_1", other.dir / "run/step_1")
    save(other.dir / "run/step_2", "stale")
    save(other.dir / "run/step_9", "stale")
    save(other.dir / "mine/step_1", "mine")
    (other.dir / "notes.txt").write_text("ours")
    assert tags(other.run()) == pair("run/step_1", 1) | pair("run/step_2", 2) | pair("mine/step_1", "mine")
    assert not (other.dir / "run/step_9").exists()
    assert (other.dir / "notes.txt").read_text() == "theirs" and other.set_aside()["notes.txt"] == b"ours"
    assert tags(other.set_aside()) == pair("run/step_2", "stale") | pair("run/step_9", "stale")


def test_changes_between_two_runs_are_taken_in_but_deletions_are_not(machine):
    machine.run(steps(1, 2))
    steps(3)(machine.dir)
    shutil.rmtree(machine.dir / "run/step_1")
    assert tags(machine.run()) == pair("run/step_2", 2) | pair("run/step_3", 3)
    assert len(restored(machine.remote)) == 6 and not machine.set_aside()


def test_a_returning_node_gives_way_to_what_another_has_saved(machine):
    machine.run(lambda top: save(top / "run/last", 1))
    other = machine.twin("other")
    other.run(lambda top: save(top / "run/last", 2))
    shutil.rmtree(machine.remote)
    shutil.copytree(other.remote, machine.remote)
    save(machine.dir / "run/last", "stale", PAIR[0])
    assert tags(machine.run()) == pair("run/last", 2)
    assert tags(machine.set_aside()) == {"run/last/model.pt": "stale"}


@pytest.mark.parametrize("rebooted", [False, True])
def test_after_a_crash_an_uncopied_save_counts_only_if_it_cannot_be_a_mix(machine, monkeypatch, rebooted):
    machine.run(lambda top: (steps(1)(top), save(top / "fixed/last", 1)))
    with machine.session():
        steps(2)(machine.dir)
        save(machine.dir / "fixed/last", 2)
        save(machine.dir / "fixed/last", 3, PAIR[0])
    if rebooted:
        monkeypatch.setattr(start, "boot_id", lambda: "another")
    expected = pair("run/step_1", 1) | pair("fixed/last", 1) | ({} if rebooted else pair("run/step_2", 2))
    assert tags(machine.run()) == expected
    assert len(machine.set_aside()) == (4 if rebooted else 2)


def test_a_checkpoint_that_proves_damaged_gives_way_to_the_one_before(machine):
    machine.run(steps(1, 2))
    machine.volume.damage(machine.remote, "run/step_2/model.pt")
    other = machine.twin("other")
    assert tags(other.run()) == pair("run/step_1", 1)
    assert any(line.startswith("Set aside run/step_2") for line in other.said)


def test_a_returning_node_takes_no_save_of_another_for_its_own_unpublished_one(machine):
    """Both nodes go on from one snapshot, so they give the same ids to different files."""
    machine.run(lambda top: save(top / "run/last", 1))
    other = machine.twin("other")
    for each, tag in ((machine, "a"), (other, "b")):
        with each.session() as session:
            session.store.catalog.skip_ids(1000)
            save(each.dir / "run/last", tag)
            session.work()
            if each is other:
                session.end(well=True)
            else:
                save(each.dir / "run/step_7", tag)
                session.work()
    shutil.rmtree(machine.remote)
    shutil.copytree(other.remote, machine.remote)
    assert tags(machine.run(takeover=True)) == pair("run/last", "b")
    assert tags(restored(machine.remote)) == pair("run/last", "b")


@pytest.mark.parametrize("crashed", [False, True])
def test_what_a_power_cut_has_emptied_replaces_nothing(machine, monkeypatch, crashed):
    def job(top):
        save(top / "run/last", 1)
        (top / "run/notes.txt").write_text("lr 3e-4")
        (top / "run/train.log").write_text("one")

    with machine.session() as session:
        job(machine.dir)
        session.end(well=True)
        before, record = restored(machine.remote), session.mirror._record
        for name in ("run/notes.txt", "run/last/model.pt"):
            (path := machine.dir / name).write_bytes(bytes(path.stat().st_size))
            if not crashed:  # The disk has the file's times, and not its bytes.
                stamp = session.mirror._directory.stamp(name.encode())
                record.put(name.encode(), record.known[name.encode()]._replace(stamp=stamp))
        if crashed:
            session.mirror.begin()
        (machine.dir / "run/train.log").write_text("one two")
    monkeypatch.setattr(start, "boot_id", lambda: "another")
    assert tags(machine.run()) == pair("run/last", 1)
    assert restored(machine.remote) == before | {"run/train.log": b"one two"}


@pytest.mark.parametrize("fits", [0, 1, 3])
def test_a_first_start_that_fails_casts_no_doubt_on_the_files(machine, monkeypatch, fits):
    def filling(*arguments):
        if len(list(session_store.iterdir())) > fits:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        copy(*arguments)

    save(machine.dir / "fixed/last", 1)
    steps(1, 2)(machine.dir)
    before, copy, session_store = tree_of(machine.dir), copier.send_bytes, machine.volume.path / "hot"
    with monkeypatch.context() as patch:
        patch.setattr(copier, "send_bytes", filling)
        with pytest.raises(CkptfsError, match="No space"):
            machine.run()
    assert tree_of(machine.run()) == before
    assert len(restored(machine.remote)) == 6 and not machine.set_aside()


def test_a_job_that_outlives_its_run_leaves_no_mix(machine):
    with machine.session() as session:
        for tag in (1, 2):
            save(machine.dir / "run/last", tag)
            session.work(30)
        session.mirror.end(print, well=False, killed=True, at=machine.clock.monotonic(), is_orphan=True)
        session.mirror.finish()
    save(machine.dir / "run/last", 3)
    save(machine.dir / "run/last", 4, PAIR[0])
    assert tags(machine.run()) == pair("run/last", 2)


def test_a_file_that_cannot_be_set_aside_stays_where_it_is(machine, monkeypatch):
    def half(source, target, **_):
        target.write_bytes(b"ou")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def other_disk(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    machine.run(lambda top: (top / "notes.txt").write_text("theirs"))
    (other := machine.twin("other")).dir.mkdir()
    (other.dir / "notes.txt").write_text("ours")
    monkeypatch.setattr(shutil, "copy2", half)
    monkeypatch.setattr(type(other.dir), "rename", other_disk)
    with pytest.raises(OSError, match="No space"):
        other.run()
    assert (other.dir / "notes.txt").read_text() == "ours" and not other.set_aside()


def test_a_directory_is_kept_by_one_store_at_a_time(machine):
    other = Machine(machine.top / "other", machine.top / "remote", machine.clock)
    other.dir = machine.dir
    with machine.session(), pytest.raises(UsageError, match="with another store"):
        other.run()
    assert tags(other.run(steps(1))) == pair("run/step_1", 1)
