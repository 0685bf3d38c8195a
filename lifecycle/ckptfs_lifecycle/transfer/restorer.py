"""Copy files out of a volume without a mount.

The copy is built beside its destination and takes that name only when it is whole. Every name has
been checked by the catalog, and every directory that is written into was made here, so nothing can
land outside.
"""

import os
import shutil
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckptfs.data.read.check import bad_ranges
from ckptfs.errors import UsageError, lost_before_upload
from ckptfs.linux.sparse import copy_bytes
from ckptfs.model import Entry, Version, join, show
from ckptfs.progress import Notify, Progress, counting
from ckptfs.store.boot import has_rebooted
from ckptfs.store.fetcher import Fetcher
from ckptfs.store.peer_wait import await_upload
from ckptfs.store.store import Store
from ckptfs_lifecycle.transfer.selection import EVERYTHING, Selection, link_target, selected


def restore(
    store: Store,
    path: bytes,
    destination: Path,
    tell: Notify,
    progress: Progress | None = None,
    selection: Selection = EVERYTHING,
) -> tuple[int, int]:
    """Make `destination` the copy of `path`. Return how many files and bytes that is."""
    path = link_target(store.catalog, path) if selection.is_partial else path
    with selected(store, path, selection, tell) as entries:
        in_place = _check_destination(destination, stat.S_ISDIR(entries[b""].mode))
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft = (destination if in_place else destination.parent) / f".ckptfs-restore-{uuid.uuid4().hex[:8]}"
        versions = {e.version: store.catalog.versions[e.version] for e in entries.values() if e.version}
        total = sum(version.size for version in versions.values())
        try:
            _build(store, path, entries, versions, draft, tell, counting(progress, total))
            set_attributes({name: entry for name, entry in entries.items() if name.count(b"/")}, draft)
            _rename(draft, destination, in_place=in_place)
            set_attributes(
                {name: entry for name, entry in entries.items() if not name.count(b"/")}, destination
            )
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                draft.unlink()
    return len(versions), total


def _check_destination(destination: Path, is_dir: bool) -> bool:
    """Refuse a destination that is in use. Return whether it is an empty directory, to fill in place."""
    if is_dir and destination.is_dir() and not any(destination.iterdir()):
        return True
    _refuse_existing(destination)
    return False


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise UsageError(f"{target} already exists, and restore overwrites nothing. Give a new path.")


def _build(
    store: Store,
    top: bytes,
    entries: dict[bytes, Entry],
    versions: dict[int, Version],
    draft: Path,
    tell: Notify,
    step: Callable[[int], None],
) -> None:
    first_names: dict[tuple[int, int], Path] = {}
    with Fetcher(store, step) as fetcher:
        # Files go in the order they were saved, so that a delta finds its keyframe already restored.
        for name, entry in sorted(entries.items(), key=lambda item: item[1].version or 0):
            target = draft / os.fsdecode(name)
            identity = (stat.S_IFMT(entry.mode), entry.version or entry.link)
            if identity[1] and (first := first_names.setdefault(identity, target)) != target:
                os.link(first, target, follow_symlinks=False)
            elif stat.S_ISDIR(entry.mode):
                target.mkdir(0o700)
            elif entry.target is not None:
                target.symlink_to(os.fsdecode(entry.target))
            elif entry.version:
                fd = os.open(target, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o600)
                try:
                    fill(store, fetcher, versions[entry.version], join(top, name), fd, step)
                finally:
                    os.close(fd)
            else:
                try:
                    os.mknod(target, stat.S_IFMT(entry.mode) | 0o600, entry.rdev)
                except PermissionError:
                    tell(f"{show(join(top, name))} is a device, which only root can restore.")
                    del entries[name]
        fetcher.finish()
        fetcher.raise_if_damaged()


def fill(
    store: Store, fetcher: Fetcher, version: Version, path: bytes, fd: int, step: Callable[[int], None]
) -> None:
    """Write one file, from the hot file if that is intact, and otherwise from the remote."""
    catalog = store.catalog
    if version.elsewhere:
        await_upload(store, version)
        version = catalog.versions[version.id]
    doubted = version.damaged or (not version.synced and not version.stored and has_rebooted(store.catalog))
    while version.hot and version.complete and (version.stored or not doubted):
        sound = False
        bearable = OSError if version.stored else FileNotFoundError  # The remote has another copy.
        with suppress(bearable), store.hot_files.path(version.hot).open("rb") as hot:
            if os.fstat(hot.fileno()).st_size >= version.size:
                copy_bytes(hot.fileno(), fd, version.size)
                sound = not version.stored or not bad_ranges(
                    fd, version.size, catalog.chunks.extents(version.id)
                )
        before, version = version, catalog.versions[version.id]
        if sound and version.hot == before.hot:  # Else a writer may have taken the file over.
            step(version.size)
            return
        os.ftruncate(fd, 0)
        if version.hot == before.hot:
            break
    if not version.stored:
        raise lost_before_upload(show(path))
    fetcher.fetch(version, path, fd, lambda: None)


def _rename(draft: Path, destination: Path, *, in_place: bool) -> None:
    """Give the copy its names, unless something has taken one of them while it was built."""
    moves = {c: destination / c.name for c in draft.iterdir()} if in_place else {draft: destination}
    for target in moves.values():
        _refuse_existing(target)
    for source, target in moves.items():
        source.rename(target)
    if in_place:
        draft.rmdir()


def set_attributes(entries: dict[bytes, Entry], top: Path) -> None:
    """Set modes and times, on a directory's contents first, because it may become read-only."""
    for name, entry in reversed(entries.items()):
        target = top / os.fsdecode(name)
        if os.geteuid() == 0:
            with suppress(PermissionError):
                os.chown(target, entry.uid, entry.gid, follow_symlinks=False)
        os.utime(target, ns=(entry.atime, entry.mtime), follow_symlinks=entry.target is None)
        if entry.target is None:
            target.chmod(stat.S_IMODE(entry.mode))
