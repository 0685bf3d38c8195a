"""What reaches the volume of a job's changes to a plain directory."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support.judging.stand_ins import contents
from support.plain import PAIR, durable, heard, pair, save, steps, tags
from support.volumes import restored

from ckptfs.errors import CkptfsError
from ckptfs_lifecycle.plain import copier, planner, watch

THREE = ("config.json", *PAIR)


@pytest.mark.parametrize("start", [THREE[:1], THREE[:2]], ids=len)
@pytest.mark.parametrize("copied", [0, 1, 2])
def test_a_save_that_was_overwritten_uncopied_gives_way_to_the_one_before(machine, session, copied, start):
    last = machine.dir / "run/last"
    heard(session, last, 1, *THREE)
    session.work()
    for name in THREE[:copied]:
        heard(session, last, 2, name)
    session.work()
    heard(session, last, 2, *THREE[copied:])
    heard(session, last, 3, *start)
    session.work(100)
    expected = {f"run/last/{name}": "2" if len(start) <= copied else "1" for name in THREE}
    assert durable(machine, session) == expected
    session.end(well=False)
    assert tags(machine.twin("other").run()) == expected


def test_a_file_that_was_copied_as_a_draft_is_taken_back_with_its_save(machine, session):
    last = machine.dir / "run/last"
    for tag in (1, 2):
        heard(session, last, tag)
        session.work()
    (draft := last / "model.pt.tmp").write_bytes(contents(PAIR[0], "t:3", 2000))
    session.work(5)
    draft.rename(last / PAIR[0])
    session.work()
    heard(session, last, 3, PAIR[1])
    heard(session, last, 4)
    session.work()
    session.publish()
    whole = [g for g in session.store.catalog.generations.under() if g.whole]
    assert [g.evidence.wrote for g in whole[-1:]] == [list(PAIR)]
    assert all(len(g.evidence.wrote) == len(PAIR) for g in whole)


def test_the_next_whole_save_follows_one_that_was_lost(machine, session):
    for tag in (1, 2, 3):
        heard(session, machine.dir / "run/last", tag)
    session.work()
    assert durable(machine, session) == pair("run/last", 3)


@pytest.mark.parametrize(("names", "expected"), [(PAIR, pair("new/last", 2)), (PAIR[:1], {})], ids=len)
def test_a_first_save_that_came_before_its_directory_was_watched(machine, session, names, expected):
    save(machine.dir / "new/last", 1)
    session.hear()
    heard(session, machine.dir / "new/last", 2, *names)
    session.work(30)
    assert durable(machine, session) == expected


def test_a_first_save_that_is_partly_overwritten_is_set_aside(machine):
    with machine.session() as session:
        (last := machine.dir / "run/last").mkdir(parents=True)
        session.hear()
        heard(session, last, 1)
        heard(session, last, 2, PAIR[0])
        session.end(well=False)
    assert tags(machine.run()) == {}
    assert tags(machine.set_aside()) == {"run/last/model.pt": "2", "run/last/optimizer.pt": "1"}


def test_a_job_that_writes_a_file_twice_in_each_save_has_them_copied(machine, session):
    for tag in (1, 2):
        heard(session, machine.dir / "run/last", tag, *PAIR, PAIR[1])
        session.work(5)
    assert durable(machine, session) == pair("run/last", 2)


def test_a_copy_of_a_file_that_changes_meanwhile_is_dropped(machine, session, monkeypatch):
    def overtaken(source, target, size):
        monkeypatch.undo()
        copy(source, target, size)
        save(machine.dir / "run", 2, "model.pt")

    copy = copier.send_bytes
    monkeypatch.setattr(copier, "send_bytes", overtaken)
    heard(session, machine.dir / "run", 1, "model.pt")
    session.work()
    assert [tags({"": hot.read_bytes()}) for hot in session.store.hot_files.dir.iterdir()] == [{"": "2"}]


def test_neither_a_pointer_nor_a_deletion_passes_a_file_that_is_open(machine, session):
    steps(1)(machine.dir)
    (machine.dir / "run/latest").write_text("step_1")
    session.work()
    heard(session, machine.dir / "run/step_2", 2, PAIR[0])
    with (machine.dir / "run/step_2" / PAIR[1]).open("wb") as slow:
        session.hear()
        (machine.dir / "run/latest").write_text("step_2")
        shutil.rmtree(machine.dir / "run/step_1")
        session.work(5)
        assert session.writing.sync().writing == [b"run/latest", b"run/step_2/optimizer.pt"]
        files = restored(machine.remote)
        assert files["run/latest"] == b"step_1" and tags(files).items() >= pair("run/step_1", 1).items()
        slow.write(contents(PAIR[1], "t:2"))
    session.work(30)
    assert durable(machine, session) == pair("run/step_2", 2)


def test_a_file_that_a_forked_child_keeps_open_is_copied_if_its_format_proves_it_whole(machine, session):
    with (machine.dir / "run/step_1.pt").open("wb", buffering=0) as file:
        file.write(contents("step_1.pt", "t:1"))
        session.work(30)
        assert durable(machine, session) == {"run/step_1.pt": "1"}


def test_a_file_of_no_known_format_that_a_kill_closed_is_in_doubt(machine):
    def job(top, step, size):
        save(top / f"run/step_{step}", step, PAIR[0])
        (top / f"run/step_{step}/optimizer.state").write_bytes(os.urandom(size))

    machine.run(lambda top: job(top, 1, 100_000))
    machine.run(lambda top: job(top, 2, 70_000), well=False)
    assert os.listdir(machine.run() / "run") == ["step_1"]


def test_an_open_log_is_copied_at_a_sync(machine, session):
    with (machine.dir / "run/train.log").open("wb", buffering=0) as log:
        for line in (b"one\n", b"two\n"):
            log.write(line)
            session.mirror.settle()
        session.publish()
        assert restored(machine.remote) == {"run/train.log": b"one\ntwo\n"}


def test_renames_and_links_copy_nothing_again(machine, session, monkeypatch):
    steps(1)(machine.dir)
    session.work()
    monkeypatch.setattr(copier, "send_bytes", None)
    os.link(machine.dir / "run/step_1/model.pt", machine.dir / "run/best.pt")
    (machine.dir / "run/step_1").rename(machine.dir / "run/final")
    session.work()
    (machine.dir / "run").rename(machine.dir / "old")
    session.end(well=True)
    other = machine.twin("other").run()
    assert tags(other) == pair("old/final", 1) | {"old/best.pt": "1"}
    assert (other / "old/best.pt").samefile(other / "old/final/model.pt")


def test_nothing_is_lost_when_the_kernel_drops_events(machine, session, caplog):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    if limit > 100_000:
        pytest.skip("the kernel's queue is too long to fill")
    steps(1)(machine.dir)
    session.work()
    with (machine.dir / "a.log").open("wb", 0) as a, (machine.dir / "b.log").open("wb", 0) as b:
        for _ in range(limit // 2 + 1):
            a.write(b".")
            b.write(b".")
    save(machine.dir / "run/last", 2)
    steps(2)(machine.dir)
    shutil.rmtree(machine.dir / "run/step_1")
    session.work(30)
    assert "dropped events" in caplog.text
    assert durable(machine, session) == pair("run/step_2", 2) | pair("run/last", 2)


def test_with_no_watches_at_all_a_kill_leaves_no_mix(machine, monkeypatch):
    def refuse():
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(watch, "INotify", refuse)
    with machine.session() as session:
        save(last := machine.dir / "run/last", 1)
        session.work(30)
        session.work(30)
        assert durable(machine, session) == pair("run/last", 1)
        save(last, 2)
        save(last, 3, PAIR[0])
        session.end(well=False)
    assert tags(machine.run()) == pair("run/last", 1)


@pytest.mark.parametrize("how", [shutil.rmtree, lambda top: top.rename(top.with_name("moved"))])
def test_the_vanishing_of_the_directory_deletes_nothing(machine, session, how):
    steps(1, 2)(machine.dir)
    session.work()
    how(machine.dir)
    session.work(30)
    steps(3)(machine.dir)
    session.work(30)
    session.end(well=True)
    assert durable(machine, session) == pair("run/step_1", 1) | pair("run/step_2", 2) | pair("run/step_3", 3)


def test_a_full_store_fails_the_sync_and_catches_up_later(machine, session, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(copier, "send_bytes", full)
        steps(1)(machine.dir)
        with pytest.raises(CkptfsError, match=r"step_1/model\.pt cannot be copied to the store: No space"):
            session.mirror.settle()
    session.work(30)
    assert durable(machine, session) == pair("run/step_1", 1)


@pytest.mark.parametrize("how", [shutil.rmtree, lambda top: top.rename(top.with_name("moved"))])
def test_a_save_that_vanished_with_the_directory_half_copied_is_not_finished(machine, session, how):
    heard(session, machine.dir / "run/last", 1)
    session.work()
    heard(session, machine.dir / "run/last", 2, PAIR[0])
    session.work()
    save(machine.dir / "run/last", 2, PAIR[1])
    how(machine.dir)
    session.end(well=True)
    assert tags(machine.twin("other").run()) == pair("run/last", 1)


def test_a_sync_fails_while_the_directory_is_renamed(machine, session):
    steps(1)(machine.dir.rename(machine.top / "moved"))
    with pytest.raises(CkptfsError, match="has been moved"):
        session.mirror.settle()


def test_tidying_leaves_a_file_that_is_only_to_be_replaced(machine, session):
    steps(1)(machine.dir)
    session.work()
    machine.volume.save("run/step_1/model.pt", contents("model.pt", "t:new"), session.writing)
    session.mirror.follow(print, None, fetch=False)
    assert tags(machine.dir) == pair("run/step_1", 1)
    session.mirror.follow(print, None, fetch=True)
    assert tags(machine.dir)["run/step_1/model.pt"] == "new"


def test_many_small_files_give_way_to_the_save_as_one_large_file_does(machine, session, monkeypatch):
    monkeypatch.setattr(planner, "_LARGE_BYTES", 5000)
    monkeypatch.setattr(planner, "QUIET_SECONDS", 1e6)
    monkeypatch.setattr(planner, "_MAX_DELAY_SECONDS", 1e6)
    heard(session, machine.dir / "run/last", 1, *(f"shard-{n}.pt" for n in range(4)))
    session.work()
    assert not list(session.store.hot_files.dir.iterdir())
    session.work(2e6)
    assert len(durable(machine, session)) == 4


def test_a_file_is_reflinked_once_and_not_copied(machine, session, monkeypatch):
    def share(source, target):
        return shared.append(os.write(target, os.pread(source, 1 << 20, 0))) is None

    shared = []
    monkeypatch.setattr(copier, "reflink", share)
    monkeypatch.setattr(copier, "send_bytes", None)
    steps(1)(machine.dir)
    session.work()
    assert len(shared) == len(PAIR) and durable(machine, session) == pair("run/step_1", 1)
