"""Joining a store to its remote: the volume's identity, the lease, and the newest snapshot."""

import os
from contextlib import suppress

from ckptfs.catalog.load import loader
from ckptfs.catalog.state import ATTEMPTED, REMOTES, VOLUME
from ckptfs.errors import CkptfsError, Damaged, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import RemoteSpec
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository import roles
from ckptfs.repository.keys import PACKS
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import Snapshot
from ckptfs.store.confirm import confirm_packs
from ckptfs.store.remotes import RETRY_TIMEOUT, SHORT_RETRY_TIMEOUT, primary
from ckptfs.store.store import Store
from ckptfs_lifecycle.replication.promotion import not_caught_up
from ckptfs_lifecycle.session.adopt import adopt


def open_volume(store: Store, tell: Notify) -> Repository:
    """The remote to read snapshots from: the first, or a replica if that is gone."""
    try:
        return require_volume(store, primary(store), tell)
    except (Unreachable, UsageError) as error:
        for spec in store.remote_specs()[1:]:
            with suppress(CkptfsError):
                replica = require_volume(store, Repository.open(spec, retry_timeout=RETRY_TIMEOUT), tell)
                tell(f"{error} Reading the replica {spec.url} instead, which may be behind.")
                return replica
        raise


def require_volume(store: Store, remote: Repository, tell: Notify) -> Repository:
    """The remote, once it is known to hold this store's volume. A new store adopts the one that it holds."""
    catalog = store.catalog
    ours, volume = catalog.get(VOLUME), roles.identify(remote, tell)
    if ours is not None and volume != ours:
        first, *replicas = catalog.get(REMOTES)
        if volume is None and remote.url != first:
            raise _not_there(store, remote)
        advice = f"To go on from a replica, pass --remote {replicas[0]} --takeover." if replicas else None
        raise UsageError(
            f"The store {store.path} belongs to the volume in {first}, and {remote.url} holds "
            f"{'a different one' if volume else 'none'}. {advice or 'Check --remote, or use a new store.'}"
        )
    if volume is None:
        raise UsageError(f"There is no ckptfs volume in {remote.url}. Check --remote.")
    if ours is None:
        with catalog.write() as tx:
            tx.set(VOLUME, volume)
            remember_remotes(store)
    return remote


def _not_there(store: Store, remote: Repository) -> UsageError:
    first = store.catalog.get(REMOTES)[0]
    return UsageError(
        f"The store {store.path} belongs to the volume in {first}, and {remote.url} holds none. "
        "Check --remote, or use a new store. If the volume is to move there, it has not caught up: "
        f"run `ckptfs sync --remote {first} --remote {remote.url}` first."
    )


def remember_remotes(store: Store) -> None:
    store.catalog.set(REMOTES, [spec.url for spec in store.remote_specs()])


def open_primary(store: Store, tell: Notify, *, create: bool = False) -> Repository:
    """The first remote, for a writer. Nothing is created unless every remote is fit for it."""
    catalog, ours = store.catalog, store.catalog.get(VOLUME)
    known = catalog.get(REMOTES)
    held = {spec.url: _peek(spec, tell) for spec in store.remote_specs()[1:] if spec.url not in known}
    remote, volume = primary(store), ours
    with suppress(NoSuchRoot):
        volume = ours or roles.identify(remote, lambda _: None)
    for url, other in held.items():
        if other and volume is None:
            raise UsageError(
                f"{remote.url} holds no volume, and its replica {url} does. Name only the replica: "
                "it mounts read-only, or becomes the primary with --takeover."
            )
        if other and other != volume:
            raise roles.another_volume(url)
    if volume is None and create:
        remote = primary(store, create=True)
        if not remote.has_conditional_writes():
            tell(
                f"{remote.url} ignores conditional writes, "
                "so two writers that start together may both proceed."
            )
        remote.create_volume()
        tell(f"Created a new, empty volume in {remote.url}.")
    try:
        return require_volume(store, remote, tell)
    except NoSuchRoot:
        if ours and remote.url != known[0]:
            raise _not_there(store, remote) from None
        raise


def _peek(spec: RemoteSpec, tell: Notify) -> str | None:
    """The volume in a remote that is to be a replica. One that does not answer is looked at later."""
    try:
        return roles.identify(Repository.open(spec, retry_timeout=SHORT_RETRY_TIMEOUT), tell)
    except NoSuchRoot:
        return None
    except Unreachable as error:
        tell(f"{error} The replica will catch up when it is back.")
        return None


def newer_snapshot(store: Store, remote: Repository) -> str | None:
    """The remote's newest snapshot, if this store neither wrote nor loaded it."""
    return remote.newest_snapshot(store.catalog.get(ATTEMPTED))


def _fetch(
    store: Store, remote: Repository, key: str
) -> tuple[Snapshot, dict[bytes, tuple[bytes | None, int]]]:
    """A snapshot with its records, from a replica if both copies of a part are damaged."""
    try:
        return loader.fetch(remote, key)
    except Damaged:
        for spec in store.remote_specs():
            with suppress(CkptfsError):
                if spec.url != remote.url:
                    return loader.fetch(Repository.open(spec, retry_timeout=SHORT_RETRY_TIMEOUT), key)
        raise


def catch_up(store: Store, remote: Repository, tell: Notify, *, repairing: bool = False) -> None:
    """Adopt what other writers have published. What only this store has is set aside.

    With `repairing`, the remote may have lost snapshots that this store has.
    """
    catalog = store.catalog
    if key := newer_snapshot(store, remote):
        adopt(store, remote, *_fetch(store, remote, key), tell)
    elif loader.last_snapshot(catalog) is None:
        if role := roles.replica_role(remote):
            raise not_caught_up(remote.url, role.primary)
        if next(remote.objects(PACKS), None):
            raise Damaged(f"{remote.url} has data but no snapshot. Put snapshots/ back, or mount a replica.")
        loader.make_root(catalog, os.geteuid(), os.getegid())
    elif not repairing or roles.replica_role(remote):
        require_not_older(store, remote)
    if remote.url == store.remote_specs()[0].url:
        confirm_packs(store, remote)


def require_not_older(store: Store, remote: Repository) -> None:
    """Refuse a primary that lacks this store's last snapshot: reads would take what it lacks for damage."""
    last = loader.last_snapshot(store.catalog)
    if last and remote.url == store.remote_specs()[0].url and (remote.newest_snapshot() or "") < last.key:
        if role := roles.replica_role(remote):
            raise not_caught_up(remote.url, role.primary)
        raise Damaged(
            f"{remote.url} is older than this store: it lacks {last.key}. Run `ckptfs verify --repair` "
            "to write it again; to go on from what the remote has, mount it on a new store."
        )
