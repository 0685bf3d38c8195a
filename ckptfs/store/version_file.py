"""A version as a seekable file object, which needs no mount and no local copy."""

import errno
import io
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckptfs.data.read.read_ahead import TRIAL_BYTES
from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.remote import Buffer
from ckptfs.repository.chunks import MAX_CHUNK, Extent, copy_overlap, overlapping
from ckptfs.store.version_stream import VersionStream

_KEPT_BYTES = 4 * MAX_CHUNK
"""A file keeps this much of what was read last, since a parser goes back to its head and its tail."""


_MAX_AHEAD = 256 << 20


class VersionFile(io.RawIOBase):
    """A file that fetches the chunks that are read. It reads ahead only for a program that is loading it."""

    def __init__(self, stream: VersionStream, on_close: Callable[[], object] = lambda: None) -> None:
        self._stream, self._on_close, self.size = stream, on_close, stream.size
        self._pid, self._position = os.getpid(), 0
        self._kept = OrderedDict[Extent, Buffer]()
        self._kept_bytes = 0
        self._most_ahead = min(_MAX_AHEAD, stream.reader.memory // 2)
        self._seen = set[int]()  # The positions of the extents that have been read.
        self._consumed = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        if self._pid != os.getpid():
            raise UsageError(f"{show(self._stream.path)} was opened before this process forked. Reopen it.")
        target = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        if target and self._stream.extents is None:
            target[:] = self._stream.read(self._position, len(target))
        elif target:
            self._fill(self._stream.extents or [], target, self._position)
        self._position += len(target)
        return len(target)

    def _fill(self, extents: list[Extent], target: memoryview, offset: int) -> None:
        positions, end = overlapping(extents, offset, len(target)), offset + len(target)
        starts = [*(extents[position].offset for position in positions), end]
        for start, stop in zip([offset, *(extents[p].end for p in positions)], starts, strict=True):
            if start < stop:
                target[start - offset : stop - offset] = bytes(stop - start)
        missing = [position for position in positions if extents[position] not in self._kept]
        for extent in (extents[position] for position in positions):
            with suppress(KeyError):
                self._kept.move_to_end(extent)
                copy_overlap(extent, self._kept[extent], target, offset)
        self._consumed += sum(extents[position].size for position in positions if position not in self._seen)
        self._seen.update(positions)
        if not missing:
            return
        goes_on = missing[0] - 1 in self._seen
        ahead = min(self._most_ahead, max(0, self._consumed - TRIAL_BYTES)) if goes_on else 0
        later = (p for p in overlapping(extents, end, ahead) if p not in self._seen)
        wanted = [extents[p] for p in (*missing, *later) if extents[p] not in self._kept]
        room = _KEPT_BYTES + self._most_ahead * (self._consumed > TRIAL_BYTES)
        for extent, data in self._stream.chunks(wanted):
            copy_overlap(extent, data, target, offset)
            if extent.end > end - _KEPT_BYTES:
                self._kept[extent], self._kept_bytes = data, self._kept_bytes + extent.size
            while self._kept_bytes > room:
                self._kept_bytes -= self._kept.popitem(last=False)[0].size

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._kept.clear()
            self._on_close()
