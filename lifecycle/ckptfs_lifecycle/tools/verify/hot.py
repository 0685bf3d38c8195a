"""Checks and repairs hot files while a mount may be using them."""

import hashlib
import os

from ckptfs.data.read.check import bad_ranges
from ckptfs.model import Version
from ckptfs.repository.chunks import MAX_CHUNK, Extent
from ckptfs.store.hot_repair import repair_in_place
from ckptfs.store.inspector import Inspector
from ckptfs.store.store import Store


def _still_has(store: Store, version: Version) -> bool:
    """Say whether to check the hot file against this version. A shared one belongs to its latest version."""
    latest = max(store.catalog.versions.on_hot_file(version.hot or 0), default=None)
    return latest is not None and latest.id == version.id and bool(latest.complete)


def _may_be_longer(store: Store, version: Version) -> bool:
    """Say whether the hot file may have been appended to since this version, which it then still holds."""
    tree = store.catalog.tree
    return any(inode.work == version.hot for inode in tree.at_work()) or not tree.inode_of_version(version.id)


def hot_fault(store: Store, version: Version, *, read: bool) -> str | None:
    """Say what is wrong with a version's hot file.

    One that is evicted or reused meanwhile is not at fault.
    """
    assert version.hot is not None
    try:
        with store.hot_files.path(version.hot).open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size < version.size or (size > version.size and not _may_be_longer(store, version)):
                fault = f"has {size} bytes instead of {version.size}"
            elif read and bad_ranges(file.fileno(), version.size, store.catalog.chunks.extents(version.id)):
                fault = "is damaged"
            else:
                return None
    except FileNotFoundError:
        fault = "is missing"
    return fault if _still_has(store, version) else None


def repair_hot(store: Store, version: Version, inspector: Inspector) -> None:
    """Repair a hot file.

    Unlike a read, this goes on past a lost chunk, and looks for copies in more places.
    """

    def fill(extents: list[Extent], fd: int) -> None:
        for extent, data in inspector.contents(extents):
            if data is not None:
                os.pwrite(fd, data, extent.offset)
        os.fsync(fd)

    if version.complete:
        repair_in_place(store.hot_files, version, fill)


def sha256_of(version: Version, extents: list[Extent], inspector: Inspector) -> bytes | None:
    """Return the SHA-256 of the bytes that a read would return, or None if some are lost."""
    state, position = hashlib.sha256(), 0

    def zeros(end: int) -> None:
        for start in range(position, end, MAX_CHUNK):
            state.update(bytes(min(MAX_CHUNK, end - start)))

    for extent, data in inspector.contents(extents):
        if data is None:
            return None
        zeros(extent.offset)
        state.update(data)
        position = extent.end
    zeros(version.size)
    return state.digest()
