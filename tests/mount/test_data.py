"""Every way to change a file's bytes, done to a file on the mount and to one on the disk beside it."""

import errno
import fcntl
import mmap
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from support.live import MIB, call, libc, new_store, noise, opened, raw_map, refused
from support.mounts import eventually, tree_of

from ckptfs.store.hot_repair import repair_in_place

OLD = noise(5 * MIB + 123)
KEEP_SIZE, PUNCH_HOLE = 1, 2


def random_writes(path):
    with opened(path, os.O_RDWR) as fd:
        for offset in (4 * MIB - 3, 0, 77_777, 7 * MIB):
            os.pwrite(fd, noise(70_001, offset), offset)
        return os.pread(fd, 9 * MIB, 0)


def append(path):
    with opened(path, os.O_WRONLY | os.O_APPEND) as one, opened(path, os.O_WRONLY | os.O_APPEND) as two:
        for turn in range(6):
            os.write((one, two)[turn % 2], b"%d" % turn * 1000)
        return os.fstat(one).st_size


def overwrite(path):
    path.write_bytes(b"short")


def shrink_then_grow(path):
    os.truncate(path, 1001)
    os.truncate(path, 2 * MIB)


def grow_then_write(path):
    with opened(path, os.O_RDWR) as fd:
        os.ftruncate(fd, 6 * MIB)
        os.pwrite(fd, b"inside", 10)


def fallocate(path):
    with opened(path, os.O_RDWR) as fd:
        os.posix_fallocate(fd, 5 * MIB, MIB)
        call(libc.fallocate, fd, KEEP_SIZE, 6 * MIB, MIB)
        call(libc.fallocate, fd, KEEP_SIZE | PUNCH_HOLE, 1000, 2 * MIB)
        return os.fstat(fd).st_size


def punch_through_append(path):
    with opened(path, os.O_WRONLY | os.O_APPEND) as fd:
        call(libc.fallocate, fd, KEEP_SIZE | PUNCH_HOLE, 0, MIB)


def map_shared(path):
    with opened(path, os.O_RDWR) as fd, mmap.mmap(fd, 0) as mapping:
        mapping[4 * MIB - 2 : 4 * MIB + 2] = b"four"
        mapping.flush()
        os.pwrite(fd, b"call", 0)
        return mapping[:8], os.pread(fd, 8, 4 * MIB - 4)


def map_private(path):
    with opened(path, os.O_RDONLY) as fd, mmap.mmap(fd, 0, access=mmap.ACCESS_COPY) as mapping:
        mapping[:4] = b"mine"
        return mapping[:]


def direct(path):
    with opened(path, os.O_RDWR | os.O_DIRECT) as fd, mmap.mmap(-1, 2 * MIB) as aligned:
        os.preadv(fd, [aligned], MIB)
        os.pwrite(fd, aligned, 4 * MIB)
        return aligned[:]


def synchronous(path):
    with opened(path, os.O_WRONLY | os.O_SYNC) as fd:
        os.pwrite(fd, b"safe", 4095)


def overwrite_under_a_reader(path):
    with opened(path, os.O_RDONLY) as reader:
        before = os.pread(reader, 100, 0)
        path.write_bytes(noise(MIB, 1))
        return before, os.pread(reader, 9 * MIB, 0)


def write_under_a_reader(path):
    with opened(path, os.O_RDONLY) as reader, opened(path, os.O_WRONLY) as writer:
        before = os.pread(reader, 100, 0)
        os.pwrite(writer, b"new", 50)
        return before, os.pread(reader, 100, 0)


def copy_within(path):
    with opened(path, os.O_RDWR) as fd:
        done = 0
        while done < MIB:
            done += os.copy_file_range(fd, fd, MIB - done, done, 5 * MIB + done)


def only_open(path):
    before = path.stat().st_mtime_ns
    os.close(os.open(path, os.O_RDWR))
    return path.stat().st_mtime_ns == before


