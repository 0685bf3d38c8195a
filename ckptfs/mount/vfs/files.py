"""The operations on open files, which decide the hot file that each handle gets.

File data never comes here. The relay serves it from the hot file. If the handle is *gated*, because its file
is cold or has not yet been made writable, the relay first calls `before_read` or `before_write`.
"""

import errno
import os
import stat
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from ckptfs.errors import Interrupted
from ckptfs.model import Inode, Version
from ckptfs.mount.vfs.close import Closer
from ckptfs.mount.vfs.copy_out import CopyOut
from ckptfs.mount.vfs.filler import Filler
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.rewrite import Rewriter
from ckptfs.mount.vfs.rules import Caller, Hooks, Refused, marked
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.store import seal
from ckptfs.store.hot_files import HotFiles

_MAX_CACHED = 100_000


class Opened(NamedTuple):
    handle: int
    gated: bool
    unchanged: bool = False
    """The pages that the kernel has of this file are still right."""
    direct: bool = False
    """Writes may skip the mount's page cache: the hot file has its own."""


def _may_skip_cache(flags: int, mode: int) -> bool:
    """Say whether a handle's writes may skip the mount's page cache.

    Only a write through the cache is followed by FSYNC for O_SYNC, and clears set-id bits.
    """
    return bool(flags & os.O_ACCMODE) and not (flags & os.O_DSYNC or mode & (stat.S_ISUID | stat.S_ISGID))


