"""A new node learns how a run's last jobs ended, whatever became of its newest saves."""

import os
import signal
import subprocess

import pytest
from support.runs import weights

from ckptfs.repository.evidence import Ending
from ckptfs.store.store import Store


@pytest.fixture
def node(new_node, bad_disk, tmp_path):
    for step in range(1, 9):
        (tmp_path / str(step)).write_bytes(weights(step))
    mounted = new_node(env=bad_disk.env)
    mounted.mount("--settle-time", "0")
    return mounted


def job(node, *commands):
    script = "; ".join(["mkdir -p run", "cd run", *commands])
    subprocess.run(["sh", "-c", script], cwd=node.dir, start_new_session=True, timeout=30)


def save(step, reader="cat"):
    return f"mkdir step_{step}; {reader} ../../../{step} > step_{step}/model.safetensors"


def unreadable_saves(node, bad_disk, *then, is_judged=False):
    mover = node.pause("mover")
    job(node, *map(save, range(2, 8)), *then)
    if is_judged:
        node("ls")
    for step in range(2, 8):
        bad_disk.fail("read", node.hot_file(weights(step)).name)
    os.kill(mover, signal.SIGCONT)
    node.sync(code=1)


def on_a_new_node(node, new_node):
    node.destroy()
    (other := new_node()).mount("--takeover")
    return {path.name for path in (other / "run").glob("step_*")}


def test_a_crash_is_known_after_many_saves_that_cannot_be_read(node, bad_disk):
    job(node, save(1), "echo step_1 > latest")
    node.sync()
    job(node, "rm -r step_1")
    node.sync()
    unreadable_saves(node, bad_disk, "touch step_8.tmp", "kill -9 $$")
    with Store(node.store) as store:
        (holder,) = (g for g in store.catalog.generations.under() if g.evidence.run_jobs)
    assert holder.name == "step_1"
    assert [holder.evidence.jobs[id].ending for id in holder.evidence.run_jobs] == [Ending.FAILED]


def test_that_crash_is_forgotten_once_a_job_has_ended_well(node, new_node, bad_disk):
    job(node, save(1), "echo step_1 > latest")
    node.sync()
    unreadable_saves(node, bad_disk, "kill -9 $$")
    bad_disk.mend()
    job(node, save(8), "echo step_8 > latest")
    node.sync()
    job(node, "rm -r step_*")
    node.sync()
    assert on_a_new_node(node, new_node) == set()


def test_that_crash_does_not_count_again_once_gc_has_freed_the_later_record(node, bad_disk):
    job(node, save(1), "echo step_1 > latest")
    node.sync()
    unreadable_saves(node, bad_disk, "kill -9 $$", is_judged=True)
    bad_disk.mend()
    node.sync()
    # The edit gives step_6 the newest generation, and with it the record.
    for commands in (save(8), "echo note > step_6/README", "rm -r step_6; : > latest"):
        job(node, commands)
        node.sync()
    node("gc", "--grace", "0")
    node.umount()
    node.mount()
    assert (node / "run/latest").read_text() == ""


@pytest.mark.slow
def test_what_the_user_deleted_after_many_crashes_stays_deleted(node, new_node):
    job(node, save(1), save(2), "echo step_2 > latest")
    for step in range(3, 7):
        job(node, save(step, "head -c 200"), "kill -9 $$")
        node("heal")
    for commands in (["rm -r step_1", "kill -9 $$"], ["rm -r step_2"]):
        job(node, *commands)
        node.sync()
    assert on_a_new_node(node, new_node) == set()
