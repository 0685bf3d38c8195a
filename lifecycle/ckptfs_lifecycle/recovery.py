"""What a store does about a mount that ended badly. It runs whenever a store is taken."""

import os
import time
from collections.abc import Collection
from pathlib import Path

from ckptfs import records, sealing
from ckptfs.hotfiles import stamp
from ckptfs.model import Inode, Version, join, show, split
from ckptfs.sparse import copy_bytes, sync_path
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.feedback import Tell
from ckptfs_lifecycle.layouts import Layouts


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def recover(store: Store, tell: Tell) -> None:
    catalog = store.catalog
    if not store.knows_hot_files:
        _disown_hot_files(store, tell)
    rebooted = catalog.get("boot", boot_id()) != boot_id()
    aside = SetAside(store)
    with catalog.write() as tx:
        for inode in catalog.handles.clear(catalog.node):
            catalog.tree.forget_if_unused(inode)
        for found in catalog.tree.at_work():
            _close(store, aside, found, tell, rebooted=rebooted)
        if rebooted:
            for version in catalog.versions.unsynced(float("inf")):
                _doubt(store, aside, version, tell)
        for name in (
            "error",
            "full",
            "hurry",
            "own_loss",
            *(() if catalog.shared else ("fenced", "progress")),
        ):
            tx.set(name, None)
        tx.set("boot", boot_id())
        catalog.versions.drop_unused_hot_files()
    catalog.sync()
    sweep_hot_files(store, tell)
    store.collect_garbage(wait=False)
    catalog.keep_ballast()


def sweep_hot_files(store: Store, tell: Tell) -> None:
    """Remove those that the catalog does not know, once those that it left a note of are set aside."""
    catalog, aside = store.catalog, SetAside(store)
    with catalog.write() as tx:  # A file is made inside the transaction that enters it.
        unknown = set(os.listdir(store.hot_dir)) - set(map(str, catalog.versions.hot_files()))
        stranded = [row for row in tx.get("stranded") or () if str(row[1]) in unknown]
    for name, hot, size in stranded:
        length = store.hot_path(hot).stat().st_size
        aside.keep(os.fsencode(name), hot, length if size is None else min(size, length), link=True)
    if stranded:
        tell(f"The cluster went on without this node. What was not yet durable is now in {aside.path}.")
    for name in unknown:
        (store.hot_dir / name).unlink()


def _disown_hot_files(store: Store, tell: Tell) -> None:
    """Some may never have been uploaded, and only the other catalog knew which, or what they were called."""
    if any(store.hot_dir.iterdir()):
        aside = SetAside(store).path
        aside.mkdir(parents=True, exist_ok=True)
        store.hot_dir.rename(aside / "hot")
        store.hot_dir.mkdir(0o700)
        sync_path(store.path)
        tell(
            f"This store had another catalog before. Its hot files are now in {aside}; delete them when sure."
        )
    store.adopt_catalog()


def version_names(store: Store, versions: Collection[int]) -> dict[int, bytes]:
    """A path for each that is in the tree, or was in a checkpoint."""
    catalog = store.catalog
    names = {version: paths[0] for version in versions if (paths := catalog.tree.paths_of_version(version))}
    if missing := set(versions) - names.keys():
        for g in catalog.generations.under():
            names |= {v: join(g.path, name) for name, v in g.versions().items() if v in missing}
    return names


def _close(store: Store, aside: "SetAside", inode: Inode, tell: Tell, *, rebooted: bool) -> None:
    """Seal a file whose writer died with the mount. After a reboot, only as much as is known to be there."""
    catalog, hot = store.catalog, inode.work
    assert hot is not None
    before, path = catalog.versions.find(inode.version), store.hot_path(hot)
    size, safe = path.stat().st_size if path.exists() else -1, sealing.safe_size(store, inode)
    if not rebooted:
        sealing.seal(store, inode)
    elif safe is not None and size >= safe:
        if size > safe:
            _keep_doubted(store, aside, inode, hot, tell)
            os.truncate(path, safe)
        sealing.seal(store, inode, synced=1)
    elif before and before.size and (before.synced or before.stored):  # The version before is sound.
        _keep_doubted(store, aside, inode, hot, tell)
        catalog.tree.update(inode.id, work=None, work_at=None, closed_at=None, fsynced_size=None)
        if before.hot == hot and size > before.size:
            os.truncate(path, before.size)
    else:
        sealing.seal(store, inode, stored=0)  # Even an empty file is in doubt.


def _keep_doubted(store: Store, aside: "SetAside", inode: Inode, hot: int | None, tell: Tell) -> None:
    for path in store.catalog.tree.paths(inode.id)[:1]:
        if hot and store.hot_path(hot).exists():
            aside.keep(path, hot, store.hot_path(hot).stat().st_size)
        tell(
            f"{show(path)} may not have reached the disk before the node went down. "
            f"What is there is in {aside.path}."
        )


def _doubt(store: Store, aside: "SetAside", version: Version, tell: Tell) -> None:
    """Never take for whole a version whose bytes may not have reached the disk."""
    catalog = store.catalog
    catalog.versions.update(version.id, damaged=1)
    inode = catalog.tree.inode(catalog.tree.inode_of_version(version.id) or 0)
    paths = catalog.tree.paths(inode.id) if inode else []
    if inode is None or not paths:
        return
    catalog.nodes.note_loss(f"{show(paths[0])} was not uploaded before its node went down.")
    _keep_doubted(store, aside, inode, version.hot, tell)
    if Finder(store, Layouts(store.settings.layouts)).is_in_checkpoint(paths[0], inode):
        return  # Healing sees to those.
    found = stamp(store.hot_path(version.hot or 0))
    if version.hot and found and inode.fsynced_size is not None and found[0] >= inode.fsynced_size:
        safe = catalog.versions.add(
            inode.fsynced_size, store.copy_hot(version.hot, inode.fsynced_size), synced=1
        )
        catalog.tree.update(inode.id, version=safe)
    else:
        for path in paths:
            revert(store, path)


def revert(store: Store, path: bytes) -> None:
    """Put in a file's place the version that the remote has, if there is one."""
    catalog, (directory, name) = store.catalog, split(path)
    parent = catalog.tree.resolve(directory)
    assert parent is not None
    catalog.tree.remove(parent.id, name, None)
    published = catalog.published.get(records.path_key(path))
    if published and (entry := records.decode_entry(published)).version:
        cold = catalog.versions.clone(entry.version, None)
        catalog.tree.link(parent.id, name, catalog.tree.make(entry._replace(version=cold)), None)


class SetAside:
    """A folder in the store for files that ckptfs will not show, and will not delete either."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.path = store.path / "set-aside" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"

    def keep(self, name: bytes, hot: int, size: int, *, link: bool = False) -> None:
        """Keep the start of a hot file. With `link`, which needs no room, it must never change again."""
        target, source = self.path / os.fsdecode(name), self._store.hot_path(hot)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            target = self.path / f"file-{hot}"
        if os.path.lexists(target):
            target = target.with_name(f"{target.name[:200]}.{hot}-{size}")
        if link and source.stat().st_size == size:
            os.link(source, target)
        else:
            with source.open("rb") as reading, target.open("wb") as writing:
                copy_bytes(reading.fileno(), writing.fileno(), size)
        for path in (target, *target.parents[: len(target.relative_to(self._store.path).parts)]):
            sync_path(path)
