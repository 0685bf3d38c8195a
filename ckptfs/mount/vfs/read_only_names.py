"""The names of a read-only mount: those of the tree, less what a `View` hides, and with what it keeps.

A kept name is in a generation, and not in the tree. Putting it back there would let a later writer on this
store publish it, so it gets a number of its own, and a kept file has an inode only while it is open. This
process alone remembers those numbers. A new worker answers ESTALE, and the kernel looks the path up again.
"""

import errno
import stat
from collections.abc import Sequence
from typing import Protocol, TypeVar

from ckptfs.model import NAME_MAX, Entry, Inode, join
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.rules import Hooks, Refused
from ckptfs.store.hot_files import HotFiles
from ckptfs_accel import digest

K = TypeVar("K")
V = TypeVar("V")

_KEPT_FILE = 1 << 62
"""Added to a version's id, it gives the number of a kept file."""
_KEPT_OTHER = 3 << 61
"""Added to a hash of its path, it gives the number of a kept directory or link."""
_KEPT_COOKIE = 1 << 48
_REMEMBERED = 100_000


class View(Protocol):
    """The decisions that belong to the layer above. Each is asked inside one view of the catalog."""

    def at(self, path: bytes, inode: Inode | None) -> Inode | Entry | None:
        """Given what the tree has at `path`, return that, or a kept entry in its place, or nothing."""

    def listed(self, path: bytes, inode: Inode) -> Inode | Entry | None:
        """Like `at`, for a listing of the directory above."""

    def kept_children(self, directory: bytes) -> dict[bytes, Entry]:
        """List a directory that is kept."""

    def note_open(self, version: int) -> None:
        """Note that a reader has opened this version."""


def _remember(known: dict[K, V], key: K, value: V) -> None:
    known.pop(key, None)
    known[key] = value
    if len(known) > _REMEMBERED:
        del known[next(iter(known))]


class ReadOnlyNames(Names):
    def __init__(self, hot_files: HotFiles, node_rules: NodeRules, hooks: Hooks, view: View) -> None:
        super().__init__(hot_files, node_rules, hooks)
        self._view = view
        self._given: dict[int, tuple[bytes, Inode]] = {}
        """What the kernel was told of directories and of kept names. It may hold them past a snapshot."""
        self._cookies: dict[tuple[int, bytes], int] = {}
        """With these, a listing goes on where it was, even if its directory is deleted meanwhile."""

    def _give(self, path: bytes, found: Inode | Entry) -> Inode:
        """Return the inode to give the kernel for `path`, and remember it if the tree may not have it."""
        if isinstance(found, Entry):
            version = self._catalog.versions[found.version] if found.version else None
            number = _KEPT_FILE | version.id if version else _KEPT_OTHER | int.from_bytes(digest(path)[:7])
            blank = Inode._make([None] * len(Inode._fields))
            found = blank._replace(
                id=number,
                nlink=1,
                size=version.size if version else 0,
                **{name: value for name, value in found._asdict().items() if name != "link"},
            )
        if found.is_dir or found.id & _KEPT_FILE:
            _remember(self._given, found.id, (path, found))
        return found

    def _directory(self, number: int) -> tuple[bytes, Inode | None]:
        """Return a directory's path, and the directory that the tree has there now."""
        if paths := self._tree.paths(number):
            return paths[0], self._tree.inode(number)
        if number not in self._given:
            raise Refused(errno.ESTALE)
        there = self._tree.resolve(path := self._given[number][0])
        return path, there if there and there.is_dir else None

    def inode(self, inode: int) -> Inode:
        if found := self._tree.inode(inode):
            return found
        if given := self._given.get(inode):
            return given[1]
        is_kept_file = inode & _KEPT_OTHER == _KEPT_FILE
        opened = self._tree.inode_of_version(inode ^ _KEPT_FILE) if is_kept_file else None
        return super().inode(opened or inode)

    def to_open(self, inode: int) -> Inode:
        found = self.inode(inode)
        if found.version:
            self._view.note_open(found.version)
        if not found.id & _KEPT_FILE:
            return found
        if not found.version or self._catalog.versions.find(found.version) is None:
            raise Refused(errno.ESTALE)
        return super().inode(self._tree.inode_of_version(found.version) or self._tree.make(found.entry()))

    def lookup(self, parent: int, name: bytes) -> Inode:
        if name in (b".", b".."):
            return super().lookup(parent, name)
        if len(name) > NAME_MAX:
            raise Refused(errno.ENAMETOOLONG)
        above, directory = self._directory(parent)
        found = self._view.at(path := join(above, name), directory and self._tree.lookup(directory.id, name))
        if found is None:
            raise Refused(errno.ENOENT)
        return self._give(path, found)

    def opendir(self, directory: int) -> None:
        with self._catalog.read():
            self._directory(directory)

    def readdir(self, directory: int, after: int, limit: int) -> list[tuple[int, bytes, Inode]]:
        page = [(n, name, self.lookup(directory, name)) for n, name in ((1, b"."), (2, b"..")) if n > after]
        path, there = self._directory(directory)
        found = self._view.at(path, there)
        children: Sequence[tuple[int, bytes, Inode | Entry]]
        if isinstance(found, Inode):
            children = self._in_tree(path, found, after, limit)
        else:
            kept = self._view.kept_children(path) if found and stat.S_ISDIR(found.mode) else {}
            every = sorted(
                (self._cookies.get((directory, name), _KEPT_COOKIE + position), name)
                for position, name in enumerate(sorted(kept))
            )
            children = [(cookie, name, kept[name]) for cookie, name in every if cookie > after][:limit]
        for cookie, name, child in children:
            _remember(self._cookies, (directory, name), cookie)
            page.append((cookie, name, self._give(join(path, name), child)))
        return page

    def _in_tree(
        self, path: bytes, directory: Inode, after: int, limit: int
    ) -> list[tuple[int, bytes, Inode | Entry]]:
        """Return the next children that are listed. An empty page would end the listing."""
        while children := self._tree.children(directory.id, after - 2, limit):
            shown = ((at + 2, name, self._view.listed(join(path, name), each)) for at, name, each in children)
            if page := [(cookie, name, each) for cookie, name, each in shown if each]:
                return page
            after = children[-1][0] + 2
        return []
