"""Reads a version's bytes into memory, in order or by range, with no local copy."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ckptfs.data.read.spans import groups
from ckptfs.errors import CkptfsError, Damaged, lost_before_upload
from ckptfs.model import Version, show
from ckptfs.remote import Buffer
from ckptfs.repository.chunks import MAX_CHUNK, Extent, copy_overlap, overlapping
from ckptfs.store.boot import has_rebooted
from ckptfs.store.contents import Contents
from ckptfs.store.peer_wait import await_upload
from ckptfs.store.store import Store

if TYPE_CHECKING:
    from ckptfs.data.read.reader import ChunkReader


class VersionStream:
    """One version, from a hot file where that is sound, and otherwise from the remotes. Thread-safe."""

    def __init__(self, store: Store, reader: "ChunkReader", version: int, path: bytes) -> None:
        self._store, self.reader, self.path, self._id = store, reader, path, version
        if (found := self._version()).elsewhere:
            await_upload(store, found)
            found = self._version()
        if not found.stored and (found.damaged or (not found.synced and has_rebooted(store.catalog))):
            raise lost_before_upload(show(path))
        self.size = found.size
        self.extents = reader.extents(version) if found.stored else None
        """None if it has not been uploaded yet, and so has no chunks."""

    def _version(self) -> Version:
        if (found := self._store.catalog.versions.find(self._id)) is None:
            raise CkptfsError(f"{show(self.path)} was replaced while it was read. Open it again.")
        return found

    def read(self, offset: int, size: int) -> Buffer:
        """Return a range that is within the version, with one request at a time."""
        if self.extents is None:
            with Contents(self._store) as contents:
                return contents.read(self._version().id, offset, size)
        result = memoryview(bytearray(size))
        wanted = [self.extents[position] for position in overlapping(self.extents, offset, size)]
        for run in groups(wanted, self.reader.group_bytes):
            for extent, data in self._fetch(wanted[run.start : run.stop]):
                copy_overlap(extent, data, result, offset)
        return result

    def blocks(self) -> Iterator[Buffer]:
        """Yield all of its bytes in order, with as many requests under way as the link allows."""
        position = 0
        for extent, data in self.chunks(self.extents or ()):
            yield from self._between(position, extent.offset)
            yield data
            position = extent.end
        yield from self._between(position, self.size)

    def _between(self, start: int, stop: int) -> Iterator[Buffer]:
        return (self.read(at, min(MAX_CHUNK, stop - at)) for at in range(start, stop, MAX_CHUNK))

    def chunks(self, wanted: Sequence[Extent]) -> Iterator[tuple[Extent, Buffer]]:
        """Yield these extents in order, each with its bytes."""
        reader = self.reader
        runs = [wanted[run.start : run.stop] for run in groups(wanted, reader.group_bytes)]
        most = max(1, reader.memory // (2 * reader.group_bytes))
        for found in reader.window.map(self._fetch, runs, most, most) if runs[1:] else map(self._fetch, runs):
            yield from found

    def _fetch(self, wanted: Sequence[Extent]) -> list[tuple[Extent, Buffer]]:
        found = []
        for position, data in self.reader.fetch_extents(wanted, range(len(wanted)), local=True):
            if isinstance(data, Damaged):
                raise Damaged(f"{show(self.path)} could not be fetched. {data}")
            if isinstance(data, CkptfsError):
                raise data
            found.append((wanted[position], data))
        return sorted(found, key=lambda pair: pair[0].offset)
