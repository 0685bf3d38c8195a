"""The rules for open files: which hot file a handle gets, and when a version is kept or sealed.

File data never comes here. The relay serves it from the hot file, after asking first (`before_read`,
`before_write`) if the handle is *gated*: its file is cold, or has not yet been made writable.

While a file has handles they all share one hot file, since the kernel allows an inode one backing
file. So to write in place, it is the old version that moves out, to a copy.
"""

import errno
import os
import time
from typing import NamedTuple

from ckptfs import sealing
from ckptfs.catalog.handles import HOT_SHIFT
from ckptfs.model import Handle, Inode, Version
from ckptfs.mount.filling import Filler
from ckptfs.mount.names import Names
from ckptfs.mount.rules import Caller, Hooks, NotReady, Refused
from ckptfs.store import Store

_REMEMBERED = 100_000


class Opened(NamedTuple):
    handle: int
    gated: bool
    unchanged: bool = False
    """The pages that the kernel has of this file are still right."""


class Files:
    def __init__(self, store: Store, names: Names, filler: Filler, hooks: Hooks) -> None:
        self._store = store
        self._catalog = store.catalog
        self._names = names
        self._filler = filler
        self._hooks = hooks
        self._copies: dict[tuple[int, ...], int] = {}
        self._cached: dict[int, int | None] = {}
        self._fsynced: dict[int, tuple[int, int]] = {}

    def create(self, caller: Caller, parent: int, name: bytes, mode: int) -> tuple[Opened, Inode]:
        def change() -> int:
            self._hooks.admit()
            inode = self._names.make(caller, parent, name, mode)
            hot = self._store.new_hot()
            sealing.begin(self._store, inode, hot)
            return self._catalog.handles.add(inode, hot, True)

        handle = self._handle(self._names.once(caller, change))
        return Opened(handle.id, gated=False), self._names.getattr(handle.inode)

    def open(self, caller: Caller, inode: int, flags: int) -> Opened:
        writable = flags & os.O_ACCMODE != os.O_RDONLY or bool(flags & os.O_TRUNC)

        def change() -> int:
            found = self._names.inode(inode)
            if flags & os.O_TRUNC:
                self._hooks.admit()
                return self._catalog.handles.add(inode, self._resize(found, 0), True)
            hot = found.work or self._filler.hot_file(self._version(found))
            # A file that is opened for writing often is only read, so its copy can wait for the first
            # write. But a handle that is already open may have passthrough, and then this one gets it.
            appends = bool(flags & os.O_APPEND)
            if writable and (found.work or appends or self._catalog.handles.on(inode)):
                self._make_writable(found, hot, keeps_prefix=appends)
            return self._catalog.handles.add(inode, hot, writable)

        handle = self._names.once(caller, change)
        if flags & os.O_TRUNC:
            self._cut(inode, 0)
        found = self._names.inode(inode)
        if found.work:
            self._cached.pop(inode, None)
            return Opened(handle, gated=False)
        if len(self._cached) > _REMEMBERED:
            self._cached.clear()
        unchanged = self._cached.get(inode) == found.version and not writable
        self._cached[inode] = found.version
        return Opened(handle, writable or not self._version(found).complete, unchanged)

    def _version(self, inode: Inode) -> Version:
        return self._catalog.versions[inode.version]

    def _handle(self, handle: int) -> Handle:
        found = self._catalog.handles.find(handle)
        if found is None:
            raise Refused(errno.EBADF)
        return found

    def _make_writable(self, inode: Inode, hot: int, *, keeps_prefix: bool) -> None:
        """Hand the file's hot file to its writers, without losing a version that lives in it."""
        if inode.work is None:
            self._filler.require(self._version(inode))
            self._hooks.admit()
            os.utime(self._store.hot_path(hot), ns=(0, inode.mtime))
        self._take_over(inode, hot, keeps_prefix=keeps_prefix)

    def _take_over(self, inode: Inode, hot: int, *, keeps_prefix: bool) -> None:
        versions = self._catalog.versions
        tenants = [] if keeps_prefix else versions.on_hot_file(hot)
        needy = [v for v in tenants if v.size and v.complete and not versions.is_safe(v)]
        key = (hot, *(version.id for version in needy))
        if needy and key not in self._copies:
            size = max(version.size for version in needy)
            raise NotReady(lambda: self._copies.update({key: self._store.copy_hot(hot, size)}))
        if inode.work is None:
            self._hooks.before_losing(inode)
            sealing.begin(self._store, inode.id, hot)
        copy = self._copies.pop(key, None)
        for version in tenants:
            versions.update(version.id, hot=copy if version in needy else None)
        self._cached.pop(inode.id, None)

    def _resize(self, inode: Inode, size: int) -> int:
        """Truncate or extend a file, and return the hot file that it is then written in."""
        handles = self._catalog.handles.on(inode.id)
        if size == 0 and inode.work is None and not handles:
            hot = self._store.new_hot()
            self._take_over(inode, hot, keeps_prefix=True)
            return hot
        if size == 0 and inode.work is None:
            hot = handles[0].hot
            self._filler.abandon(hot)
            self._take_over(inode, hot, keeps_prefix=False)
            self._catalog.versions.use_hot(hot, complete=True)
        else:
            hot = inode.work or self._filler.hot_file(self._version(inode))
            self._make_writable(inode, hot, keeps_prefix=size >= self._names.getattr(inode.id).size)
        return hot

    def _cut(self, inode: int, size: int) -> None:
        """Cut the hot file, once the catalog has committed that no version lives there any more."""
        hot = self._names.inode(inode).work
        assert hot is not None
        path = self._store.hot_path(hot)
        if size or path.stat().st_size:  # A needless truncation makes ext4 flush the file when it is closed.
            os.truncate(path, size)
        self._fsynced.pop(hot, None)

    def truncate(self, inode: int, size: int) -> None:
        with self._catalog.write():
            self._resize(self._names.inode(inode), size)
        try:
            self._cut(inode, size)
        finally:
            self.seal_if_closed(inode)

    def before_read(self, handle: int, offset: int, size: int) -> bool:
        """Wait for a range of a cold file. Return whether the whole file is there."""
        inode = self._names.inode(self._handle(handle).inode)
        if inode.work is not None:
            return True
        version = self._version(inode)
        self._filler.require(version, offset, size)
        return bool(version.complete)

    def before_write(self, handle: int) -> None:
        with self._catalog.write():
            found = self._handle(handle)
            self._make_writable(self._names.inode(found.inode), found.hot, keeps_prefix=False)

    def flush(self, handle: int) -> int | None:
        """Note a writer's close(), which comes before it returns, unlike RELEASE. Return what was written."""
        with self._catalog.write():
            inode = self._names.inode(self._handle(handle).inode)
            if inode.work is None:
                return None
            self._catalog.tree.update(inode.id, None, closed_at=time.time())
        return inode.id

    def release(self, handle: int) -> None:
        with self._catalog.write():
            if found := self._catalog.handles.find(handle):
                self._catalog.handles.remove(handle)
                self._catalog.tree.forget_if_unused(found.inode)
                self.seal_if_closed(found.inode, patience=5 if found.writable else 0)

    def seal_if_closed(self, inode: int, patience: int = 0) -> None:
        """Seal a file that nobody can write to. The kernel lets go of it a moment after RELEASE."""
        found = self._catalog.tree.inode(inode)
        if not found or found.work is None or any(h.writable for h in self._catalog.handles.on(inode)):
            return
        while sealing.has_writer(self._store, found.work):
            if not patience:
                return
            patience -= 1
            time.sleep(0.001)
        synced = self._fsynced.pop(found.work, None) == self._stamp(found.work)
        sealing.seal(self._store, found, **({"synced": 1} if synced else {}))

    def seal_stragglers(self) -> None:
        """Seal the files whose last writer was a mapping."""
        for inode in self._catalog.tree.at_work():
            self.seal_if_closed(inode.id)

    def _stamp(self, hot: int) -> tuple[int, int]:
        found = os.stat(self._store.hot_path(hot))
        return found.st_size, found.st_ctime_ns

    def fsync(self, handle: int) -> None:
        """Make a file's bytes and its name safe on the local disk. Slow: not for the rules' thread."""
        hot = handle >> HOT_SHIFT
        before = self._names.inode(self._handle(handle).inode)
        stamp = self._stamp(hot)
        self._store.sync_hot(hot)
        with self._catalog.write():
            if before.work and self._names.inode(before.id).work:
                self._catalog.tree.update(before.id, None, fsynced_size=stamp[0])
                self._fsynced[hot] = stamp
            elif before.version:
                self._catalog.versions.update(before.version, synced=1)
        self._catalog.sync()
