"""Adds many inodes and names to the tree in a few statements."""

import stat
from collections import Counter

from ckptfs.catalog.changes import SUBTREE
from ckptfs.catalog.db import Database
from ckptfs.catalog.jobs import NO_ORIGIN
from ckptfs.model import Entry
from ckptfs.repository.evidence import Origin


class Graft:
    """A batch of `Tree.make` and `Tree.link` for one transaction. Nothing is in the tree until `write`."""

    def __init__(self, db: Database, origin: Origin | None = None) -> None:
        self._db, self._origin = db, origin or NO_ORIGIN
        self._inodes: dict[int, Entry] = {}
        self._names: list[tuple[int, bytes, int]] = []

    def make(self, entry: Entry) -> int:
        with self._db.write() as tx:
            self._inodes[inode := tx.next_id()] = entry
        return inode

    def link(self, parent: int, name: bytes, inode: int) -> None:
        """Give a name to an inode from `make`, without changing any timestamp."""
        self._names.append((parent, name, inode))

    def write(self) -> None:
        links = Counter(inode for _, _, inode in self._names)
        for parent, _, inode in self._names:
            if stat.S_ISDIR(self._inodes[inode].mode):
                links.update((parent, inode))
        # One change covers everything below its name.
        tops = [parent.to_bytes(8) + name for parent, name, _ in self._names if parent not in self._inodes]
        with self._db.write() as tx:
            tx.insert(
                "INSERT INTO inodes (id, mode, uid, gid, rdev, atime, mtime, ctime, target, version, nlink, "
                "job, pid, marks) VALUES {}",
                ((inode, *entry[:9], links[inode], *self._origin) for inode, entry in self._inodes.items()),
            )
            tx.insert(
                "INSERT INTO entries VALUES {}",
                ((parent, name, tx.next_id(), inode) for parent, name, inode in self._names),
            )
            tx.run_many(
                "UPDATE inodes SET nlink = nlink + ? WHERE id = ?",
                [(count, inode) for inode, count in links.items() if inode not in self._inodes],
            )
            tx.insert(
                "INSERT INTO changes VALUES {} ON CONFLICT (kind, name) DO UPDATE SET id = excluded.id",
                ((SUBTREE, name, tx.next_id()) for name in tops),
            )
