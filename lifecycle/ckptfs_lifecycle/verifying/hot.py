"""Checking and mending hot files while a mount may be using them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.check import bad_ranges
from ckptfs.chunks import MAX_CHUNK, Extent
from ckptfs.model import Version
from ckptfs.store import Store
from ckptfs_lifecycle.inspecting import Inspector


def _still_has(store: Store, version: Version) -> bool:
    """Whether the hot file is this version's to judge. Where versions share one, it is the latest's."""
    latest = max(store.catalog.versions.on_hot_file(version.hot or 0), default=None)
    return latest is not None and latest.id == version.id and bool(latest.complete)


def _is_at_work(store: Store, version: Version) -> bool:
    return any(inode.work == version.hot for inode in store.catalog.tree.at_work())


def _may_be_longer(store: Store, version: Version) -> bool:
    """A file that was appended to holds its earlier versions too."""
    return _is_at_work(store, version) or not store.catalog.tree.inode_of_version(version.id)


def hot_fault(store: Store, version: Version, *, read: bool) -> str | None:
    """What is wrong with a version's hot file. One evicted or taken over meanwhile is not at fault."""
    assert version.hot is not None
    try:
        with store.hot_path(version.hot).open("rb", buffering=0) as file:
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


@contextmanager
def _undisturbed(store: Store, version: Version) -> Iterator[bool]:
    """Whether the hot file may be written to. A writer gets it in a transaction, so not during this block."""
    with store.catalog.write():
        yield _still_has(store, version) and not _is_at_work(store, version)


def mend_hot(store: Store, version: Version, inspector: Inspector) -> None:
    """Rewrite what is bad in a hot file, as far as there are good copies and no writer comes."""
    assert version.hot is not None
    with _undisturbed(store, version) as free:
        if not free:
            return
        fd = os.open(store.hot_path(version.hot), os.O_RDWR | os.O_CREAT, 0o600)
        if os.fstat(fd).st_size < version.size or not _may_be_longer(store, version):
            os.ftruncate(fd, version.size)

    def write(offset: int, data: bytes | bytearray | memoryview) -> None:
        with _undisturbed(store, version) as free:
            if free:
                os.pwrite(fd, data, offset)

    try:
        bad = bad_ranges(fd, version.size, store.catalog.chunks.extents(version.id))
        for gap in (extent for extent in bad if not extent.hash):
            write(gap.offset, bytes(gap.size))
        for extent, data in inspector.contents([extent for extent in bad if extent.hash]):
            if data is not None:
                write(extent.offset, data)
        os.fsync(fd)
    finally:
        os.close(fd)


def sha256_of(version: Version, extents: list[Extent], inspector: Inspector) -> bytes | None:
    """Of the bytes that a read would return; None if some are lost."""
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
