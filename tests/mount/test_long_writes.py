"""Without passthrough, the pieces of a long write are answered before they are in the hot file."""

import errno
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.live import MIB, MODES, live, noise, opened, refused

from ckptfs.mount.relay.protocol import FULL_WRITE
from ckptfs.repository.evidence import Mark

DATA = noise(6 * FULL_WRITE)


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    with live(tmp_path_factory.mktemp("mount"), *MODES["relay"]) as mounted:
        yield mounted


@pytest.fixture
def limit(mount):
    """Has the relay's writes fail beyond some offset."""
    pid = mount.node.pids()["daemon"]
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    yield lambda size: resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
    resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


def test_whatever_follows_a_write_that_ends_with_a_full_piece_sees_all_of_it(top):
    def write_and_look(path):
        with opened(path, os.O_RDWR | os.O_CREAT) as fd, opened(path, os.O_WRONLY) as other:
            for pieces in (1, 2, 6) * 3:
                data, size = DATA[: pieces * FULL_WRITE], pieces * FULL_WRITE
                os.pwrite(fd, data, 0)
                os.pwrite(other, b"end", size - 3)
                assert os.pread(fd, 9, size - 6) == data[-6:-3] + b"end"
                os.pwrite(fd, data, size)
                assert [entry.stat().st_size for entry in os.scandir(path.parent)] == [2 * size]
                os.pwrite(fd, data, size)
                os.ftruncate(other, 0)
                assert os.pread(fd, 9, 0) == b""
            os.pwrite(fd, DATA, 0)
        return path.read_bytes() == DATA

    for name in "abc":
        (top / name).mkdir()
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(write_and_look, [top / name / "file" for name in "abc"]))


@pytest.mark.parametrize("size", [FULL_WRITE, 5 * FULL_WRITE + 1])
def test_a_piece_that_fails_after_its_answer_fails_all_that_follows(mount, top, limit, size):
    fd, start = os.open(top / "file", os.O_WRONLY | os.O_CREAT), 100 * MIB
    limit(start + 1000)
    assert os.pwrite(fd, DATA[:size], start) <= size - size % FULL_WRITE
    for call in (lambda: os.pwrite(fd, b"x", 0), lambda: os.fsync(fd), lambda: os.close(fd)):
        with refused(errno.EFBIG):
            call()
    assert mount.version(top / "file").size == start + 1000
    assert mount.inode(top / "file").marks & Mark.WRITE_FAILED
    with opened(top / "file", os.O_RDWR) as again:
        assert os.pwrite(again, b"x", 0) == 1 and os.pread(again, MIB, start) == DATA[:1000]
