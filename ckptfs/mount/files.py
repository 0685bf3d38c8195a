"""The rules for open files: which hot file a handle gets, and when a version is kept.

File data never comes here. The relay serves it from the hot file, after asking first (`before_read`,
`before_write`) if the handle is *gated*: its file is cold, or has not yet been made writable.

While a file has handles they all share one hot file, since the kernel allows an inode one backing
file. So to write in place, it is the old version that moves out, to a copy.
"""

import os
import stat
from typing import NamedTuple

from ckptfs import sealing
from ckptfs.model import Inode, Version
from ckptfs.mount.closing import Closing
from ckptfs.mount.copies import Copies
from ckptfs.mount.filling import Filler
from ckptfs.mount.names import Names
from ckptfs.mount.rules import Caller, Hooks
from ckptfs.store import Store

_REMEMBERED = 100_000


class Opened(NamedTuple):
    handle: int
    gated: bool
    unchanged: bool = False
    """The pages that the kernel has of this file are still right."""
    direct: bool = False
    """Writes may skip the mount's page cache: the hot file has its own."""


def _may_skip_cache(flags: int, mode: int) -> bool:
    """Only a write through the cache is followed by FSYNC for O_SYNC, and clears set-id bits."""
    return bool(flags & os.O_ACCMODE) and not (flags & os.O_DSYNC or mode & (stat.S_ISUID | stat.S_ISGID))


class Files:
    def __init__(self, store: Store, names: Names, filler: Filler, hooks: Hooks) -> None:
        self._store = store
        self._catalog = store.catalog
        self._names = names
        self._filler = filler
        self._hooks = hooks
        self._copies = Copies(store)
        self._cached: dict[int, int | None] = {}
        self.closing = Closing(store, names)

    def create(self, caller: Caller, parent: int, name: bytes, mode: int, flags: int) -> tuple[Opened, Inode]:
        def change() -> int:
            self._hooks.admit()
            inode = self._names.make(caller, parent, name, mode)
            hot = self._store.new_hot()
            sealing.begin(self._store, inode, hot)
            return self._catalog.handles.add(inode, hot, True)

        with self._catalog.write():
            handle = self._names.handle(self._names.once(caller, change))
            opened = Opened(handle.id, gated=False, direct=_may_skip_cache(flags, mode))
            return opened, self._names.getattr(handle.inode)

    def open(self, caller: Caller, inode: int, flags: int) -> Opened:
        truncates = bool(flags & os.O_TRUNC)
        writable = truncates or flags & os.O_ACCMODE != os.O_RDONLY

        def change() -> int:
            found = self._names.inode(inode)
            if truncates:
                self._hooks.admit()
                return self._catalog.handles.add(inode, self._resize(found, 0), True)
            hot = found.work or self._filler.hot_file(self._version(found))
            # A file that is opened for writing often is only read, so its copy can wait for the first
            # write. But a handle that is already open may have passthrough, and then this one gets it.
            appends = bool(flags & os.O_APPEND)
            if writable and (found.work or appends or self._catalog.handles.on(inode)):
                self._make_writable(found, hot, keeps_prefix=appends)
            elif not found.work:
                self._catalog.versions.use_hot(hot, complete=self._version(found).complete)
            return self._catalog.handles.add(inode, hot, writable)

        if truncates:
            sealing.capture_if_closed(self._store, inode)
        handle = self._names.once(caller, change)
        try:
            self._copies.commit()
            if truncates:
                self._cut(inode, 0)
            found = self._names.inode(inode)
            return self._opened(handle, found, writable)._replace(direct=_may_skip_cache(flags, found.mode))
        except Exception:
            self.closing.release(handle)
            raise

    def _opened(self, handle: int, inode: Inode, writable: bool) -> Opened:
        if inode.work:
            self._cached.pop(inode.id, None)
            return Opened(handle, gated=False)
        if len(self._cached) > _REMEMBERED:
            self._cached.clear()
        unchanged = self._cached.get(inode.id) == inode.version and not writable
        self._cached[inode.id] = inode.version
        return Opened(handle, writable or not self._version(inode).complete, unchanged)

    def _version(self, inode: Inode) -> Version:
        return self._catalog.versions[inode.version]

    def _make_writable(self, inode: Inode, hot: int, *, keeps_prefix: bool) -> None:
        """Hand the file's hot file to its writers, without losing a version that lives in it."""
        if inode.work is None:
            self._filler.require(self._version(inode))
            self._hooks.admit()
        self._take_over(inode, hot, keeps_prefix=keeps_prefix)
        if inode.work is None:
            os.utime(self._store.hot_path(hot), ns=(0, inode.mtime))

    def _take_over(self, inode: Inode, hot: int, *, keeps_prefix: bool) -> None:
        self._copies.prepare(hot, keeps_prefix=keeps_prefix)
        if inode.work is None or (inode.closed_at and not keeps_prefix):
            self._hooks.before_losing(inode)
            self._catalog.tree.update(inode.id, None, closed_at=None)
        if inode.work is None:
            sealing.begin(self._store, inode.id, hot)
        if not keeps_prefix:
            self._copies.vacate(hot)
            if inode.work is None:
                self._catalog.tree.update(inode.id, None, fsynced_size=None)
        self._cached.pop(inode.id, None)

    def _resize(self, inode: Inode, size: int) -> int:
        """Ready a file to be truncated or extended, and return the hot file that it is then written in."""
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
        if inode.fsynced_size is not None and inode.fsynced_size > size:
            self._catalog.tree.update(inode.id, None, fsynced_size=None)
        return hot

    def _cut(self, inode: int, size: int) -> None:
        """Cut the hot file, once the catalog has committed that no version lives there any more."""
        hot = self._names.inode(inode).work
        assert hot is not None
        path = self._store.hot_path(hot)
        if size or path.stat().st_size:  # A needless truncation makes ext4 flush the file when it is closed.
            os.truncate(path, size)
        else:
            os.utime(path)

    def truncate(self, inode: int, size: int) -> None:
        with self._catalog.write():
            self._resize(self._names.inode(inode), size)
        try:
            self._copies.commit()
            self._cut(inode, size)
        finally:
            self.closing.seal_if_closed(inode)

    def before_read(self, handle: int, offset: int, size: int) -> bool:
        """Wait for a range of a cold file. Return whether the whole file is there."""
        inode = self._names.inode(self._names.handle(handle).inode)
        if inode.work is not None:
            return True
        version = self._version(inode)
        self._filler.require(version, offset, size)
        return bool(version.complete)

    def before_write(self, handle: int) -> None:
        with self._catalog.write():
            found = self._names.handle(handle)
            self._make_writable(self._names.inode(found.inode), found.hot, keeps_prefix=False)
        self._copies.commit()

    def tidy(self) -> None:
        self.closing.catch_up()
        self._copies.drop_unused()
        self._names.drop_ghosts()
