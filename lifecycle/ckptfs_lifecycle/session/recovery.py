"""Recovery from a mount that ended badly. It runs whenever a command or a mount takes the store."""

import os
from contextlib import suppress
from typing import Any

from ckptfs.catalog.inventory import Inventory
from ckptfs.catalog.state import BOOT, ERROR, FENCED, FULL, HURRY, OWN_LOSS, PROGRESS, UNCOPIED, Key
from ckptfs.data.read.check import bad_ranges
from ckptfs.linux.processes import boot_id
from ckptfs.linux.sparse import data_ranges, sync_path
from ckptfs.model import Inode, Version, show
from ckptfs.progress import Notify
from ckptfs.store import seal
from ckptfs.store.boot import has_rebooted
from ckptfs.store.disposal import SetAside, set_aside_unknown, version_names
from ckptfs.store.hot_repair import stamp
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.cluster import hot_record
from ckptfs_lifecycle.heal.revert import revert
from ckptfs_lifecycle.layouts import Layouts

_TAIL_BYTES = 4096
_CLOCK_SLACK = 0.05


def recover(store: Store, tell: Notify) -> None:
    """Seal the files that were left open, and set aside those that are in doubt or unknown to the catalog."""
    catalog = store.catalog
    if not store.knows_hot_files and store.has_private_catalog:
        hot_record.hold(store)
    elif not store.knows_hot_files:
        _disown_hot_files(store, tell)
    rebooted, aside = has_rebooted(store.catalog), SetAside(store.hot_files)
    _keep_rewritten(store, aside, tell)
    with catalog.write() as tx:
        catalog.jobs.lose(catalog.node)
        for inode in catalog.handles.clear(catalog.node):
            catalog.tree.forget_if_unused(inode)
        for found in catalog.tree.at_work():
            _close(store, aside, found, tell, rebooted=rebooted)
        failed = (
            v for v in catalog.versions.damaged() if v.is_lost and v.hot and store.hot_files.has_failed(v.hot)
        )
        for version in [*failed, *(catalog.versions.unsynced(float("inf")) if rebooted else ())]:
            _doubt(store, aside, version, tell)
        cleared: list[Key[Any]] = [
            ERROR,
            FULL,
            HURRY,
            OWN_LOSS,
            *(() if catalog.shared else (FENCED, PROGRESS, UNCOPIED)),
        ]
        for key in cleared:
            tx.set(key, None)
        tx.set(BOOT, boot_id())
        catalog.versions.drop_unused_hot_files()
    catalog.sync()
    sweep_hot_files(store, tell)
    store.collect_garbage(wait=False)
    catalog.keep_ballast()


def sweep_hot_files(store: Store, tell: Notify) -> None:
    """Set aside the hot files that the catalog has given up, or does not know."""
    shared = store.catalog.shared
    cause = "The cluster went on without this node." if shared else "This store has adopted a newer snapshot."
    set_aside_unknown(store.hot_files, tell, cause)


def _keep_rewritten(store: Store, aside: SetAside, tell: Notify) -> None:
    """Keep a copy of each hot file that was rewritten after the catalog's last word on it.

    A catalog that has lost its last commits takes the new bytes for damage to the old ones, and undoes them.
    """
    catalog = store.catalog
    for file in Inventory(catalog).files(catalog.node):
        found = stamp(path := store.hot_files.path(file.id))
        if not found or found[1] / 1e9 < file.used_at + _CLOCK_SLACK or file.writer or not file.complete:
            continue
        if not (file.versions and (version := catalog.versions[file.versions[-1]]).stored):
            continue
        with suppress(OSError), path.open("rb", buffering=0) as hot:
            extents = catalog.chunks.extents(version.id)
            if found[0] <= version.size and not bad_ranges(hot.fileno(), version.size, extents):
                continue
        name = version_names(catalog, [version.id]).get(version.id, b"hot/%d" % file.id)
        try:
            aside.keep(path, name)
        except OSError:  # It cannot be copied. Once the catalog forgets the file, it is moved there.
            Inventory(catalog).forget(file)
        else:
            catalog.versions.use_hot(file.id, complete=True)
            tell(f"{show(name)} has changes that the catalog does not know of. They are in {aside.path}.")


def _disown_hot_files(store: Store, tell: Notify) -> None:
    """Set aside all hot files of a store that has moved to another catalog.

    Some may never have been uploaded, and only the other catalog knew which, or what they were called.
    """
    if any(store.hot_files.dir.iterdir()):
        aside = SetAside(store.hot_files).path
        aside.mkdir(parents=True, exist_ok=True)
        store.hot_files.dir.rename(aside / "hot")
        store.hot_files.dir.mkdir(0o700)
        sync_path(store.path)
        tell(
            f"This store had another catalog before. Its hot files are now in {aside}; delete them when sure."
        )
    store.adopt_catalog()


