"""`run`, signals, and the ends of a mount."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.mounts import CKPTFS, ckptfs, eventually
from support.proxy import Gate

from ckptfs.linux import mounttable

SAVES_ON_SIGNAL = """
import signal, sys, time
def save(number, _):
    time.sleep(0.5)
    open(sys.argv[1], "w").write(signal.Signals(number).name)
    sys.exit(7)
for name in ("TERM", "INT", "HUP", "USR1", "USR2"):
    signal.signal(getattr(signal, f"SIG{name}"), save)
print("training", flush=True)
for _ in range(1000):  # Python puts off a signal that comes just before a sleep until that sleep is over.
    time.sleep(0.1)
"""


@contextmanager
def started(node, command, *arguments):
    line = [CKPTFS, command, node.dir, "--store", node.store, "--remote", node.remote, *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def remote_text(node, name, tmp_path):
    ckptfs("restore", name, tmp_path / "out", "--remote", node.remote)
    return (tmp_path / "out").read_text()


def test_run_mounts_syncs_and_unmounts(new_node, tmp_path):
    node = new_node()
    done = node(
        "run", node.dir, "--remote", node.remote, "--", "sh", "-c", f"echo hi > {node.dir}/f; exit 5", code=5
    )
    assert "Created a new, empty volume" in done.stderr
    assert not mounttable.ckptfs_at(node.dir) and not node.pids()
    assert remote_text(node, "f", tmp_path) == "hi\n"
    assert "cannot be run" in node("run", node.dir, "--", "no-such-program", code=127).stderr
    assert not mounttable.ckptfs_at(node.dir)


def test_run_leaves_a_live_mount(node):
    ckptfs("run", node.dir, "--", "touch", node / "f")
    assert node.json("status")["backlog"] == 0 and (node / "f").exists()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
@pytest.mark.slow(on="SIGHUP")
@pytest.mark.slow(on="SIGUSR")
def test_run_forwards_signals_and_the_last_save_is_durable(new_node, tmp_path, name):
    node = new_node()
    with started(
        node, "run", "--term-wait", "0", "--", sys.executable, "-c", SAVES_ON_SIGNAL, node / "last"
    ) as run:
        assert run.stdout.readline() == "training\n"
        for pid in [*node.pids().values(), run.pid]:  # A scheduler signals every process.
            os.kill(pid, getattr(signal, name))
        assert run.wait(100) == 7
    assert remote_text(node, "last", tmp_path) == name


def test_a_failed_sync_shows_in_the_exit_code_and_the_next_mount_finishes(new_node, proxy, s3, tmp_path):
    node = new_node(s3.url)
    job = f"echo go; while [ ! -e {tmp_path}/down ]; do sleep 0.05; done; echo saved > {node.dir}/f"
    with started(node, "run", "--drain-timeout", "1s", "--", "sh", "-c", job) as run:
        assert run.stdout.readline() == "go\n"
        with proxy.outage():
            (tmp_path / "down").touch()
            assert run.wait(100) == 1
    node.mount()
    node.umount()
    assert remote_text(node, "f", tmp_path) == "saved\n"


def test_sigterm_serves_the_last_save_and_then_drains(new_node, tmp_path):
    node = new_node()
    with started(node, "mount", "--foreground", "--term-wait", "2s") as mount:
        eventually(lambda: mounttable.ckptfs_at(node.dir) and node.json("status")["mount"], 60)
        with open(node / "last", "w") as file:
            mount.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                mount.wait(3)
            file.write("after the signal")
        assert mount.wait(100) == 0
    assert not mounttable.ckptfs_at(node.dir)
    assert remote_text(node, "last", tmp_path) == "after the signal"
    assert "Waiting" not in new_node().mount().stderr


@pytest.mark.parametrize(("drain_timeout", "code"), [("100s", 0), ("0.2s", 1)])
def test_sigterm_with_uploads_pending(new_node, proxy, s3, tmp_path, drain_timeout, code):
    """juicefs-csi-driver#1576"""
    node = new_node(s3.url)
    with started(
        node, "mount", "--foreground", "--term-wait", "0", "--drain-timeout", drain_timeout
    ) as mount:
        eventually(lambda: mounttable.ckptfs_at(node.dir) and "mover" in node.pids(), 60)
        gate = proxy.inject(Gate(), times=99, method="PUT", key="packs/")
        (node / "last").write_text("saved")
        assert gate.reached.wait(60)
        mount.terminate()
        eventually(lambda: not mounttable.ckptfs_at(node.dir))
        if code:
            mount.wait(100)
        proxy.heal()
        assert mount.wait(100) == code
    if code:
        node.mount()
        node.umount()
    assert remote_text(node, "last", tmp_path) == "saved"


def test_an_unmount_from_outside_drains_too(node, tmp_path):
    (node / "f").write_text("kept")
    subprocess.run(["fusermount3", "-u", node.dir], check=True, timeout=30)
    eventually(lambda: not node.pids(), 60)
    assert remote_text(node, "f", tmp_path) == "kept"


def test_a_busy_mount_stays(node):
    with open(node / "f", "w"):
        assert "Close what is open" in node.umount(code=1).stderr
    node.umount()


def test_umount_of_a_dead_mount_publishes_what_is_left(node, tmp_path):
    node.pause("mover")
    (node / "f").write_text("kept")
    node.kill()
    assert "Cleared the dead mount" in ckptfs("umount", node.dir).stderr
    assert remote_text(node, "f", tmp_path) == "kept"


def test_the_mount_stays_for_a_second_run_that_shares_it(new_node, tmp_path):
    node = new_node()

    def job(signal_file, then):
        return (
            "--",
            "sh",
            "-c",
            f"echo go; until [ -e {tmp_path / signal_file} ]; do sleep 0.05; done; {then}",
        )

    with started(node, "run", *job("first", "true")) as first:
        assert first.stdout.readline() == "go\n"
        with started(node, "run", *job("second", f"echo saved > {node.dir}/f")) as second:
            assert second.stdout.readline() == "go\n"
            (tmp_path / "first").touch()
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(2)
            (tmp_path / "second").touch()
            assert (second.wait(100), first.wait(100)) == (0, 0)
    assert remote_text(node, "f", tmp_path) == "saved\n"


def test_a_remote_in_the_environment_means_its_mount(node, tmp_path):
    (node / "f").write_text("kept")
    ckptfs("sync", env={"CKPTFS_REMOTE": str(node.remote)})
    assert remote_text(node, "f", tmp_path) == "kept"
    assert "nothing to sync" in ckptfs("sync", "--remote", node.remote, code=2).stderr
