"""What publishing does about files that are not yet sealed."""

import os
import time
from contextlib import suppress

from ckptfs.catalog.state import UNCOPIED
from ckptfs.model import Inode, split
from ckptfs.store import seal
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder, is_captured
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.layouts.contents import is_done_marker

RELEASE_SECONDS = 1.0


def await_releases(store: Store) -> None:
    """Wait for the files that were just closed: close() returns before the kernel sends RELEASE."""
    started = time.time()
    while time.time() < started + RELEASE_SECONDS:
        with store.catalog.read():
            closings = [i.closed_at or 0 for i in store.catalog.tree.at_work() if not is_captured(store, i)]
        if not any(time.time() - RELEASE_SECONDS < closed <= started for closed in closings):
            return
        time.sleep(0.005)


def is_closing(store: Store, inode: Inode) -> bool:
    """Say whether a file's writer has closed it, and no version has its content yet."""
    if store.catalog.shared:
        return inode.closing_size is not None
    with suppress(FileNotFoundError):
        found = store.hot_files.path(inode.work or 0).stat()
        return (
            bool(found.st_size) and found.st_mtime <= (inode.closed_at or 0) and not is_captured(store, inode)
        )
    return False


def awaits_capture(store: Store, inode: Inode) -> bool:
    """Say whether other nodes see an outdated state of a closed file that is still pending its seal."""
    stale = inode.closed_at is not None and inode.closed_at <= time.time() - RELEASE_SECONDS
    return stale and (inode.closing_size is not None or not is_captured(store, inode))


def capture_open_files(store: Store, *, logs: bool) -> None:
    """Capture a version of each closed file that is pending its seal, and with `logs` of each log."""
    catalog, layouts = store.catalog, Layouts(store.settings.layouts)
    with (
        catalog.read()
    ):  # Every node of a cluster does this, so the writers' lock is taken only for a reason.
        finder = Finder(store, layouts)
        due = [
            inode
            for inode in catalog.tree.at_work()
            if _is_due(store, finder, inode, logs=logs) or (catalog.shared and awaits_capture(store, inode))
        ]
    for stale in due:
        with catalog.write():
            inode = catalog.tree.inode(stale.id)
            if inode and inode.work and _is_due(store, Finder(store, layouts), inode, logs=logs):
                seal.capture(store.hot_files, inode)
            elif inode and inode.work and catalog.shared and awaits_capture(store, inode):
                closed_at = inode.closed_at if is_captured(store, inode) else None  # Else writing goes on.
                catalog.tree.update(inode.id, closed_at=closed_at, closing_size=None)


def _is_due(store: Store, finder: Finder, inode: Inode, *, logs: bool) -> bool:
    assert inode.work is not None and inode.work_at is not None
    paths, now = store.catalog.tree.paths(inode.id), time.time()
    if not paths or is_captured(store, inode):
        return False
    closed_at = inode.closed_at or now
    with suppress(FileNotFoundError):
        found = store.hot_files.path(inode.work).stat()
        # The guard of another node cannot capture an empty marker, as this node's would.
        is_marker = store.catalog.shared and is_done_marker(os.fsdecode(split(paths[0])[1]))
        if (found.st_size or is_marker) and found.st_mtime <= closed_at <= now - RELEASE_SECONDS:
            return True
        # A capture must not put half of a new save in the place of a whole old one.
        replaces = inode.size > 0 and store.catalog.versions[inode.version].hot != inode.work
        is_log = not replaces or now - inode.work_at > store.settings.capture_interval
        return logs and is_log and not any(finder.locate(path, inode) for path in paths)
    return False


def still_open(store: Store) -> list[bytes]:
    catalog = store.catalog
    with catalog.read() as tx:
        paths = [
            path for inode in catalog.tree.at_work(anywhere=True) for path in catalog.tree.paths(inode.id)
        ]
        return sorted([*paths, *map(os.fsencode, () if catalog.shared else tx.get(UNCOPIED))])
