"""The worker or the mover is killed, and whoever uses the mount notices nothing."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.live import MIB, live, new_store, noise, opened, rename2
from support.mounts import eventually, tree_of
from support.proxy import Gate

EXCHANGE = 2

pytestmark = pytest.mark.slow(on="postgres")


def kill(mount, role):
    pid = eventually(lambda: mount.node.pids().get(role))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: mount.node.pids().get(role, pid) != pid)


def test_saves_and_renames_go_on(mount, top, tmp_path):
    """Each of these calls would fail, or show, if it were done twice or not at all."""
    done, rounds = threading.Event(), [0, 0, 0]

    def save(writer):
        (home := top / f"writer{writer}x").mkdir()
        for name in "ab":
            (home / name).write_text(name)
        while not done.is_set():
            data = noise(50_000, (turn := rounds[writer]) * 3 + writer)
            (home / "tmp").mkdir()
            with open(home / "tmp/file", "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(home / "tmp/file", home / "link")
            os.rename(home / "tmp/file", home / "file")
            (home / "link").unlink()
            (home / "tmp").rmdir()
            rename2(home / "a", home / "b", EXCHANGE)
            with open(home / "log", "a") as log:
                log.write(".")
            (home / "over").write_bytes(data[:turn])
            assert (home / "file").read_bytes() == data and (home / "over").read_bytes() == data[:turn]
            assert (home / "a").read_text() == "ba"[turn % 2] and (home / "log").stat().st_size == turn + 1
            rounds[writer] += 1

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(save, writer) for writer in range(3)]
        try:
            for role in ["worker", "mover", "worker", "worker", "worker", "mover", "worker"]:
                goal = sum(rounds) + 3
                eventually(lambda goal=goal: sum(rounds) >= goal or any(w.done() for w in writers), 120)
                kill(mount, role)
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None] * 3
    with new_store(mount, tmp_path) as other:
        assert tree_of(other.dir / top.name) == tree_of(top)


def test_open_files_outlive_the_worker(mount, top):
    (top / "gone").write_bytes(b"unlinked")
    with opened(top / "new", os.O_WRONLY | os.O_CREAT) as writer, opened(top / "gone", os.O_RDWR) as orphan:
        (top / "gone").unlink()
        os.write(writer, b"before ")
        kill(mount, "worker")
        os.write(writer, b"after")
        os.pwrite(orphan, b"UN", 0)
        assert os.pread(orphan, 99, 0) == b"UNlinked"
    mount.cool(top / "new")
    assert (top / "new").read_bytes() == b"before after"


@pytest.fixture
def cold(tmp_path, proxy):
    with live(tmp_path, remote=proxy.url, env=proxy.env) as mount:
        (mount.dir / "file").write_bytes(data := noise(24 * MIB))
        mount.cool(mount.dir / "file")
        yield mount, data


def test_a_cold_read_outlives_the_worker_and_holds_up_no_other_call(cold, proxy):
    mount, data = cold
    gate = proxy.inject(Gate(), method="GET", key="packs/")
    with ThreadPoolExecutor() as pool:
        reads = [pool.submit((mount.dir / "file").read_bytes) for _ in range(3)]
        try:
            assert gate.reached.wait(60)
            (mount.dir / "other").write_text("saved meanwhile")
            assert not any(read.done() for read in reads)
            kill(mount, "worker")
            assert all(read.result(100) == data for read in reads)
        finally:
            proxy.heal()


def test_a_cold_file_is_overwritten_under_a_waiting_reader(cold, proxy):
    mount, _ = cold
    gate = proxy.inject(Gate(), times=99, method="GET", key="packs/")
    with opened(mount.dir / "file", os.O_RDONLY) as fd, ThreadPoolExecutor() as pool:
        try:
            assert gate.reached.wait(60)
            (mount.dir / "file").write_bytes(b"new" * MIB)
        finally:
            proxy.heal()
        assert pool.submit(os.pread, fd, 9 * MIB, 0).result() == b"new" * MIB
    mount.cool(mount.dir / "file")
    assert (mount.dir / "file").read_bytes() == b"new" * MIB


TOUCH = """
import mmap, random, sys
with open(sys.argv[1], "rb") as file, open(sys.argv[2], "rb") as twin:
    mapping, data = mmap.mmap(file.fileno(), 0, access=getattr(mmap, sys.argv[3])), twin.read()
for page in random.Random(0).sample(range(0, len(data), 4096), 1500):
    assert mapping[page : page + 64] == data[page : page + 64]
"""


def test_a_cold_mapping_touched_at_random_costs_the_requests_of_one_read(cold, proxy, tmp_path):
    """safetensors#195 and ComfyUI#2288. In a process of its own: a page fault would stop the proxy too."""
    mount, data = cold
    proxy.delay, path = 0.03, mount.dir / "file"
    (tmp_path / "twin").write_bytes(data)
    before = len(proxy.seen("GET", "packs/"))
    assert path.read_bytes() == data
    sequential = len(proxy.seen("GET", "packs/")) - before
    for access in ("ACCESS_READ", "ACCESS_COPY"):
        with opened(path, os.O_RDONLY) as fd:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        mount.cool(path)
        before = len(proxy.seen("GET", "packs/"))
        subprocess.run(
            [sys.executable, "-Sc", TOUCH, path, tmp_path / "twin", access], check=True, timeout=100
        )
        assert 0 < len(proxy.seen("GET", "packs/")) - before <= sequential
