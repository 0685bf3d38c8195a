"""A mount that tests share, and look into from their own process, which is quicker than the command."""

import ctypes
import mmap
import os
import random
import threading
from contextlib import contextmanager

import pytest

from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync
from support.mounts import Node, eventually

MODES = {"passthrough": (), "relay": ("--no-passthrough",)}
MIB = 1 << 20
libc = ctypes.CDLL(None, use_errno=True)
libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), function.__name__)


def rename2(source, target, flags):
    call(libc.renameat2, -100, os.fsencode(source), -100, os.fsencode(target), flags)


@contextmanager
def opened(path, flags):
    fd = os.open(path, flags, 0o644)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def refused(*codes):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno in codes


def need_fuse():
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")


class Live:
    def __init__(self, node, store):
        self.node, self.store, self.catalog, self.dir = node, store, store.catalog, node.dir

    def inode(self, path):
        return self.catalog.tree.resolve(os.fsencode(path.relative_to(self.dir)))

    def version(self, path):
        """The file's version, once it is sealed."""
        eventually(lambda: self.inode(path).work is None)
        return self.catalog.versions[self.inode(path).version]

    def sync(self):
        sync.wait_for_mover(self.store, 100)
        return sync.outcome(self.store)

    def cool(self, *paths):
        """Make files durable and cold."""
        versions = self.catalog.versions
        wanted = [self.version(path).id for path in paths]
        self.sync()
        for version in wanted:
            eventually(lambda version=version: not (hot := versions[version].hot) or versions.evict(hot))
        self.store.collect_garbage()


@contextmanager
def live(top, *flags, remote=None, env=None, store=None, seconds=280):
    """A call that hangs in a mount ignores signals, so a timer ends the mount instead."""
    need_fuse()
    node = Node(top / "mnt", store or top / "store", remote or top / "remote", env)
    watchdog = threading.Timer(seconds, node.kill)
    watchdog.start()
    try:
        node.mount(*flags)
        with Store(node.store) as opened_store:
            yield Live(node, opened_store)
    finally:
        watchdog.cancel()
        node.clear()
    assert "Traceback" not in node.log, node.log


@contextmanager
def new_store(mount, top, *flags):
    """What another node sees once `mount` has synced."""
    mount.sync()
    with live(top, "--read-only", *flags, remote=mount.node.remote, env=mount.node.env) as other:
        yield other


def raw_map(fd, size):
    """Python's mmap keeps a descriptor of its own. This does not."""
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    return (ctypes.c_char * size).from_address(address), lambda: call(
        libc.munmap, ctypes.c_void_p(address), size
    )
