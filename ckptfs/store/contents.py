"""Small reads from versions, wherever their bytes are."""

import os
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

from ckptfs.data.read.local_copies import IMPORTED, read_copy
from ckptfs.errors import Damaged, Interrupted, NotUploaded, ReadFailed
from ckptfs.model import Version
from ckptfs.repository.chunks import Extent, copy_overlap, overlapping
from ckptfs.store.peer_wait import await_upload
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store
from ckptfs_accel import digest

if TYPE_CHECKING:
    from ckptfs.data.read.reader import ChunkReader

_KEPT_CHUNKS = 4


class Contents:
    """Reads small ranges, such as headers, and checks whatever hashes exist. It connects only if it must."""

    def __init__(self, store: Store, *, waits: bool = True) -> None:
        """Without `waits`, a version that only another node has is asked for, and NotUploaded is raised."""
        self._store, self._waits = store, waits
        self._stored: tuple[Version, list[Extent]] | None = None
        """The last stored version that was read. A parser reads one file many times."""
        self._hot_chunk = lru_cache(_KEPT_CHUNKS)(self._read_hot_chunk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hot_chunk.cache_clear()
        if "_reader" in vars(self):
            self._reader.close()

    @cached_property
    def _reader(self) -> "ChunkReader":
        return open_reader(self._store)

    def read(self, version_id: int, offset: int, size: int) -> bytes:
        catalog = self._store.catalog
        while self._stored is None or self._stored[0].id != version_id:
            with catalog.read():  # A version that has just been deleted has no extents, like one of zeros.
                if (version := self._version(version_id)).stored:
                    self._stored = version, catalog.chunks.extents(version_id)
                    break
            if version.elsewhere and not self._waits:
                catalog.versions.want(version_id)
                raise NotUploaded(version_id)
            if version.elsewhere:
                await_upload(self._store, version)
            elif (data := self._read_only_copy(version, offset, size)) is not None:
                return data
        return self._read_stored(*self._stored, offset, size)

    def _version(self, version_id: int) -> Version:
        if (version := self._store.catalog.versions.find(version_id)) is None:
            raise Interrupted("A file was replaced while it was read. Try again.")
        return version

    def _read_only_copy(self, version: Version, offset: int, size: int) -> bytes | None:
        """Read a version that has no hashes yet. Return None if its hot file was reused meanwhile."""
        size, data = max(0, min(size, version.size - offset)), b""
        try:
            data = self._pread(version.hot, offset, size) if version.hot else b""
        except FileNotFoundError:
            pass
        except OSError as error:
            raise ReadFailed(version.id, f"The disk cannot read its only copy: {error.strerror}.") from None
        if version.hot and self._version(version.id).hot != version.hot:
            return None
        if len(data) == size:
            return data
        if version.node != self._store.catalog.node:
            raise Damaged("A file in it was lost with the node that wrote it.")
        raise Damaged("Its only copy was removed or cut short from outside the mount.")

    def _read_stored(self, version: Version, extents: list[Extent], offset: int, size: int) -> bytes:
        """Read from the hot file where that matches its hashes, and else from the remotes."""
        size = max(0, min(size, version.size - offset))
        result = bytearray(size)
        for extent in map(extents.__getitem__, overlapping(extents, offset, size)):
            data = self._hot_chunk(version.hot if version.complete else None, extent)
            if data is None:
                return self._reader.read(extents, offset, size)
            copy_overlap(extent, data, result, offset)
        return bytes(result)

    def _read_hot_chunk(self, hot: int | None, extent: Extent) -> bytes | None:
        if hot is None:
            return read_copy(extent, IMPORTED.copies(extent.hash))
        try:
            data = self._pread(hot, extent.offset, extent.size)
        except OSError:
            return None
        return data if digest(data) == extent.hash else None

    def _pread(self, hot: int, offset: int, size: int) -> bytes:
        with self._store.hot_files.path(hot).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)