def _close(store: Store, aside: SetAside, inode: Inode, tell: Notify, *, rebooted: bool) -> None:
    """Seal a file whose writer died with the mount. After a reboot, only as much as is known to be there."""
    catalog, hot = store.catalog, inode.work
    assert hot is not None
    if not rebooted:
        seal.seal(store.hot_files, inode)
        return
    before, path = catalog.versions.find(inode.version), store.hot_files.path(hot)
    size, safe = path.stat().st_size if path.exists() else -1, _fsynced_prefix(store, inode, hot)
    if safe is not None and not (before and before.hot == hot and before.synced and before.size > safe):
        if size > safe:
            _keep_doubted(store, aside, inode, hot, tell)
            os.truncate(path, safe)
        seal.seal(store.hot_files, inode, synced=1)
    elif before and before.size and (before.synced or before.stored):  # The version before is sound.
        if before.hot != hot or size != before.size:
            _keep_doubted(store, aside, inode, hot, tell)
        catalog.tree.update(inode.id, work=None, work_at=None, closed_at=None, fsynced_size=None)
        if before.hot == hot and size > before.size:
            os.truncate(path, before.size)
    else:
        seal.seal(store.hot_files, inode, stored=0)  # Even an empty file is in doubt.


def _fsynced_prefix(store: Store, inode: Inode, hot: int | None) -> int | None:
    """Return how many of a file's first bytes its last fsync made trustworthy, or None.

    An fsync does not show that the writer had finished: it may have made room, to fill it in afterwards. So a
    checkpoint's file must also have been closed unchanged. Any other file, such as a log, must not look
    preallocated.
    """
    size, found = inode.fsynced_size, stamp(store.hot_files.path(hot or 0))
    if size is None or found is None or found[0] < size:
        return None
    closed_size = inode.size if inode.closing_size is None else inode.closing_size
    if inode.closed_at and closed_size == found[0] == size:
        return size
    if _is_in_checkpoint(store, inode):
        return None
    with suppress(OSError), store.hot_files.path(hot or 0).open("rb", buffering=0) as file:
        tail = os.pread(file.fileno(), min(size, _TAIL_BYTES), max(0, size - _TAIL_BYTES))
        return size if any(tail) and list(data_ranges(file.fileno(), size)) == [(0, size)] else None
    return None


def _is_in_checkpoint(store: Store, inode: Inode) -> bool:
    finder = Finder(store, Layouts(store.settings.layouts))
    return any(finder.is_in_checkpoint(path, inode) for path in store.catalog.tree.paths(inode.id))


def _keep_doubted(
    store: Store, aside: SetAside, inode: Inode, hot: int | None, tell: Notify, *, link: bool = False
) -> None:
    for path in store.catalog.tree.paths(inode.id)[:1]:
        if hot and store.hot_files.path(hot).exists():
            try:
                aside.keep(store.hot_files.path(hot), path, link=link)
            except OSError:  # A full or failing disk must not stop the recovery of all other files.
                aside.keep(store.hot_files.path(hot), path, link=True)
        cause = (
            "which failed to write it"
            if hot and store.hot_files.has_failed(hot)
            else "before the node went down"
        )
        tell(f"{show(path)} may not have reached the disk {cause}. What is there is in {aside.path}.")


def _doubt(store: Store, aside: SetAside, version: Version, tell: Notify) -> None:
    """Mark as damaged a version whose bytes may not have reached the disk, and set those bytes aside."""
    catalog = store.catalog
    catalog.versions.update(version.id, damaged=1)
    inode = catalog.tree.inode(catalog.tree.inode_of_version(version.id) or 0)
    paths = catalog.tree.paths(inode.id) if inode else []
    if inode is None or not paths:
        return
    catalog.nodes.note_loss(f"{show(paths[0])} was not uploaded before its node went down.", paths)
    alone = len(catalog.versions.on_hot_file(version.hot or 0)) == 1  # Then nothing writes to it again.
    _keep_doubted(store, aside, inode, version.hot, tell, link=alone)
    if _is_in_checkpoint(store, inode):
        return  # Healing sees to those.
    if version.hot and (size := _fsynced_prefix(store, inode, version.hot)) is not None:
        with suppress(OSError):
            safe = catalog.versions.add(size, store.hot_files.copy(version.hot, size), synced=1)
            catalog.tree.update(inode.id, version=safe)
            return
    for path in paths:
        revert(store, path)
