"""Check a hot file against its version's hashes."""

import errno
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptfs.data.read.spans import groups
from ckptfs.repository.chunks import MAX_CHUNK, Extent
from ckptfs_accel import digest, is_zero

MAX_THREADS = 8


def bad_ranges(fd: int, size: int, extents: Sequence[Extent]) -> list[Extent]:
    """Return the extents that are wrong, cut short or unreadable, in order. Moves the position of `fd`.

    Part of a gap that is not zeros, or that is past the end of the file, comes with the hash b"".
    """
    length = os.fstat(fd).st_size
    ranges: list[Extent] = []
    missing: list[Extent] = []
    position = 0
    for extent in (*extents, Extent(size, 0, b"")):
        ranges += _allocated(fd, position, min(extent.offset, length))
        if (start := max(position, length)) < extent.offset:
            missing.append(Extent(start, extent.offset - start, b""))
        if extent.size:
            ranges.append(extent)
        position = extent.end

    def check(run: range) -> list[Extent]:
        return [extent for extent in ranges[run.start : run.stop] if not _matches(fd, extent)]

    runs = groups(ranges)
    if len(runs) <= 1:
        return sorted(missing + check(range(len(ranges))))
    with ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))), "check") as pool:
        return sorted(missing + [extent for found in pool.map(check, runs) for extent in found])


def _allocated(fd: int, start: int, end: int) -> Iterator[Extent]:
    """Yield the parts of a gap between extents that are not holes."""
    while start < end:
        try:
            start = os.lseek(fd, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
        if start < end:
            yield Extent(start, min(MAX_CHUNK, end - start), b"")
        start += MAX_CHUNK


def _matches(fd: int, extent: Extent) -> bool:
    try:
        data = os.pread(fd, extent.size, extent.offset)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return False
    return len(data) == extent.size and (digest(data) == extent.hash if extent.hash else is_zero(data))
