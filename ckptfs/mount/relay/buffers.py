"""The memory that requests are read into."""

import mmap
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from ckptfs.mount.relay import protocol as fuse

_SPARE = 16


class Buffer(NamedTuple):
    """Room for a request and for a reply's data. They overlap, since no request has data both ways."""

    inbox: memoryview
    scratch: memoryview


class Buffers:
    def __init__(self) -> None:
        self._spare: deque[Buffer] = deque(maxlen=_SPARE)

    def take(self) -> Buffer:
        """Return a spare buffer or a new one.

        Its data is aligned in a huge page, which is quicker, since the kernel pins and copies page by page.
        """
        with suppress(IndexError):
            return self._spare.pop()
        memory = mmap.mmap(-1, 2 * fuse.MAX_IO, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        whole = memoryview(memory)
        return Buffer(whole[4096 - fuse.IN_HEADER.size - fuse.IO_IN.size :], whole[4096:])

    def give_back(self, buffer: Buffer) -> None:
        self._spare.append(buffer)
