"""Commands that move checkpoints while a job of `run --no-fuse` is in the middle of a save."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from support.judging.stand_ins import contents
from support.mounts import CKPTFS, eventually
from support.plain import PAIR, pair, running, save, steps, tags
from support.volumes import restored

from ckptfs.catalog.locks import Lock, is_held
from ckptfs.errors import CkptfsError
from ckptfs.store import plain
from ckptfs_api import open_volume


def begin_the_third(node, name):
    for step in (1, 2, 3):
        save(node / name.format(step), step, *PAIR[: 1 + (step < 3)])
        node.sync()
    return node / name.format(3)


def end(run):
    run.communicate(timeout=100)
    assert run.returncode == 0


@contextmanager
def without_a_watcher(node, run):
    """Kill the watcher, and keep `run` from starting another until the block ends."""
    watcher = node.pids()["watcher"]
    run.send_signal(signal.SIGSTOP)
    try:
        os.kill(watcher, signal.SIGKILL)
        eventually(lambda: not is_held(node.store, Lock.OWNER))
        yield
    finally:
        run.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("name", ["run/last", pytest.param("run/step_{}", marks=pytest.mark.slow)])
def test_healing_leaves_a_save_whose_file_is_open(node, name):
    with running(node, "--settle-time", "0.2s") as run:
        third, data = begin_the_third(node, name), contents(PAIR[1], "t:3", 2000)
        with (third / PAIR[1]).open("wb", buffering=0) as file:
            file.write(data[:100])
            said = node("heal").stdout
            file.write(data[100:])
        end(run)
    assert tags(third) == dict.fromkeys(PAIR, "3")
    assert tags(restored(node.remote)).items() >= pair(name.format(3), 3).items()
    assert f"{name.format(3)}/{PAIR[1]} is being written" in said


@pytest.mark.slow
def test_an_open_log_or_a_save_in_another_run_does_not_stop_healing(node):
    with running(node, "--settle-time", "0.2s") as run:
        third = begin_the_third(node, "run/step_{}")
        (node / "other/step_1").mkdir(parents=True)
        paths = [node / "run/train.log", node / "run/step_2/eval.log", node / "other/step_1" / PAIR[0]]
        with paths[0].open("wb", 0) as log, paths[1].open("wb", 0) as side, paths[2].open("wb", 0) as other:
            for file in (log, side, other):
                file.write(b"PK")
            assert "Set aside run/step_3" in node("heal").stdout
        assert not third.exists()
        end(run)


@pytest.mark.slow
def test_healing_names_an_open_file_that_keeps_a_torn_save_from_being_copied(node):
    with running(node) as run:
        steps(1, 2)(node.dir)
        node.sync()
        with (node / "run/step_2/ema.pt").open("wb", buffering=0) as file:
            file.write(b"PK")
            save(node / "run/step_3", 3, PAIR[0])
            assert "run/step_2/ema.pt is being written" in node("heal").stdout
        end(run)


@pytest.mark.slow
def test_healing_waits_for_the_next_watcher_and_then_for_the_job(node):
    with running(node, "--settle-time", "1h") as run:
        last = begin_the_third(node, "run/last")
        with without_a_watcher(node, run):
            command = ["timeout", "100", CKPTFS, "heal", "--store", node.store]
            heal = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            with pytest.raises(subprocess.TimeoutExpired):
                heal.wait(3)
        with heal:
            said = heal.stdout.readline()
            heal.terminate()
        save(last, 3, PAIR[1])
        end(run)
    assert tags(restored(node.remote)) == tags(node.dir) == pair("run/last", 3)
    assert "Waiting to see whether a save is in progress" in said


def test_nothing_is_moved_while_a_job_has_no_watcher(node, monkeypatch):
    monkeypatch.setattr(plain, "_REPLACEMENT_SECONDS", 0)
    with running(node) as run:
        third = begin_the_third(node, "run/step_{}")
        with without_a_watcher(node, run):
            volume = open_volume(store=node.store)
            for command in (volume.heal, lambda: volume.rollback("run", to=1)):
                with pytest.raises(CkptfsError, match="its watcher has died"):
                    command()
        save(third, 3, PAIR[1])
        end(run)
    assert tags(restored(node.remote)) == {f"run/step_{n}/{name}": str(n) for n in "123" for name in PAIR}


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_second_run_leaves_the_save_of_a_job_whose_watcher_died(node, is_replaced):
    with running(node, "--settle-time", "0.2s") as run:
        last = begin_the_third(node, "run/last")
        with without_a_watcher(node, run):
            if is_replaced:
                run.send_signal(signal.SIGCONT)
                eventually(lambda: "mover" in node.pids())
            with running(node) as second:
                run.send_signal(signal.SIGCONT)
                save(last, 3, PAIR[1])
                node.sync()
                second.stdin.close()
                end(run)
                assert second.wait(100) == 0
    assert tags(restored(node.remote)) == tags(node.dir) == pair("run/last", 3)


@pytest.mark.slow
def test_rollback_sees_a_job_whose_watcher_died_and_not_one_that_died_with_it(node):
    with running(node) as run:
        steps(1, 2)(node.dir)
        node.sync()
        with without_a_watcher(node, run):
            pass
        assert "is still running" in node("rollback", "run", "--to", "1", code=1).stderr
        with without_a_watcher(node, run):
            run.kill()
    with running(node) as run:
        node("rollback", "run", "--to", "1")
        end(run)
    assert tags(node.dir) == pair("run/step_1", 1)


@pytest.mark.slow
def test_a_sync_and_a_forced_rollback_need_no_watcher(node, monkeypatch):
    with running(node) as run:
        steps(1, 2)(node.dir)
        node.sync()
        with without_a_watcher(node, run):
            volume = open_volume(store=node.store)
            with monkeypatch.context() as patched:
                patched.setattr(plain, "await_watcher", lambda _: pytest.fail("It waited, past any timeout."))
                volume.sync(timeout=100)
            monkeypatch.setattr(plain, "_REPLACEMENT_SECONDS", 0)
            assert volume.rollback("run", to=1, force=True).set_aside == ["run/step_2"]
        end(run)


@pytest.mark.slow
def test_rollback_sees_a_jobs_first_open_file(node):
    with running(node) as run:
        steps(1, 2)(node.dir)
        end(run)
    with running(node) as run:
        (node / "run/step_3").mkdir()
        with (node / "run/step_3" / PAIR[0]).open("wb", buffering=0) as file:
            file.write(b"PK")
            said = node("rollback", "run", "--to", "1", code=1).stderr
        end(run)
    assert "run/step_3/model.pt is open for writing" in said
