"""The operations on names and attributes. The kernel has already checked permissions, and all else it can."""

import errno
import os
import stat
import time
from collections import deque
from collections.abc import Callable

from ckptfs.catalog.changes import ATTRIBUTES
from ckptfs.catalog.limits import MAX_LINKS
from ckptfs.catalog.tree import Tree
from ckptfs.model import NAME_MAX, Entry, Handle, Inode
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.rules import Caller, Hooks, Refused, marked
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.store import seal
from ckptfs.store.hot_files import HotFiles

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
_MAX_UNLINKED = 1024
_RETAIN_SECONDS = 2.0


def add_inode(
    tree: Tree,
    caller: Caller,
    directory: Inode,
    name: bytes,
    mode: int,
    rdev: int = 0,
    target: bytes | None = None,
) -> int:
    """Make an inode that belongs to the caller, under a name that is known to be free."""
    gid = caller.gid
    if directory.mode & stat.S_ISGID:
        gid = directory.gid
        mode |= stat.S_ISGID if stat.S_ISDIR(mode) else 0
    now = time.time_ns()
    return tree.add(
        directory.id, name, Entry(mode, caller.uid, gid, rdev, now, now, now, target), caller.origin
    )


class Names:
    def __init__(self, hot_files: HotFiles, node_rules: NodeRules, hooks: Hooks) -> None:
        self._hot_files = hot_files
        self._catalog = hot_files.catalog
        self._tree = hot_files.catalog.tree
        self._node_rules = node_rules
        self._hooks = hooks
        self._raced_until = 0.0
        self._unlinked = deque[int](maxlen=_MAX_UNLINKED)
        """The latest inodes that the kernel knows to have no name."""
        self._retained = deque((0.0, handle) for handle in hot_files.catalog.handles.placeholders())

    def once(self, caller: Caller, change: Callable[[], int | None]) -> int:
        """Make a change in one transaction, unless a worker that has since died already made it."""
        with self._catalog.write() as tx:
            tx.sign()
            result = self._catalog.handles.reply(caller.request)
            if result is None:
                result = change() or 0
                self._catalog.handles.record_reply(caller.request, result)
        return result

    def inode(self, inode: int) -> Inode:
        found = self._tree.inode(inode)
        if found is None:
            self._raced_until = time.monotonic() + 5 * _RETAIN_SECONDS
            raise Refused(errno.ESTALE)  # The kernel then looks the path up again, once.
        return found

    def to_open(self, inode: int) -> Inode:
        """Return the inode that a new handle is to be on. The caller has a write transaction."""
        return self.inode(inode)

    def require_fresh_name(self, inode: Inode) -> None:
        """Have the kernel look again, if a writer may have come by a cached name that has since been taken.

        Rounding, `undelete` and healing replace files in the catalog. If a reader keeps the old inode alive,
        what is written to it is lost. The second try passes, so that /proc/self/fd can open an unlinked file.
        """
        if self._node_rules.cache_seconds and not inode.nlink and inode.id not in self._unlinked:
            self._unlinked.append(inode.id)
            raise Refused(errno.ESTALE)

    def handle(self, handle: int) -> Handle:
        found = self._catalog.handles.find(handle)
        if found is None:
            raise Refused(errno.EBADF)
        return found

    def inode_of_handle(self, handle: int) -> Inode:
        return self._tree.inode_of_handle(handle) or self.inode(self.handle(handle).inode)

    def _retain_replaced(self, inode: Inode) -> None:
        """Keep a replaced inode for 2 s, if a reader has lately found its inode gone.

        The kernel retries ESTALE only once, so a second rename between LOOKUP and OPEN would fail the open.
        """
        now = time.monotonic()
        if (now < self._raced_until or self._node_rules.always_retains_replaced) and not inode.is_dir:
            self._retained.append((now + _RETAIN_SECONDS, self._catalog.handles.add_placeholder(inode.id)))

    def release_retained(self) -> None:
        """Drop the replaced inodes that have been kept long enough."""
        while self._retained and self._retained[0][0] < time.monotonic():
            with self._catalog.write():
                if placeholder := self._catalog.handles.find(self._retained[0][1]):
                    self._catalog.handles.remove(placeholder.id)
                    self._tree.forget_if_unused(placeholder.inode)
            self._retained.popleft()

    def with_live_size(self, inode: Inode) -> Inode:
        """Take the size and times of a file that is being written from its hot file, where writes go."""
        if inode.work is None:
            return inode if inode.closing_size is None else inode._replace(size=inode.closing_size)
        try:
            found = os.stat(self._hot_files.path(inode.work))
        except FileNotFoundError:  # It was removed from outside. The name must stay listed and deletable.
            return inode
        ctime = max(inode.ctime, found.st_ctime_ns)
        return inode._replace(size=found.st_size, mtime=found.st_mtime_ns, ctime=ctime)

    def getattr(self, inode: int) -> Inode:
        return self.with_live_size(self.inode(inode))

    def _find(self, parent: int, name: bytes) -> Inode | None:
        if len(name) > NAME_MAX:
            raise Refused(errno.ENAMETOOLONG)
        return self._tree.lookup(parent, name)

    def _existing(self, parent: int, name: bytes) -> Inode:
        found = self._find(parent, name)
        if found is None:
            raise Refused(errno.ENOENT)
        return found

    def _directory_without(self, parent: int, name: bytes) -> Inode:
        """Return the directory `parent`, or refuse if it already has `name`."""
        if self._find(parent, name):
            raise Refused(errno.EEXIST)
        return self.inode(parent)

    def lookup(self, parent: int, name: bytes) -> Inode:
        if name in (b".", b".."):
            return self.getattr(parent if name == b"." else self._tree.parent(parent))
        return self.with_live_size(self._existing(parent, name))

    def opendir(self, directory: int) -> None:
        """Refuse a directory that cannot be listed. The kernel retries an open, but not a listing."""

    def readdir(self, directory: int, after: int, limit: int) -> list[tuple[int, bytes, Inode]]:
        """Return entries as (cookie, name, inode). The cookies 1 and 2 are `.` and `..`."""
        dots = [(n, name, self.lookup(directory, name)) for n, name in ((1, b"."), (2, b"..")) if n > after]
        children = self._tree.children(directory, after - 2, limit)
        return dots + [(cookie + 2, name, self.with_live_size(inode)) for cookie, name, inode in children]

    def make(
        self, caller: Caller, parent: int, name: bytes, mode: int, rdev: int = 0, target: bytes | None = None
    ) -> int:
        directory = self._directory_without(parent, name)
        if stat.S_ISDIR(mode):
            self._node_rules.check_mkdir(parent, name)
        return add_inode(self._tree, caller, directory, name, mode, rdev, target)

    def mknod(
        self, caller: Caller, parent: int, name: bytes, mode: int, rdev: int = 0, target: bytes | None = None
    ) -> Inode:
        """Make a directory, a link, a special file or an empty file, without opening it."""

        def change() -> int:
            inode = self.make(caller, parent, name, mode, rdev, target)
            if stat.S_ISREG(mode):
                self._tree.update(inode, version=self._catalog.versions.add(0, None, None, caller.origin))
            return inode

        return self.getattr(self._catalog.concurrently(lambda: self.once(caller, change)))

    def link(self, caller: Caller, inode: int, parent: int, name: bytes) -> Inode:
        def change() -> None:
            self._directory_without(parent, name)
            if not (links := self.inode(inode).nlink):
                raise Refused(errno.ENOENT)
            if links >= MAX_LINKS:
                raise Refused(errno.EMLINK)
            self._tree.link(parent, name, self.inode(inode).id, time.time_ns())

        self.once(caller, change)
        return self.getattr(inode)

    def _before_losing(self, parent: int, name: bytes, inode: Inode, to: bytes | None = None) -> None:
        self._hooks.before_losing(inode, self._tree.path_in(parent, name), to)

    def _remove(
        self, caller: Caller, parent: int, name: bytes, inode: Inode, *, replacing: bool = False
    ) -> None:
        if inode.is_dir and self._tree.children(inode.id, limit=1):
            raise Refused(errno.ENOTEMPTY)
        self._node_rules.require_sealed(inode)
        if inode.work and seal.capture_if_closed(self._hot_files, inode.id):
            inode = self.inode(inode.id)
        self._before_losing(parent, name, inode)
        self._tree.unlink(parent, name, inode.id, time.time_ns(), None if replacing else caller.origin)
        self._tree.forget_if_unused(inode.id)
        if inode.nlink == 1:
            self._unlinked.append(inode.id)

    def remove(self, caller: Caller, parent: int, name: bytes) -> None:
        def change() -> None:
            self._node_rules.before_destroying(inode := self._existing(parent, name))
            self._remove(caller, parent, name, inode)

        self._catalog.concurrently(lambda: self.once(caller, change))

    def rename(
        self, caller: Caller, parent: int, name: bytes, new_parent: int, new_name: bytes, flags: int
    ) -> int:
        """Rename, and return the inode that moved."""

        def renamer(inode: Inode) -> Origin | None:
            return marked(caller.origin, Mark.RENAMED) if inode.is_dir else None

        def change() -> int:
            if flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
                raise Refused(errno.EINVAL)
            source = self._existing(parent, name)
            target = self._find(self.inode(new_parent).id, new_name)
            if not source.is_file or source.nlink > 1 or parent != new_parent or flags == RENAME_EXCHANGE:
                self._catalog.require_alone()
            elif target:
                self._node_rules.before_destroying(target)
            if target and flags == RENAME_NOREPLACE:
                raise Refused(errno.EEXIST)
            if not target and flags == RENAME_EXCHANGE:
                raise Refused(errno.ENOENT)
            if target and target.id == source.id:
                return source.id
            if target and flags == RENAME_EXCHANGE:
                self._node_rules.check_move(source, new_parent, new_name, None)
                self._node_rules.check_move(target, parent, name, None)
            else:
                self._node_rules.check_move(source, new_parent, new_name, target)
            now = time.time_ns()
            self._before_losing(parent, name, source, self._tree.path_in(new_parent, new_name))
            if target and flags == RENAME_EXCHANGE:
                self._before_losing(new_parent, new_name, target)
                self._tree.unlink(new_parent, new_name, target.id, now)
            elif target:
                self._retain_replaced(target)
                self._remove(caller, new_parent, new_name, target, replacing=True)
            leaves = parent != new_parent and flags != RENAME_EXCHANGE
            self._tree.unlink(parent, name, source.id, now, caller.origin if leaves else None)
            self._tree.link(new_parent, new_name, source.id, now, renamer(source))
            if target and flags == RENAME_EXCHANGE:
                self._tree.link(parent, name, target.id, now, renamer(target))
            return source.id

        return self._catalog.concurrently(lambda: self.once(caller, change))

    def set_attributes(self, inode: int, changes: dict[str, int]) -> Inode:
        """Set any of mode, uid, gid, atime and mtime."""
        with self._catalog.write() as tx:
            tx.sign()
            found = self.inode(inode)
            fields = {name: max(-(1 << 63), min(value, (1 << 63) - 1)) for name, value in changes.items()}
            if "mode" in fields:
                fields["mode"] = stat.S_IFMT(found.mode) | stat.S_IMODE(fields["mode"])
            if found.work is not None and "mtime" in fields:
                os.utime(self._hot_files.path(found.work), ns=(0, fields.pop("mtime")))
            self._tree.update(inode, ATTRIBUTES, ctime=time.time_ns(), **fields)
        return self.getattr(inode)
