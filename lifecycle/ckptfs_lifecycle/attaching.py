"""Joining a store to its remote: the volume's identity, the lease, and the newest snapshot."""

import os

from ckptfs import loading, records, snapshots
from ckptfs.errors import Damaged, Fenced, UsageError
from ckptfs.lease import Lease, claim
from ckptfs.model import join
from ckptfs.remote import Remote, fences
from ckptfs.remotes import primary
from ckptfs.store import Store
from ckptfs.volume import create_volume, read_volume
from ckptfs_lifecycle.publishing.commit import commit
from ckptfs_lifecycle.publishing.cut import Cut
from ckptfs_lifecycle.recovery import SetAside, Tell


def open_volume(store: Store, tell: Tell, *, create: bool = False) -> Remote:
    """The primary remote, once it is known to hold this store's volume."""
    ours = store.catalog.get("volume")
    remote = primary(store, create=create and ours is None)
    volume = read_volume(remote)
    if ours is not None and volume != ours:
        there = "a different one" if volume else "none"
        raise UsageError(
            f"The store {store.path} belongs to the volume in {store.catalog.get('remotes')[0]}, and "
            f"{remote.url} holds {there}. Check --remote, or use a new store."
        )
    if volume is None and not create:
        raise UsageError(f"There is no ckptfs volume in {remote.url}. Check --remote.")
    if volume is None:
        if not fences(remote):
            tell(
                f"{remote.url} ignores conditional writes, "
                "so two writers that start together may both proceed."
            )
        volume = create_volume(remote)
        tell(f"Created a new, empty volume in {remote.url}.")
    with store.catalog.write() as tx:
        tx.set("volume", volume)
        tx.set("remotes", [spec.url for spec in store.remote_specs()])
    return remote


def newer_snapshot(store: Store, remote: Remote) -> str | None:
    """The remote's newest snapshot, if this store neither wrote nor loaded it."""
    return snapshots.newest_key(remote, store.catalog.get("attempted", ""))


def catch_up(store: Store, remote: Remote, tell: Tell) -> None:
    """Adopt what other writers have published. This store's own unpublished files are set aside."""
    catalog = store.catalog
    if key := newer_snapshot(store, remote):
        snapshot, found = loading.fetch(remote, key)
        if snapshot.volume != catalog.get("volume"):
            raise Damaged(f"{remote.url}/{key} belongs to another volume. Move it out of the remote.")
        diverged = catalog.get("wrote")  # Then the catalog holds more than its last snapshot.
        if diverged:
            _set_aside_unpublished(store, tell)
        with catalog.write() as tx:
            if diverged:
                catalog.forget_volume()
            loading.load(catalog, snapshot, found)
            tx.set("noting", False)
            tx.set("wrote", False)
        catalog.sync()
        if diverged:
            for name in os.listdir(store.hot_dir):
                (store.hot_dir / name).unlink()
    elif (last := loading.last_snapshot(catalog)) is None:
        if next(remote.list("packs/"), None):
            raise Damaged(f"{remote.url} has data but no snapshot. Put snapshots/ back, or mount a replica.")
        loading.make_root(catalog, os.geteuid(), os.getegid())
    elif (snapshots.newest_key(remote) or "") < last.key:
        raise Damaged(
            f"{remote.url} is older than this store: it lacks {last.key}. If it is a replica, "
            "let it catch up; "
            "to go on from what it has, mount it on a new store."
        )


def _set_aside_unpublished(store: Store, tell: Tell) -> None:
    catalog, aside, count = store.catalog, SetAside(store), 0
    names = {v: join(g.path, name) for g in catalog.generations.under() for name, v in g.versions().items()}
    for version in reversed(catalog.versions.waiting()):
        name = next(iter(catalog.tree.paths_of_version(version.id)), names.get(version.id))
        if name and version.hot and version.complete and store.hot_path(version.hot).exists():
            size = min(version.size, store.hot_path(version.hot).stat().st_size)
            aside.keep(name, version.hot, size, link=True)
            count += 1
    if count:
        tell(
            "Another node has written since this store did. "
            f"Its {count} unpublished files are now in {aside.path}."
        )


def claim_lease(store: Store, remote: Remote, *, wait: Tell | None) -> Lease:
    return claim(remote, store.id, store.settings.lease_time, takeover=store.settings.takeover, wait=wait)


def begin_writing(store: Store, lease: Lease) -> None:
    """Record the epoch. From here on, a late snapshot of a fenced writer is older than ours."""
    with store.catalog.write() as tx:
        tx.set("epoch", lease.epoch)
        tx.set("attempted", snapshots.snapshot_key(lease.epoch, 0))
        tx.set("wrote", True)
    store.catalog.sync()
    if loading.last_snapshot(store.catalog) is None:
        commit(store.catalog, lease, _root_only(store))


def _root_only(store: Store) -> Cut:
    root = store.catalog.tree.resolve(b"")
    assert root is not None
    return Cut(records={records.path_key(b""): records.encode_entry(root.entry())})


def claim_late(store: Store) -> Lease:
    """Become the writer for a mount that began during an outage, unless another has written since."""
    remote = open_volume(store, lambda _: None)
    moved_on = Fenced(
        f"Another node has written to {remote.url} since this store did. "
        "Unmount; the next mount sets aside what was not published."
    )
    if newer_snapshot(store, remote):
        raise moved_on
    lease = claim(remote, store.id, store.settings.lease_time, wait=lambda _: None)
    if newer_snapshot(store, remote):
        raise moved_on
    begin_writing(store, lease)
    return lease
