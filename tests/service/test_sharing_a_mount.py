"""Several `ckptfs run` on one store, as in a job array."""

import os
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from support.mounts import CKPTFS, ckptfs, eventually

from ckptfs.linux import mounttable
from ckptfs.linux.locks import locked


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(node, script, *words):
            line = [
                CKPTFS,
                "run",
                node.dir,
                "--store",
                node.store,
                "--remote",
                node.remote,
                "--settle-time=0",
            ]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            run = subprocess.Popen([*line, "--", "sh", "-c", script, "sh", *words], text=True, **pipes)
            stack.enter_context(run)
            stack.callback(run.kill)
            return run

        yield started


def ended(run, code=0):
    said = run.communicate("\n", 100)[1]
    assert run.returncode == code, said
    return said


def test_three_that_start_together_share_a_new_store_and_an_old_one(new_node, start, tmp_path):
    node = new_node()
    for turn in "ab":
        runs = [start(node, f"touch {node.dir}/{turn}{task}; echo go; read _") for task in range(3)]
        assert [run.stdout.readline() for run in runs] == ["go\n"] * 3
        for run in runs:
            run.stdin.write("\n")
            run.stdin.flush()
        assert [run.wait(100) for run in runs] == [0] * 3 and not mounttable.ckptfs_at(node.dir)
    ckptfs("restore", ".", tmp_path / "out", "--remote", node.remote)
    assert sorted(os.listdir(tmp_path / "out")) == ["a0", "a1", "a2", "b0", "b1", "b2"]


def test_one_that_starts_while_the_mount_drains_waits_and_mounts_again(node, start):
    with locked(node.store / "publish.lock"):
        (node / "file").write_text("kept")
        subprocess.run(["fusermount3", "-u", node.dir], check=True, timeout=30)
        run = start(node, f"grep -q kept {node.dir}/file")
        assert "Waiting for another" in run.stderr.readline()
    ended(run)


def test_one_that_starts_while_another_is_about_to_unmount_gets_a_mount(node, start):
    with locked(node.store / "jobs.lock"):  # As the run that mounted holds it.
        run = start(node, f"mountpoint -q {node.dir}")
        eventually(lambda: f" {run.pid} " in subprocess.getoutput("grep -e '->' /proc/locks"))
        node.umount()
    ended(run)


def half_save(run):
    """A whole checkpoint, and a later one that has its first file and lacks its second."""
    for step, names in ((1, "ab"), (2, "a")):
        (saved := run / f"checkpoint-{step}").mkdir(parents=True)
        (saved / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.npz", "b": "b.npz"}}')
        for name in names:
            np.savez(saved / f"{name}.npz", weights=np.arange(step))
    return saved


def test_a_later_job_leaves_a_save_in_progress_and_heals_its_own_crash(new_node, start, tmp_path):
    node, name = new_node(), half_save(source := tmp_path / "source").name
    first = start(node, 'cp -a "$1" "$2"; echo go; read _; exit 9', source, node / "first")
    assert first.stdout.readline() == "go\n"
    ended(start(node, 'cp -a "$1" "$2"; exit 9', source, node / "second"), 9)
    paused, torn = node / "first" / name, node / "second" / name

    said = ended(start(node, "true"))
    assert paused.exists() and "may be saving in first" in said
    assert not torn.exists() and "Set aside second/checkpoint-2" in said
    ended(first, 9)
    assert "Set aside first/checkpoint-2" in ended(start(node, "true"))


def test_a_refusal_makes_no_store(new_node):
    node = new_node()
    (node / "hidden").mkdir(parents=True)
    assert "not an empty directory" in node("run", node.dir, "--", "true", code=2).stderr
    assert not node.store.exists()
