"""Find a file's tensors, where that takes the files around it, as it does for Orbax's chunks."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ckptfs.catalog.chunks import ChunkIndex
from ckptfs.catalog.state import FULL, SYNC_DONE, SYNC_WANTED
from ckptfs.catalog.tree import Tree
from ckptfs.catalog.versions import Versions
from ckptfs.data.write.sources import Source
from ckptfs.errors import Cancelled
from ckptfs.formats import base, ocdbt, zarr
from ckptfs.formats.base import Unreadable
from ckptfs.formats.detect import tidy
from ckptfs.formats.zarr import DataFile
from ckptfs.model import Inode

QUIET_SECONDS = 5.0
"""A database in which nothing has been written for this long has no manifest coming."""
PATIENCE_SECONDS = 30.0
"""The longest that a file waits for a manifest, from when it was written."""
_POLL_SECONDS = 0.1
_ONLY_NODES = 1 << 20  # A smaller file may hold nothing but tree nodes, which the next commit replaces.
_DATA_FILE = re.compile(r"(?:.*/)?((?:d|ocdbt_data|ocdbt_meta)/[0-9a-f]{32})", re.DOTALL)


class _Absent(Unreadable):
    """A file of the database is not there, but may be on the next try."""


class Neighbours:
    """For one thread. Whatever it says is a hint, and a file that it cannot read only costs bytes."""

    def __init__(self, index: ChunkIndex) -> None:
        self._db, self._tree, self._versions = index.db, Tree(index.db), Versions(index.db, index)
        self._manifest = b""
        self._files: dict[str, DataFile] = {}

    def contents(self, source: Source) -> DataFile | None:
        """Return what a file of Zarr chunks holds, or None for any other file."""
        path = os.fsdecode(source.path)
        with suppress(Unreadable, OSError):
            if found := _DATA_FILE.fullmatch(path):
                file = self._database(self._opener(source, 2)).get(found[1])
                fits = file and all(each.offset + each.size <= source.size for each in file.tensors)
                return file if fits else None
            if metadata := zarr.metadata_of(path):
                array, _, name = metadata.rpartition("/")
                known = zarr.read_array(self._opener(source, path.count("/", len(array)))(name))
                return DataFile(tidy([known.tensor(path[array.rfind("/") + 1 :], 0, source.size)]))
        return None

    def is_early(self, source: Source) -> bool:
        """Say whether a file's database is still being written, and does not yet say what is in it.

        No file is early while somebody waits for the upload: a sync, or a save that lacks room.
        """
        path = os.fsdecode(source.path)
        if source.hot is None or "ocdbt.process_" not in path or not _DATA_FILE.fullmatch(path):
            return False
        with self._db.read() as tx:
            if tx.get(SYNC_WANTED) > tx.get(SYNC_DONE) or tx.get(FULL):
                return False
            own, directory, top = (self._above(source, levels) for levels in range(3))
            if not (own and directory and top) or not 0 <= _age(own) < PATIENCE_SECONDS:
                return False
            manifest = self._tree.lookup(top.id, ocdbt.MANIFEST.encode())
            others = [inode for _, _, inode in self._tree.children(directory.id)]
        if source.size < _ONLY_NODES and manifest and manifest.version and manifest.mtime >= own.mtime:
            return False
        busy = any(inode.work or _age(inode) < QUIET_SECONDS for inode in others)
        return busy and self.contents(source) is None

    def wait_for(self, sources: Iterable[Source], cancel: threading.Event) -> None:
        for source in sources:
            while self.is_early(source):
                if cancel.wait(_POLL_SECONDS):
                    raise Cancelled("Packing was cancelled.")

    def _database(self, open_file: Callable[[str], base.Source]) -> dict[str, DataFile]:
        """Read a database once for all its files. A manifest begins with its database's random id."""
        source = open_file(ocdbt.MANIFEST)
        if (manifest := source.take(0, source.size)) != self._manifest:
            try:
                self._files = zarr.data_files(open_file)
            except _Absent:
                raise
            except Unreadable:  # It would fail again for each of its files, and as slowly.
                self._files = {}
            self._manifest = manifest
        return self._files

    def _opener(self, source: Source, levels: int) -> Callable[[str], base.Source]:
        """Return a function that opens a file by its path in the directory so many levels above this one."""
        top = None if source.hot is None else self._above(source, levels)

        def open_file(name: str) -> base.Source:
            parts = name.split("/")
            if {"", ".", ".."} & set(parts) or "\0" in name:
                raise Unreadable("it names a file outside its directory")
            if source.streams:
                path = b"/".join([*source.path.split(b"/")[:-levels], os.fsencode(name)])
                if path not in source.streams:
                    raise Unreadable("a file that describes it is not being imported")
                return source.streams[path]
            if source.hot is None:
                return _local(Path(os.path.normpath(source.file.joinpath(*[".."] * levels, *parts))))
            with self._db.read():
                inode = top
                for part in parts:
                    inode = inode and self._tree.lookup(inode.id, os.fsencode(part))
                version = self._versions.find(inode.version) if inode else None
            if not (version and version.hot and version.complete):
                raise _Absent("a file that describes it is not on this node")
            return _local(self._db.directory / "hot" / str(version.hot))

        return open_file

    def _above(self, source: Source, levels: int) -> Inode | None:
        """Go by the file's present name, since Orbax renames its directory when it has finished."""
        with self._db.read():
            for path in self._tree.paths_of_version(source.version):
                parts = path.split(b"/")
                return self._tree.resolve(b"/".join(parts[: max(0, len(parts) - levels)]))
        return None


def _age(inode: Inode) -> float:
    return time.time() - inode.ctime / 1e9


def _local(file: Path) -> base.Source:
    def read(offset: int, length: int) -> bytes:
        fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(fd, length, offset)
        finally:
            os.close(fd)

    return base.Source(read, file.stat().st_size)