EDITS = [
    *(random_writes, append, overwrite, shrink_then_grow, grow_then_write, fallocate, punch_through_append),
    *(map_shared, map_private, direct, synchronous, overwrite_under_a_reader, write_under_a_reader),
    *(copy_within, only_open),
]


@pytest.mark.slow(on="postgres")
def test_edits_hot_cold_and_on_a_new_store(mount, top, tmp_path):
    cases = [(edit, top / f"{edit.__name__}.{state}") for state in ("cold", "durable") for edit in EDITS]
    for _, path in cases:
        path.write_bytes(OLD)
    mount.cool(*(path for _, path in cases if path.suffix == ".cold"))
    expected = {}
    for edit, path in cases:
        (twin := tmp_path / "twin").write_bytes(OLD)
        same = edit(path) == edit(twin) and path.read_bytes() == twin.read_bytes()
        assert same, path.name
        expected[path.name] = twin.read_bytes()
    with new_store(mount, tmp_path) as other:
        there = other.dir / top.name
        assert [name for name, data in expected.items() if (there / name).read_bytes() != data] == []
        assert tree_of(there) == tree_of(top)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_spares_a_version_that_is_not_yet_durable(mount, top, tmp_path, edit, paused):
    for path in (top / "file", tmp_path / "twin"):
        path.write_bytes(OLD)
    old = mount.version(top / "file").id
    mount.catalog.versions.add_refs(b"test", [old])
    same = edit(top / "file") == edit(tmp_path / "twin")
    assert same and (top / "file").read_bytes() == (tmp_path / "twin").read_bytes()
    kept = mount.store.hot_files.path(mount.catalog.versions[old].hot).read_bytes()
    mount.catalog.versions.release(b"test")
    (top / "file").unlink()
    assert kept.startswith(OLD)


def test_stores_into_a_mapping_after_close_are_kept(mount, top):
    with opened(top / "file", os.O_RDWR | os.O_CREAT) as fd:
        os.ftruncate(fd, 8192)
        mapping, unmap = raw_map(fd, 8192)
    mapping[:5] = b"early"
    assert mount.sync().writing == [os.fsencode(f"{top.name}/file")]
    mapping[4096:4100] = b"late"
    unmap()
    mount.cool(top / "file")
    assert (top / "file").read_bytes() == b"early".ljust(4096, b"\0") + b"late".ljust(4096, b"\0")


def test_a_mapping_outlives_eviction_and_replacement(mount, top):
    (top / "file").write_bytes(OLD)
    with opened(top / "file", os.O_RDONLY) as fd, mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as mapping:
        mount.sync()
        assert not mount.catalog.versions.evict(mount.version(top / "file").hot)
        (top / "new").write_bytes(b"new")
        os.replace(top / "new", top / "file")
        mount.sync()
        assert mapping[:] == OLD


def test_a_reader_does_not_keep_a_closed_file_from_being_durable(mount, top):
    with open(top / "file", "wb") as writer:
        writer.write(b"whole")
        reader = os.open(top / "file", os.O_RDONLY)
    try:
        assert mount.version(top / "file").size == 5
        assert mount.sync().writing == []
    finally:
        os.close(reader)


@pytest.mark.parametrize("destroy", [overwrite, os.unlink])
def test_a_save_that_a_child_holds_open_is_kept_when_it_is_destroyed(mount, top, destroy, paused):
    with open(top / "last.ckpt", "wb") as file:
        file.write(OLD)
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()])
    with child:
        destroy(top / "last.ckpt")
    generations = mount.catalog.generations.at(os.fsencode(f"{top.name}/last.ckpt"))
    kept = mount.catalog.versions[generations[0].versions()[b""]]
    assert mount.store.hot_files.path(kept.hot).read_bytes() == OLD


