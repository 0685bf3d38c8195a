"""Turns a file that is being written into a version."""

import os
import time
from contextlib import suppress

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.changes import ATTRIBUTES, GROWTH
from ckptfs.catalog.jobs import origin_fields, origin_of
from ckptfs.linux import leases
from ckptfs.linux.sparse import ends_in_hole
from ckptfs.model import Inode
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.store.hot_files import HotFiles


def has_writer(hot_files: HotFiles, hot: int) -> bool:
    """Say whether any process can still write to a hot file.

    Under passthrough a shared mapping outlives the last RELEASE. A file system that cannot tell has no
    passthrough either.
    """
    return bool(leases.has_writer(hot_files.path(hot)))


def changed_since_close(inode: Inode, now: os.stat_result) -> bool:
    """Say whether a file was closed, and its hot file has been written since.

    The size counts too, since a file's times may lag by some milliseconds.
    """
    size = inode.size if inode.closing_size is None else inode.closing_size
    return bool(
        inode.closed_at and (now.st_size != size or min(now.st_mtime, now.st_ctime) > inode.closed_at)
    )


def capture(hot_files: HotFiles, inode: Inode, **fields: int) -> None:
    """Make what has been written so far the file's latest version. The two share the hot file."""
    assert inode.work is not None
    catalog = hot_files.catalog
    with catalog.write():
        found = os.stat(path := hot_files.path(inode.work))
        changed = changed_since_close(inode, found)
        marks = Mark.LEFT_OPEN.value * changed
        marks |= Mark.UNFILLED.value * ends_in_hole(path, found.st_size)
        before = catalog.versions.find(inode.version) if inode.version else None
        if hot_files.has_failed(inode.work) and not fields.get("synced"):
            fields = {"stored": 0, "damaged": 1}
        elif not fields and inode.closed_at and not changed and inode.fsynced_size == found.st_size:
            fields = {"synced": 1}  # It was closed as it was fsynced.
        grew = before is not None and before.hot == inode.work and before.size < found.st_size
        catalog.tree.update(
            inode.id,
            GROWTH if grew else ATTRIBUTES,
            version=catalog.versions.add(found.st_size, inode.work, None, origin_of(inode, marks), **fields),
            mtime=found.st_mtime_ns,
            ctime=max(inode.ctime, found.st_ctime_ns),
        )


def capture_if_closed(hot_files: HotFiles, inode: int, *, even_empty: bool = False) -> bool:
    """Capture a file that its writer has closed, though a forked child still has it open.

    This is done before a save is destroyed. Return whether a version was made.
    """
    catalog = hot_files.catalog
    with catalog.write():
        found = catalog.tree.inode(inode)
        if not (found and found.work and found.closed_at and hot_files.path(found.work).exists()):
            return False
        now, before = os.stat(hot_files.path(found.work)), catalog.versions.find(found.version)
        in_place = before is not None and before.hot == found.work
        captured = in_place and (now.st_size, now.st_mtime_ns) == (found.size, found.mtime)
        if captured or not (now.st_size or even_empty) or now.st_mtime > found.closed_at:
            return False
        capture(hot_files, found)
        return True


def safe_size(catalog: Catalog, inode: Inode) -> int | None:
    """Return how many of the first bytes of an open file would survive power loss, or None."""
    before = catalog.versions.find(inode.version) if inode.version else None
    if before and before.hot == inode.work and before.synced:
        return max(before.size, inode.fsynced_size or 0)
    return inode.fsynced_size


def seal(hot_files: HotFiles, inode: Inode, **fields: int) -> None:
    """End the writing of a file. Its hot file now belongs to its new version."""
    assert inode.work is not None
    catalog = hot_files.catalog
    with catalog.write():
        if catalog.shared and not ((now := catalog.tree.inode(inode.id)) and now.work == inode.work):
            return  # Another node has taken the file meanwhile.
        if not (path := hot_files.path(inode.work)).exists():  # It was removed from outside.
            path.touch(0o600)
            fields = {"stored": 0, "damaged": 1}
        safe = safe_size(catalog, inode)
        as_fsynced = inode.fsynced_size is not None and inode.fsynced_size == path.stat().st_size
        if as_fsynced and not (
            fields or any(each.synced for each in catalog.versions.on_hot_file(inode.work))
        ):
            with suppress(OSError):
                hot_files.sync(inode.work)  # The worker that knew whether it has changed since has died.
                fields = {"synced": 1}
        capture(hot_files, inode, **fields)
        catalog.tree.update(inode.id, None, work=None, closed_at=None, fsynced_size=safe)
        catalog.versions.use_hot(inode.work, complete=True)


def begin(catalog: Catalog, inode: int, hot: int, by: Origin | None = None, *, is_new: bool = False) -> None:
    """Record that an inode is now being written in the hot file `hot`, which may just have been made."""
    same_file = not is_new and catalog.versions.on_hot_file(hot)
    fields = origin_fields(by) | ({} if same_file else {"fsynced_size": None})
    catalog.tree.update(inode, None, work=hot, work_at=time.time(), **fields)
