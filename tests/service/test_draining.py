"""By default a wait for uploads lasts while they move. A limit that the user gave is kept."""

import os
import re
import shlex
import subprocess
import time

import numpy
import pytest
from support.mounts import CKPTFS, ckptfs, eventually

from ckptfs.linux import mounttable

# Every process that ckptfs starts then has this default in place of ten minutes.
SHORT_DEFAULT = """
from ckptfs.config.settings import Settings
make = Settings.__init__
make.__defaults__ = tuple(3.0 if each == 600 else each for each in make.__defaults__)
"""
SIZE = 15 << 20
SLOW = 'memory = "8MiB"\n[[remote]]\nurl = "{}"\nbandwidth = "3MiB/s"\n'


@pytest.fixture
def slow(new_node, tmp_path):
    """A node whose remote takes longer than the default drain_timeout for SIZE."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(SHORT_DEFAULT)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    node = new_node(env={"PYTHONPATH": path})
    node.store = node.store.with_name("the store")
    node.configure(SLOW.format(node.remote))
    return node


def saving(node, size=SIZE):
    return "--", "sh", "-c", f"head -c {size} /dev/urandom > {node.dir}/file"


def restored_size(remote, tmp_path):
    ckptfs("restore", "file", tmp_path / "out", "--remote", remote)
    return (tmp_path / "out").stat().st_size


def test_run_waits_while_bytes_move(slow, tmp_path):
    slow("run", slow.dir, *saving(slow))
    assert restored_size(slow.remote, tmp_path) == SIZE


@pytest.mark.slow
def test_umount_waits_while_a_replica_moves(slow, tmp_path):
    slow.configure(SLOW.format(tmp_path / "replica"))
    slow.mount("--remote", tmp_path / "replica")
    (slow / "file").write_bytes(os.urandom(SIZE))
    assert slow("umount", slow.dir).stderr == ""
    assert restored_size(tmp_path / "replica", tmp_path) == SIZE


@pytest.mark.slow
@pytest.mark.parametrize("waiter", ["SIGTERM", "durability", "heal", "dead mount"])
def test_so_do_the_others_who_wait(slow, tmp_path, waiter):
    flags = [
        "--foreground",
        "--term-wait=0",
        f"--durability={'remote' if waiter == 'durability' else 'local'}",
    ]
    mount = subprocess.Popen(
        [CKPTFS, "mount", slow.dir, "--store", slow.store, *flags], env=os.environ | slow.env
    )
    eventually(lambda: mounttable.ckptfs_at(slow.dir) and slow.json("status")["mount"])
    (slow / "file").write_bytes(os.urandom(SIZE))
    if waiter == "durability":
        numpy.savez(slow / "step_1.npz", weights=numpy.arange(9))
    elif waiter == "heal":
        slow("heal", "--nans", "--settle-time=0")
    elif waiter == "dead mount":
        slow.kill()
        slow("umount", slow.dir)
    if waiter != "SIGTERM":
        assert slow.json("status")["backlog"] < SIZE
    mount.terminate()
    assert mount.wait(60) == (-9 if waiter == "dead mount" else 0)
    assert restored_size(slow.remote, tmp_path) == SIZE


@pytest.mark.parametrize("source", ["flag", "variable", "file"])
@pytest.mark.slow(on="variable")
@pytest.mark.slow(on="flag")
def test_a_given_limit_is_kept_and_the_message_says_how_to_finish(slow, tmp_path, source):
    slow.env["CKPTFS_DRAIN_TIMEOUT"] = "2s" * (source == "variable")
    slow.configure('drain_timeout = "2s"\n' * (source == "file") + SLOW.format(slow.remote))
    said = slow("run", slow.dir, *["--drain-timeout=2s"] * (source == "flag"), *saving(slow), code=1).stderr
    assert "is not yet durable after 2 s. To finish" in said
    ckptfs(*shlex.split(re.search("`ckptfs (.*)`", said)[1]))
    assert restored_size(slow.remote, tmp_path) == SIZE


def test_retries_that_get_nowhere_are_no_progress(slow, proxy, s3):
    """Each attempt counts its way through the zeros again, which need no upload, and then fails."""
    slow.configure('memory = "8MiB"')
    proxy.inject(403, times=10**6, method="PUT", key="packs/")
    job = f"(head -c 40M /dev/zero; head -c 1M /dev/urandom) > {slow.dir}/file"
    said = slow("run", slow.dir, "--remote", s3.url, "--", "sh", "-c", job, code=1, timeout=60).stderr
    assert "after 3 s without progress" in said and "To finish" in said


def test_only_a_count_that_leaves_less_than_ever_is_progress(tmp_path, monkeypatch):
    from ckptfs.store.deadlines import for_drain
    from ckptfs.store.store import Store

    def lasts(counts):
        """How many of these counts, a minute apart, a default deadline outlives."""
        nonlocal now
        deadline = for_drain(store)
        for minute, count in enumerate(counts):
            deadline.note(*count)
            if deadline.passed():
                return minute
            now += 60
        return len(counts)

    now = 0.0
    with Store(tmp_path / "store", create=True) as store:
        monkeypatch.setattr(time, "monotonic", lambda: now)
        assert lasts([(done, 100) for done in range(100)]) == 100
        assert lasts([(done % 3, 100) for done in range(100)]) == 13
        assert lasts([(done % 3, 100 + done) for done in range(100)]) == 11
