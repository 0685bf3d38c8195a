"""Chunks as plain values: where one lies in a file, and how and where it is stored."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ckptfs.remote import Buffer

MAX_CHUNK = 4 << 20
MAX_CHAIN = 3  # The most stored chunks that one read may need: a chunk, its base, and that one's base.


class Extent(NamedTuple):
    """One chunk of a version. The gaps between a version's extents are zeros."""

    offset: int
    size: int
    hash: bytes

    @property
    def end(self) -> int:
        return self.offset + self.size


class Chunk(NamedTuple):
    """A chunk in a pack. The fields are those of the catalog's table, where they are described."""

    hash: bytes
    start: int
    length: int
    size: int
    codec: int
    base: bytes | None = None
    standalone: int = 0
    nans: int = 0
    born: int = 0
    slot: int | None = None
    sketch: bytes | None = None
    twin: int | None = None
    bad: int = 0


class Place(NamedTuple):
    pack: str
    chunk: Chunk


SAVING_CAUSES = ("dedup", "zeros", "pairing", "delta", "planes", "zstd")


class Savings(NamedTuple):
    """Sizes in bytes. `raw` less the SAVING_CAUSES is `stored`; `packed` adds pack indexes and dead space."""

    raw: int
    stored: int
    dedup: int
    zeros: int
    pairing: int
    delta: int
    planes: int
    zstd: int
    packed: int


def overlapping(extents: Sequence[Extent], offset: int, size: int) -> range:
    """Return the positions of the extents that hold some of this range."""
    if size <= 0:
        return range(0)
    first = bisect_right(extents, offset, key=lambda extent: extent.end)
    return range(first, bisect_left(extents, offset + size, key=lambda extent: extent.offset))


def copy_overlap(extent: Extent, data: Buffer, target: bytearray | memoryview, offset: int) -> None:
    """Copy into `target`, which holds a file's bytes from `offset` on, the part of an extent that fits."""
    start, end = max(offset, extent.offset), min(offset + len(target), extent.end)
    if start < end:
        target[start - offset : end - offset] = memoryview(data)[start - extent.offset : end - extent.offset]


Copy = tuple[Path, int]
"""Where a local file is thought to hold a chunk: its path and an offset."""
