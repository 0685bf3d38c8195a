"""Checking hot files against their hashes, and fetching what they lack."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ckptfs.errors import Damaged
from ckptfs.model import Version
from ckptfs.store import Store

if TYPE_CHECKING:
    from ckptfs.reader import ChunkReader


def stamp(path: Path) -> tuple[int, int, int] | None:
    """What changes when anybody touches the file; None if it is gone."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def mend(store: Store, version: Version, reader: Callable[[], "ChunkReader"]) -> bool:
    """Check a version's hot file and repair it in place from the remote. Return whether it was bad.

    Nobody may be writing to the file.
    """
    from ckptfs.check import bad_ranges
    from ckptfs.download import Download

    assert version.hot is not None
    path = store.hot_path(version.hot)
    if not version.stored:
        raise Damaged(f"Its only copy, {path}, was removed or resized from outside the mount.")
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        resized = os.fstat(fd).st_size != version.size
        if resized:
            os.ftruncate(fd, version.size)
        bad = bad_ranges(fd, version.size, store.catalog.chunks.extents(version.id))
        for gap in (extent for extent in bad if not extent.hash):
            for offset in range(gap.offset, gap.offset + gap.size, 1 << 20):
                length = min(1 << 20, gap.offset + gap.size - offset)
                if any(os.pread(fd, length, offset)):
                    os.pwrite(fd, bytes(length), offset)
        if chunks := [extent for extent in bad if extent.hash]:
            download = Download(reader(), chunks, fd)
            try:
                download.wait()
            finally:
                download.cancel()
    finally:
        os.close(fd)
    return resized or bool(bad)
