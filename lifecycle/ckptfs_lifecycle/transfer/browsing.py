"""Look names up and open files in a volume that goes on changing, as a read-only mount would."""

import errno
import math
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ckptfs.model import Entry, Inode, join, lineage
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store
from ckptfs.store.version_file import VersionFile
from ckptfs.store.version_stream import VersionStream
from ckptfs_lifecycle.checkpoints.showing import Showing
from ckptfs_lifecycle.session.watch import Watch
from ckptfs_lifecycle.transfer.selection import without_links

T = TypeVar("T")


class Found(NamedTuple):
    entry: Entry
    size: int


def _error(code: int, path: bytes) -> OSError:
    return OSError(code, os.strerror(code), os.fsdecode(path))


def _entry(found: Inode | Entry | None) -> Entry | None:
    """Return what was found as an entry, or None for a file that is being created and has no content yet."""
    entry = found.entry() if isinstance(found, Inode) else found
    return None if entry and stat.S_ISREG(entry.mode) and not entry.version else entry


class Browser:
    """Looks names up and opens files, following links. Thread-safe.

    It looks for a new snapshot every `follow_interval`, and before it says that a name is missing.
    """

    def __init__(self, watch: Watch, *, whole_only: bool) -> None:
        self.watch, self._whole_only = watch, whole_only
        self._lock = threading.RLock()
        self._view: _View | None = None
        self._looked_at = -math.inf

    def forget(self) -> None:
        """Make the next call look for a new snapshot."""
        self._looked_at = -math.inf

    def stat(self, path: bytes) -> Found:
        return self._ask(lambda view: view.find(path)[1])

    def children(self, path: bytes) -> dict[bytes, Found]:
        return self._ask(lambda view: view.children(path))

    def open(self, path: bytes) -> VersionFile:
        return self._ask(lambda view: view.open(path))

    def close(self) -> None:
        if self._view and not self.watch.is_inherited:
            self._view.reader.close()
        self.watch.close()

    def _ask(self, question: Callable[["_View"], T]) -> T:
        with self._lock:
            if self._view and time.monotonic() - self._looked_at < self.watch.interval:
                with suppress(FileNotFoundError):
                    return question(self._view)
            store = self.watch.require()
            if self._view is None or self._view.store is not store:
                self._view = _View(store, whole_only=self._whole_only)
            self._looked_at = time.monotonic()
            return question(self._view)


class _View:
    def __init__(self, store: Store, *, whole_only: bool) -> None:
        self.store, self._catalog = store, store.catalog
        self._showing = Showing(store, whole_only=whole_only)
        self.reader = open_reader(store, store.settings.read_timeout)

    def _at(self, path: bytes) -> Entry | None:
        return _entry(self._showing.at(path, self._catalog.tree.resolve(path)))

    def _sized(self, entry: Entry) -> Found:
        return Found(entry, self._catalog.versions[entry.version].size if entry.version else 0)

    def find(self, path: bytes) -> tuple[bytes, Found]:
        """Return the path without links, and what is there."""
        with self._catalog.read():
            real = without_links(self._at, path)
            if real is None or not all(map(self._at, lineage(real)[:-1])) or not (entry := self._at(real)):
                raise _error(errno.ENOENT, path)
            return real, self._sized(entry)

    def children(self, path: bytes) -> dict[bytes, Found]:
        """List a directory. A link that leads nowhere is given as it is."""
        with self._catalog.read():
            real, found = self.find(path)
            if not stat.S_ISDIR(found.entry.mode):
                raise _error(errno.ENOTDIR, path)
            directory = self._showing.at(real, self._catalog.tree.resolve(real))
            if isinstance(directory, Inode):
                inodes = self._catalog.tree.children(directory.id)
                listed = {name: self._showing.listed(join(real, name), each) for _, name, each in inodes}
                entries = {name: entry for name, each in listed.items() if (entry := _entry(each))}
            else:
                entries = self._showing.kept_children(real)
            return {name: self._followed(join(real, name), entry) for name, entry in sorted(entries.items())}

    def _followed(self, path: bytes, entry: Entry) -> Found:
        try:
            return self._sized(entry) if entry.target is None else self.find(path)[1]
        except FileNotFoundError:
            return Found(entry, 0)

    def open(self, path: bytes) -> VersionFile:
        entry = self.find(path)[1].entry
        if not entry.version:
            raise _error(errno.EISDIR if stat.S_ISDIR(entry.mode) else errno.EINVAL, path)
        self._showing.note_open(entry.version)
        return VersionFile(VersionStream(self.store, self.reader, entry.version, path))
