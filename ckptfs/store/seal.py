"""Turning a file that is being written into a version."""

import fcntl
import os
import time
from contextlib import suppress

from ckptfs.catalog.changes import ATTRIBUTES, GROWTH
from ckptfs.model import Inode
from ckptfs.store.store import Store


def has_writer(store: Store, hot: int) -> bool:
    """Whether any process can still write to a hot file.

    Under passthrough a shared mapping outlives the last RELEASE. A read lease is refused while one
    lives. The caller must ignore SIGIO, which a lease can raise.
    """
    try:
        fd = os.open(store.hot_path(hot), os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        pass  # No leases on this file system, and so no passthrough either.
    finally:
        os.close(fd)
    return False


def capture(store: Store, inode: Inode, **fields: int) -> None:
    """Make what has been written so far the file's latest version. The two share the hot file."""
    assert inode.work is not None
    catalog = store.catalog
    with catalog.write():
        found = os.stat(store.hot_path(inode.work))
        before = catalog.versions.find(inode.version) if inode.version else None
        if store.has_failed(inode.work) and not fields.get("synced"):
            fields = {"stored": 0, "damaged": 1}
        grew = before is not None and before.hot == inode.work and before.size < found.st_size
        catalog.tree.update(
            inode.id,
            GROWTH if grew else ATTRIBUTES,
            version=catalog.versions.add(found.st_size, inode.work, **fields),
            mtime=found.st_mtime_ns,
            ctime=max(inode.ctime, found.st_ctime_ns),
        )


def capture_if_closed(store: Store, inode: int, *, even_empty: bool = False) -> bool:
    """Before a save is destroyed: keep a file that was closed, though a forked child still has it open."""
    with store.catalog.write():
        found = store.catalog.tree.inode(inode)
        if not (found and found.work and found.closed_at and store.hot_path(found.work).exists()):
            return False
        now, before = os.stat(store.hot_path(found.work)), store.catalog.versions.find(found.version)
        in_place = before is not None and before.hot == found.work
        captured = in_place and (now.st_size, now.st_mtime_ns) == (found.size, found.mtime)
        if captured or not (now.st_size or even_empty) or now.st_mtime > found.closed_at:
            return False
        capture(store, found)
        return True


def safe_size(store: Store, inode: Inode) -> int | None:
    """How much of the start of a file that is being written would survive power loss, if any."""
    before = store.catalog.versions.find(inode.version) if inode.version else None
    if before and before.hot == inode.work and before.synced:
        return max(before.size, inode.fsynced_size or 0)
    return inode.fsynced_size


def seal(store: Store, inode: Inode, **fields: int) -> None:
    """End the writing of a file. Its hot file now belongs to its new version."""
    assert inode.work is not None
    with store.catalog.write():
        if store.catalog.shared and not (
            (now := store.catalog.tree.inode(inode.id)) and now.work == inode.work
        ):
            return  # Another node has taken the file meanwhile.
        if not (path := store.hot_path(inode.work)).exists():  # Removed from outside.
            path.touch(0o600)
            fields = {"stored": 0, "damaged": 1}
        safe = safe_size(store, inode)
        recorded = any(version.synced for version in store.catalog.versions.on_hot_file(inode.work))
        if not (fields or recorded) and inode.fsynced_size == path.stat().st_size:
            with suppress(OSError):
                store.sync_hot(inode.work)  # The worker that knew whether it has changed since has died.
                fields = {"synced": 1}
        capture(store, inode, **fields)
        store.catalog.tree.update(inode.id, None, work=None, closed_at=None, fsynced_size=safe)
        store.catalog.versions.use_hot(inode.work, complete=True)


def begin(store: Store, inode: int, hot: int) -> None:
    catalog = store.catalog
    same_file = bool(catalog.versions.on_hot_file(hot))
    catalog.tree.update(
        inode, None, work=hot, work_at=time.time(), **({} if same_file else {"fsynced_size": None})
    )
