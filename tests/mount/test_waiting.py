"""While another process holds the catalog's write lock, calls that only look are answered."""

import os
import signal
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

import pytest
from support.live import opened
from support.mounts import eventually

from ckptfs.catalog.sqlite import WAL_PAGES
from ckptfs.model import Entry


def start(pool, call, *arguments):
    """Return once the call is waiting in the kernel for its reply."""
    threads = []
    future = pool.submit(lambda: threads.append(threading.get_native_id()) or call(*arguments))
    eventually(lambda: threads and ") R " not in Path(f"/proc/self/task/{threads[0]}/stat").read_text())
    assert not wait([future], 0.3).done
    return future


def test_lookups_and_listings_overtake_a_create_that_waits_for_the_catalog(mount, top):
    for name in ("saving", "other"):
        (top / name).mkdir()
    tree = mount.catalog.tree
    with mount.catalog.write():  # Behind the kernel, which so cannot have it cached.
        link = tree.make(Entry(stat.S_IFLNK | 0o777, 0, 0, 0, 0, 0, 0, b"target"))
        tree.link(mount.inode(top / "other").id, b"link", link, 0)

    def look():
        link = top / "other" / "link"
        return link.lstat().st_size, os.readlink(link), os.listdir(top / "other"), (top / "other").is_dir()

    with ThreadPoolExecutor() as pool:
        with mount.catalog.write():
            create = start(pool, (top / "saving" / "file").write_bytes, b"data")
            assert pool.submit(look).result(5) == (6, "target", ["link"], True)
            assert not create.done()
        create.result(30)
    assert (top / "saving" / "file").read_bytes() == b"data"


@pytest.mark.parametrize("worker_dies", [False, True])
def test_changes_that_wait_for_the_catalog_keep_their_order(mount, top, worker_dies):
    directories = [top / str(number) for number in range(5)]
    for directory in directories:
        directory.mkdir()
    with ThreadPoolExecutor() as pool:
        with mount.catalog.write():
            made = [start(pool, os.mkdir, directory / "made") for directory in directories]
            if worker_dies:
                os.kill(mount.node.pids()["worker"], signal.SIGKILL)
        for each in made:
            each.result(30)
    ids = [mount.inode(directory / "made").id for directory in directories]
    assert ids == sorted(ids)


def test_a_file_that_is_being_written_shows_its_size_while_its_close_waits(mount, top):
    with ThreadPoolExecutor() as pool, opened(top / "file", os.O_WRONLY | os.O_CREAT) as fd:
        os.write(fd, b"data")
        with mount.catalog.write():
            closed = start(pool, os.close, os.dup(fd))
            assert pool.submit(os.listdir, top).result(5) == ["file"]
            assert pool.submit(os.stat, top / "file").result(5).st_size == 4
        closed.result(30)


def test_the_log_of_the_catalog_is_checkpointed_though_only_the_worker_writes(node):
    def paused_between_reads():
        """No checkpoint can pass a reader that was stopped in its transaction."""
        mover = node.pause("mover")
        with closing(sqlite3.connect(node.store / "catalog.db", timeout=0)) as catalog:
            is_busy, *_ = catalog.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            os.kill(mover, signal.SIGCONT)
        return not is_busy

    eventually(paused_between_reads)
    for number in range(2000):  # Each writes about eight pages.
        os.mkdir(node / str(number))
    assert 0.9 < (node.store / "catalog.db-wal").stat().st_size / (WAL_PAGES * 4096) < 1.25
