"""Checks hot files against their hashes, and fetches again the parts that are bad."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ckptfs.catalog.catalog import Catalog
from ckptfs.errors import Damaged
from ckptfs.model import Version
from ckptfs.repository.chunks import Extent
from ckptfs.store.hot_files import HotFiles

if TYPE_CHECKING:
    from ckptfs.data.read.reader import ChunkReader

Fill = Callable[[list[Extent], int], None]
"""A function that writes the given extents into a file descriptor."""


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a file's size and times, which change when anybody touches it, or None if it is gone."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def is_being_repaired(hot_files: HotFiles, hot: int) -> bool:
    """Say whether a hot file is locked for repair.

    Call this in the transaction that gives the file to writers, so that no repair can start unseen.
    """
    try:
        with hot_files.path(hot).open("rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def downloading(reader: Callable[[], "ChunkReader"]) -> Fill:
    """Return a `Fill` that fetches from the remotes."""

    def fill(extents: list[Extent], fd: int) -> None:
        from ckptfs.data.read.download import Download

        download = Download(reader(), extents, fd)
        try:
            download.wait()
        finally:
            download.cancel()

    return fill


def repair_in_place(hot_files: HotFiles, version: Version, fill: Fill) -> bool | None:
    """Check a version's hot file and repair it in place. This is safe while the store is mounted.

    Return whether the file was bad. Return None, with nothing done, if a writer has it or it was evicted.
    """
    assert version.hot is not None
    catalog, path = hot_files.catalog, hot_files.path(version.hot)
    with catalog.write():
        if _sharers(catalog, version) is None:
            return None
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        with catalog.write():
            sharers = _sharers(catalog, version)
        if sharers is None:
            return None
        length, longest = os.fstat(fd).st_size, max(sharer.size for sharer in sharers)
        resized = not version.size <= length <= longest  # A later version may have been appended.
        if not any(sharer.stored for sharer in sharers if sharer.id == version.id):
            if catalog.shared and length > longest:  # An appender went on after another node took the file.
                os.ftruncate(fd, longest)
            elif resized:
                raise Damaged(f"Its only copy, {path}, was removed or resized from outside the mount.")
            return False
        if resized:
            os.ftruncate(fd, version.size if length < version.size else longest)
        return _repair(catalog, version, fd, fill) or resized
    finally:
        os.close(fd)


def _sharers(catalog: Catalog, version: Version) -> list[Version] | None:
    """Return the versions in this one's hot file, or None if it has left the file or a writer has it."""
    sharers = catalog.versions.on_hot_file(version.hot or 0)
    at_work = any(inode.work == version.hot for inode in catalog.tree.at_work())
    return sharers if not at_work and any(sharer.id == version.id for sharer in sharers) else None


def _repair(catalog: Catalog, version: Version, fd: int, fill: Fill) -> bool:
    from ckptfs.data.read.check import bad_ranges

    bad = bad_ranges(fd, version.size, catalog.chunks.extents(version.id))
    for gap in (extent for extent in bad if not extent.hash):
        for offset in range(gap.offset, gap.offset + gap.size, 1 << 20):
            length = min(1 << 20, gap.offset + gap.size - offset)
            if any(os.pread(fd, length, offset)):
                os.pwrite(fd, bytes(length), offset)
    if chunks := [extent for extent in bad if extent.hash]:
        fill(chunks, fd)
    return bool(bad)
