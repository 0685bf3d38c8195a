"""Nodes of a cluster without FUSE or background loops, so that a test decides what happens when."""

import itertools
import os
import stat
from concurrent.futures import wait

from ckptfs.catalog.handles import HOT_SHIFT
from ckptfs.model import lineage, split
from ckptfs.mount.vfs.filesystem import FileSystem
from ckptfs.mount.vfs.rules import Caller, NotReady
from ckptfs_lifecycle.cluster.uploader import IDLE_SECONDS, Uploader
from ckptfs_lifecycle.service.hooks import MountHooks

_requests = itertools.count(1)


class Node:
    """A mount's operations, on paths."""

    origin = None

    def __init__(self, store):
        self.store, self.catalog, self.fs = store, store.catalog, FileSystem(store, MountHooks(store))
        self._uploader = Uploader(store)

    def call(self, operation, *arguments):
        while True:
            try:
                return operation(Caller(next(_requests), 0, 0, self.origin), *arguments)
            except NotReady as waiting:
                waiting.work()

    def _place(self, path):
        directory, name = split(path)
        return self.catalog.tree.resolve(directory).id, name

    def mkdir(self, path):
        for each in lineage(path):
            if not self.catalog.tree.resolve(each):
                self.call(self.fs.names.mknod, *self._place(each), stat.S_IFDIR | 0o755)

    def create(self, path, flags=0):
        self.mkdir(split(path)[0])
        return self.call(self.fs.files.create, *self._place(path), stat.S_IFREG, os.O_WRONLY | flags)[
            0
        ].handle

    def open(self, path, flags=os.O_WRONLY | os.O_TRUNC):
        return self.call(self.fs.files.open, self.catalog.tree.resolve(path).id, flags).handle

    def save(self, path, data=b""):
        handle = self.open(path) if self.catalog.tree.resolve(path) else self.create(path)
        self.store.hot_files.path(handle >> HOT_SHIFT).write_bytes(data)
        self.fs.files.closer.flush(handle)
        self.fs.files.closer.release(handle)

    def link(self, path, to):
        self.call(self.fs.names.link, self.catalog.tree.resolve(path).id, *self._place(to))

    def rename(self, path, to):
        self.call(self.fs.names.rename, *self._place(path), *self._place(to), 0)

    def remove(self, path):
        """With all that is below it."""
        for name in self.names(path):
            self.remove(path + b"/" + name)
        self.call(self.fs.names.remove, *self._place(path))

    def names(self, directory=b""):
        found = self.catalog.tree.resolve(directory)
        return {name for _, name, _ in self.catalog.tree.children(found.id)} if found else set()

    def check(self):
        """Do the uploader's checks, and no upload."""
        self._uploader._check([v for v in self.catalog.versions.unstored() if v.node == self.catalog.node])

    def upload(self):
        while self._uploader.step() != IDLE_SECONDS:
            wait([batch.future for batch in self._uploader._batches.values()])