def test_holes_cost_nothing(mount, top):
    with opened(top / "file", os.O_RDWR | os.O_CREAT) as fd:
        try:
            os.ftruncate(fd, 10**15)
        except OSError as error:
            assert error.errno == errno.EFBIG and os.fstat(fd).st_size == 0
            os.ftruncate(fd, 1 << 40)
        os.pwrite(fd, b"middle", 1 << 39)
        size = os.fstat(fd).st_size
        assert (1 << 39) - MIB < os.lseek(fd, 0, os.SEEK_DATA) <= 1 << 39
        with refused(errno.ENXIO):
            os.lseek(fd, size, os.SEEK_DATA)
    mount.cool(top / "file")
    with opened(top / "file", os.O_RDWR) as fd:
        assert os.pread(fd, 8, (1 << 39) - 1) == b"\0middle\0" and os.pread(fd, 8, size - 2) == b"\0\0"
        os.pwrite(fd, b"start", 0)
    assert mount.store.hot_files.path(mount.version(top / "file").hot).stat().st_blocks * 512 < 16 * MIB
    (top / "file").unlink()


@pytest.mark.parametrize("cold", [False, True])
def test_an_unlinked_file_lives_until_it_is_closed(mount, top, cold):
    (top / "file").write_bytes(OLD)
    if cold:
        mount.cool(top / "file")
    with opened(top / "file", os.O_RDWR) as fd:
        hot = mount.store.hot_files.path(mount.catalog.handles.on(mount.inode(top / "file").id)[0].hot)
        (top / "file").unlink()
        mount.sync()
        os.pwrite(fd, b"still", 0)
        assert os.pread(fd, 9 * MIB, 0) == b"still" + OLD[5:]
        assert os.fstat(fd).st_nlink == 0 and os.listdir(top) == []
    eventually(lambda: not hot.exists())


def test_a_hot_file_that_rotted_is_fetched_again(mount, top):
    (top / "file").write_bytes(OLD)
    mount.sync()
    with opened(mount.store.hot_files.path(mount.version(top / "file").hot), os.O_WRONLY) as fd:
        os.pwrite(fd, b"rot", 3 * MIB)
        os.pwrite(fd, b"more", len(OLD))
    assert (top / "file").read_bytes() == OLD


def test_a_write_waits_for_a_check_that_would_undo_it(mount, top):
    if mount.catalog.shared:
        pytest.skip("a cluster makes a file writable when it is opened")
    (top / "file").write_bytes(OLD)
    mount.sync()
    version = mount.version(top / "file")
    with opened(top / "file", os.O_RDWR) as fd, ThreadPoolExecutor() as pool:
        with opened(mount.store.hot_files.path(version.hot), os.O_RDONLY) as checking:
            fcntl.flock(checking, fcntl.LOCK_EX)
            write = pool.submit(os.pwrite, fd, b"new", 0)
            assert not wait([write], 0.2).done
        assert write.result() == 3
        assert repair_in_place(mount.store.hot_files, version, fill=None) is None
    assert (top / "file").read_bytes() == b"new" + OLD[3:]


def test_a_second_load_is_neither_checked_nor_copied_again(mount, top):
    def bytes_read():
        pids = mount.node.pids()
        return sum(
            int(Path(f"/proc/{pids[role]}/io").read_text().split()[1]) for role in ("daemon", "worker")
        )

    (top / "file").write_bytes(OLD)
    mount.sync()
    costs = []
    for _ in range(2):
        before = bytes_read()
        assert (top / "file").read_bytes() == OLD
        costs.append(bytes_read() - before)
    assert costs[0] >= len(OLD) > 2 * costs[1]


def test_a_file_that_a_mapping_kept_open_is_sealed_before_the_next(mount, top):
    names = [top / f"{number:02}" for number in range(20)]
    for mapped, written in zip(names[::2], names[1::2], strict=True):
        with opened(mapped, os.O_RDWR | os.O_CREAT) as fd:
            os.ftruncate(fd, 4096)
            _, unmap = raw_map(fd, 4096)
        time.sleep(0.02)  # The worker's own second try passes.
        unmap()
        written.write_bytes(b"later")
    eventually(lambda: not mount.catalog.tree.at_work())
    versions = [mount.catalog.tree.resolve(bytes(name.relative_to(mount.dir))).version for name in names]
    assert versions == sorted(versions)