class Files:
    def __init__(
        self, hot_files: HotFiles, node_rules: NodeRules, names: Names, filler: Filler, hooks: Hooks
    ) -> None:
        self._hot_files = hot_files
        self._catalog = hot_files.catalog
        self._node_rules = node_rules
        self._names = names
        self._filler = filler
        self._hooks = hooks
        self._copy_out = CopyOut(hot_files)
        self._cached: dict[int, int | None] = {}
        self._rewriter = Rewriter(
            hot_files, names, filler, hooks, self._copy_out, lambda inode: self._cached.pop(inode, None)
        )
        self.closer = Closer(hot_files, node_rules, names)

    def create(self, caller: Caller, parent: int, name: bytes, mode: int, flags: int) -> tuple[Opened, Inode]:
        def change() -> int:
            self._hooks.admit()
            try:
                inode = self._names.make(caller, parent, name, mode)
            except Refused as refusal:
                if refusal.errno == errno.EEXIST and not flags & os.O_EXCL:
                    self._node_rules.open_instead()
                raise
            hot = self._hot_files.new()
            seal.begin(self._catalog, inode, hot, marked(caller.origin, Mark.LEFT_OPEN), is_new=True)
            return self._catalog.handles.add(inode, hot, True)

        def create() -> tuple[Opened, Inode]:
            inode = self._names.inode_of_handle(handle := self._names.once(caller, change))
            self._node_rules.note_open(inode.id)
            opened = Opened(handle, False, direct=_may_skip_cache(flags, mode))
            return opened, self._names.with_live_size(inode)

        return self._catalog.concurrently(create)

    def open(self, caller: Caller, number: int, flags: int) -> Opened:
        """Open the file that the kernel knows by `number`."""
        truncates, appends = bool(flags & os.O_TRUNC), bool(flags & os.O_APPEND)
        writable = truncates or flags & os.O_ACCMODE != os.O_RDONLY
        by = marked(caller.origin, Mark.LEFT_OPEN)  # Until its close().

        def change() -> int:
            found = self._names.to_open(self._node_rules.inode_for(number))
            if not writable:
                self._node_rules.require_sealed(found)
                return handles.add(found.id, self._hot_file_to_read(found), False, number)
            self._names.require_fresh_name(found)
            if truncates:
                self._node_rules.before_destroying(found)
            found = self._node_rules.claim_for_open(caller, number, found, flags, self._filler.begin)
            if truncates:
                self._hooks.admit()
                return handles.add(found.id, self._rewriter.prepare_resize(found, 0, by), True, number)
            # A file that is opened for writing is often only read, so copying its old version can wait for
            # the first write. But if another handle has passthrough, this one gets it, and no write is seen.
            if found.work or appends or not self._node_rules.may_defer_rewrite or handles.on(found.id):
                hot = found.work or self._filler.hot_file(self._version(found))
                writer = by if appends or not found.size else marked(by, Mark.IN_PLACE)
                with self.closer.touching(found):
                    self._rewriter.make_writable(found, hot, writer, keeps_prefix=appends)
            else:
                hot = self._hot_file_to_read(found)
            return handles.add(found.id, hot, True, number)

        handles = self._catalog.handles
        if truncates and (now := self._catalog.tree.inode(self._node_rules.inode_for(number))) and now.work:
            seal.capture_if_closed(self._hot_files, now.id)
        self._node_rules.note_open(number)
        once = partial(self._names.once, caller, change)
        handle = self._catalog.concurrently(once) if truncates else once()
        try:
            self._copy_out.commit()
            with self._catalog.read():
                found = self._names.inode_of_handle(handle)
                opened = self._opened(handle, found._replace(id=number), writable)
            if truncates:
                self._rewriter.truncate(found, 0)
            return opened._replace(direct=_may_skip_cache(flags, found.mode))
        except Interrupted:
            raise  # The operation is run again, and finds its handle.
        except Exception:
            self.closer.release(handle)
            raise

    def _hot_file_to_read(self, inode: Inode) -> int:
        if inode.work:
            return inode.work
        if inode.version is None:  # Another node is creating it, and has closed nothing yet.
            return next((each.hot for each in self._catalog.handles.on(inode.id)), 0) or self._hot_files.new()
        version = self._version(inode)
        self._catalog.versions.use_hot(hot := self._filler.hot_file(version), complete=version.complete)
        return hot

    def _opened(self, handle: int, inode: Inode, writable: bool) -> Opened:
        if inode.work or inode.version is None:
            self._cached.pop(inode.id, None)
            return Opened(handle, gated=False)
        if len(self._cached) > _MAX_CACHED:
            self._cached.clear()
        unchanged = self._cached.get(inode.id) == inode.version and not writable
        self._cached[inode.id] = inode.version
        return Opened(handle, writable or not self._version(inode).complete, unchanged)

    def _version(self, inode: Inode) -> Version:
        return self._catalog.versions[inode.version]

    def truncate(self, number: int, size: int, by: Origin | None = None) -> None:
        with self._catalog.write():
            found = self._names.inode(self._node_rules.inode_for(number))
            hot = self._rewriter.prepare_resize(
                self._node_rules.claim_for_truncate(number, found, size), size, by
            )
        try:
            self._copy_out.commit()
            with self.closer.touching(found):
                self._rewriter.truncate(found._replace(work=hot), size)
        finally:
            self.closer.seal_if_closed(found.id)

    def set_attributes(self, inode: int, changes: dict[str, int]) -> Inode:
        with self.closer.touching(self._names.inode(inode)) if "mtime" in changes else nullcontext():
            return self._names.set_attributes(inode, changes)

    def before_read(self, handle: int, offset: int, size: int) -> bool:
        """Wait for a range of a cold file. Return whether the whole file is there."""
        with self._catalog.read():
            inode = self._names.inode_of_handle(handle)
            if inode.work is not None:
                return True
            version = self._version(inode)
        self._filler.require(version, offset, size)
        return bool(version.complete)

    def before_write(self, handle: int, by: Origin | None = None) -> None:
        """Make a gated handle's file writable, which may copy its old version out."""
        with self._catalog.write():
            found = self._names.handle(handle)
            inode = self._names.inode(found.inode)
            has_bytes = self._names.with_live_size(inode).size > 0
            by = marked(by, Mark.LEFT_OPEN | Mark.IN_PLACE if has_bytes else Mark.LEFT_OPEN)
            self._rewriter.make_writable(inode, found.hot, by, keeps_prefix=False)
        self._copy_out.commit()

    def clean_up(self) -> None:
        """Do the periodic work: retry what failed, and drop what has expired."""
        self.closer.catch_up()
        self._copy_out.drop_unused()
        self._filler.stop_unread()
        self._names.release_retained()
        self._node_rules.clean_up()
