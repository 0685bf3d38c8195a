"""The rules for open files: which hot file a handle gets. rewriting.py keeps the version that was in it.

File data never comes here. The relay serves it from the hot file, after asking first (`before_read`,
`before_write`) if the handle is *gated*: its file is cold, or has not yet been made writable.
"""

import errno
import os
import stat
from typing import NamedTuple

from ckptfs.errors import Interrupted
from ckptfs.model import Inode, Version
from ckptfs.mount.vfs.aliases import Aliases, named_by
from ckptfs.mount.vfs.close import Closing
from ckptfs.mount.vfs.copy_out import Copies
from ckptfs.mount.vfs.filler import Filler
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.rewrite import Rewriting
from ckptfs.mount.vfs.rules import Caller, Hooks, Refused
from ckptfs.mount.vfs.shared_files import Sharing
from ckptfs.store import seal
from ckptfs.store.store import Store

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
        self._rewriting = Rewriting(
            store, names, filler, hooks, self._copies, lambda inode: self._cached.pop(inode, None)
        )
        self._sharing = Sharing(store, names, filler)
        self.aliases = Aliases(store.catalog)
        self.closing = Closing(store, names)

    def create(self, caller: Caller, parent: int, name: bytes, mode: int, flags: int) -> tuple[Opened, Inode]:
        def change() -> int:
            self._hooks.admit()
            if self._catalog.shared and not flags & os.O_EXCL and self._names.has(parent, name):
                raise Refused(errno.ESTALE)  # Another node was quicker. The kernel looks again, and opens it.
            inode = self._names.make(caller, parent, name, mode)
            hot = self._store.new_hot()
            seal.begin(self._store, inode, hot)
            return self._catalog.handles.add(inode, hot, True)

        with self._catalog.write():
            handle = self._names.handle(self._names.once(caller, change))
            self.aliases.opening(handle.seen_as)
            opened = Opened(handle.id, gated=False, direct=_may_skip_cache(flags, mode))
            return opened, self._names.getattr(handle.inode)

    def open(self, caller: Caller, number: int, flags: int) -> Opened:
        """`number` is the kernel's for the file."""
        truncates, appends = bool(flags & os.O_TRUNC), bool(flags & os.O_APPEND)
        writable = truncates or flags & os.O_ACCMODE != os.O_RDONLY

        def change() -> int:
            found = self._names.inode(self.aliases.inode(number))
            if not writable:
                return handles.add(found.id, self._for_reading(self._names.settled(found)), False, number)
            found = self._claim(caller, number, found, truncates=truncates, appends=appends)
            if truncates:
                self._hooks.admit()
                return handles.add(found.id, self._rewriting.resize(found, 0), True, number)
            # A file that is opened for writing often is only read, so its copy can wait for the first
            # write. But a handle that is already open may have passthrough, and then this one gets it;
            # and another node might come between.
            if found.work or appends or self._catalog.shared or handles.on(found.id):
                hot = found.work or self._filler.hot_file(self._version(found))
                self._rewriting.make_writable(found, hot, keeps_prefix=appends)
            else:
                hot = self._for_reading(found)
            return handles.add(found.id, hot, True, number)

        handles = self._catalog.handles
        if truncates:
            seal.capture_if_closed(self._store, self.aliases.inode(number))
        self.aliases.opening(number)
        handle = self._names.once(caller, change)
        try:
            self._copies.commit()
            with self._catalog.read():
                found = self._names.inode(self._names.handle(handle).inode)
                opened = self._opened(handle, found._replace(id=number), writable)
            if truncates:
                self._rewriting.cut(found, 0)
            return opened._replace(direct=_may_skip_cache(flags, found.mode))
        except Interrupted:
            raise  # The rule is run again, and finds its handle.
        except Exception:
            self.closing.release(handle)
            raise

    def _for_reading(self, inode: Inode) -> int:
        if inode.work:
            return inode.work
        if inode.version is None:  # Another node is making it, and has closed nothing yet.
            return next((each.hot for each in self._catalog.handles.on(inode.id)), 0) or self._store.new_hot()
        version = self._version(inode)
        self._catalog.versions.use_hot(hot := self._filler.hot_file(version), complete=version.complete)
        return hot

    def _claim(self, caller: Caller, number: int, inode: Inode, *, truncates: bool, appends: bool) -> Inode:
        """The file that a writer is to get, which no other node is writing."""
        if not self._catalog.shared:
            return inode
        if inode.id != named_by(number) and not inode.nlink:
            raise Refused(errno.ESTALE)  # It was replaced since the kernel looked. Writes would be lost.
        if appends and not truncates:
            target = self._sharing.append_target(caller, inode)
            if target.id != inode.id:
                self.aliases.require_unused(number)
            inode = target
        return self._sharing.claim(self._names.settled(inode), replacing=truncates)

    def _opened(self, handle: int, inode: Inode, writable: bool) -> Opened:
        if inode.work or inode.version is None:
            self._cached.pop(inode.id, None)
            return Opened(handle, gated=False)
        if len(self._cached) > _REMEMBERED:
            self._cached.clear()
        unchanged = self._cached.get(inode.id) == inode.version and not writable
        self._cached[inode.id] = inode.version
        return Opened(handle, writable or not self._version(inode).complete, unchanged)

    def _version(self, inode: Inode) -> Version:
        return self._catalog.versions[inode.version]

    def truncate(self, number: int, size: int) -> None:
        with self._catalog.write():
            found = self._names.settled(self._names.inode(self.aliases.inode(number)))
            if found.id != named_by(number) and not found.work:
                raise Refused(errno.ESTALE)
            hot = self._rewriting.resize(self._sharing.claim(found, replacing=size == 0), size)
        try:
            self._copies.commit()
            self._rewriting.cut(found._replace(work=hot), size)
        finally:
            self.closing.seal_if_closed(found.id)

    def before_read(self, handle: int, offset: int, size: int) -> bool:
        """Wait for a range of a cold file. Return whether the whole file is there."""
        with self._catalog.read():
            inode = self._names.inode(self._names.handle(handle).inode)
            if inode.work is not None:
                return True
            version = self._version(inode)
        self._filler.require(version, offset, size)
        return bool(version.complete)

    def before_write(self, handle: int) -> None:
        with self._catalog.write():
            found = self._names.handle(handle)
            self._rewriting.make_writable(self._names.inode(found.inode), found.hot, keeps_prefix=False)
        self._copies.commit()

    def tidy(self) -> None:
        self.closing.catch_up()
        self._copies.drop_unused()
        self._names.drop_ghosts()
        self.aliases.tidy()
