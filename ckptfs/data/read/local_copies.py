"""Reads chunks from local files that are thought to hold them. That is only a hint, so each is checked."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

from ckptfs.repository.chunks import Chunk, Copy, Extent
from ckptfs_accel import digest

REMEMBERED = 32_768


class RecentCopies:
    """Remembers in which files the newest chunks were seen. Thread-safe."""

    def __init__(self) -> None:
        self._copies: OrderedDict[bytes, Copy] = OrderedDict()
        self._lock = threading.Lock()

    def note(self, hash: bytes, copy: Copy) -> None:
        with self._lock:
            self._copies[hash] = copy
            if len(self._copies) > REMEMBERED:
                self._copies.popitem(last=False)

    def copies(self, hash: bytes) -> list[Copy]:
        with self._lock:
            return [self._copies[hash]] if hash in self._copies else []


IMPORTED = RecentCopies()
"""Where this process has read, from outside the store, the chunks between tensors, such as headers."""


def read_copy(chunk: Chunk | Extent, copies: Iterable[Copy]) -> bytes | None:
    """Return the chunk's bytes from the first file that really has them."""
    for file, offset in copies:
        with suppress(OSError):
            fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
            try:
                data = os.pread(fd, chunk.size, offset)
            finally:
                os.close(fd)
            if digest(data) == chunk.hash:
                return data
    return None
