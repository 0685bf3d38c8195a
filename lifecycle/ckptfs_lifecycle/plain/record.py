"""What the directory and the catalog had at each path when they were last alike.

By this a difference is known to be the job's change or the volume's, and a file that was deleted is told from
one that was never fetched. It is kept in the catalog, and changes in the same transactions as the tree.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.event_log import EventLog
from ckptfs.catalog.state import COMMON_ID, PLAIN
from ckptfs.linux.processes import boot_id
from ckptfs.model import Inode
from ckptfs.store.plain import Session
from ckptfs_accel import digest
from ckptfs_lifecycle.plain.directory import Stamp
from ckptfs_lifecycle.plain.path_map import PathMap


class Known(NamedTuple):
    stamp: Stamp
    version: int | None = None
    target: str | None = None

    @classmethod
    def of(cls, stamp: Stamp, inode: Inode) -> "Known":
        return cls(stamp, inode.version, os.fsdecode(inode.target) if inode.target else None)

    def outdated(self) -> "Known":
        """Return this with a stamp that no file has, so that the file at its path counts as changed."""
        return self._replace(stamp=self.stamp._replace(inode=0))

    def is_in(self, inode: Inode | None) -> bool:
        """Whether the catalog still has this content."""
        if inode is None or stat.S_IFMT(inode.mode) != stat.S_IFMT(self.stamp.mode):
            return False
        return self == Known.of(self.stamp, inode) and (not inode.is_file or inode.size == self.stamp.size)


class Record:
    def __init__(self, catalog: Catalog, directory: Path) -> None:
        self._catalog, self._directory, self._inode = catalog, directory, directory.stat().st_ino
        self._rows = _rows(catalog)
        self._load()
        row = catalog.get(PLAIN)
        self.earlier = Session(*row) if row else None
        """None if the store knows nothing of this directory."""
        if self.earlier and self.earlier[:2] != (str(directory), self._inode):
            self.earlier = None
            self.clear()
        self.is_closed = self.earlier is None or self.earlier.was_closed
        self.started = self.earlier.started if self.earlier else 0
        if (common := catalog.get(COMMON_ID)) is not None:
            self._forget_after(common)

    def _forget_after(self, last_id: int) -> None:
        """Count as never copied what this store had not published when another became the writer."""
        with self.changing():
            for path in [path for path, known in self.known.items() if (known.version or 0) > last_id]:
                self.forget(path)
                self.is_closed = False
            if earlier := self.earlier:
                self.earlier = earlier._replace(
                    last_id=min(earlier.last_id, last_id), was_closed=self.is_closed
                )
                self._catalog.set(PLAIN, self.earlier)
            self._catalog.set(COMMON_ID, None)

    def _load(self) -> None:
        self.known = load_known(self._catalog)
        self._by_inode = defaultdict[int, set[bytes]](set)
        for path, known in self.known.items():
            self._by_inode[known.stamp.inode].add(path)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Make one transaction of the changes to the record and to the tree."""
        try:
            with self._catalog.write():
                yield
        except BaseException:
            self._load()
            raise

    def put(self, path: bytes, known: Known) -> None:
        self._unindex(path)
        self._rows.put(_number(path), [os.fsdecode(path), *known])
        self.known[path] = known
        self._by_inode[known.stamp.inode].add(path)

    def forget(self, path: bytes) -> None:
        """From now on the path counts as never fetched."""
        if path in self.known:
            self._unindex(path)
            self._rows.remove(_number(path))
            del self.known[path]

    def _unindex(self, path: bytes) -> None:
        if old := self.known.get(path):
            (paths := self._by_inode[old.stamp.inode]).discard(path)
            if not paths:
                del self._by_inode[old.stamp.inode]

    def clear(self) -> None:
        with self.changing():
            for path in list(self.known):
                self.forget(path)

    def names_of(self, stamp: Stamp) -> list[bytes]:
        """Return the paths that had this inode. A file system may since have given its number to another."""
        return sorted(self._by_inode.get(stamp.inode, ()))

    def note_session(self, *, closed: bool | None = None) -> None:
        self.is_closed = closed = self.is_closed if closed is None else closed
        with self._catalog.write() as tx:
            session = Session(
                str(self._directory), self._inode, boot_id(), tx.last_id(), closed, self.started
            )
            tx.set(PLAIN, session)

    def note_start(self) -> None:
        self.started = self._catalog.last_id()
        self.note_session()


def load_known(catalog: Catalog) -> PathMap[Known]:
    known = PathMap[Known]()
    for path, stamp, *rest in _rows(catalog).last():
        known[os.fsencode(path)] = Known(Stamp(*stamp), *rest)
    return known


def _rows(catalog: Catalog) -> EventLog:
    return EventLog(catalog, "plain", 1 << 62)


def _number(path: bytes) -> int:
    return int.from_bytes(digest(path)[:8])
