"""Attaching a store to its remote: checking the volume's identity, and loading the newest snapshot."""

import os
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.load import loader
from ckptfs.catalog.state import ATTEMPTED, ENCRYPTED, REMOTES, VOLUME
from ckptfs.errors import CkptfsError, Damaged, KeyRefused, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import RemoteSpec
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository import roles
from ckptfs.repository.keys import PACKS
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import Snapshot
from ckptfs.store.confirm import confirm_packs, load_for_damage
from ckptfs.store.remotes import RETRY_TIMEOUT, SHORT_RETRY_TIMEOUT, open_repository, primary
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import fetch_settings
from ckptfs_lifecycle.replication.promotion import not_caught_up
from ckptfs_lifecycle.session.adopt import adopt


class NoVolume(UsageError):
    """The remote answers, and is empty."""


def open_volume(store: Store, tell: Notify) -> Repository:
    """Open the remote to read snapshots from: the primary, or a replica if the primary is unavailable.

    It is for one look, since it may repeat its first answers.
    """
    try:
        repository = primary(store)
        repository.look_ahead(store.catalog.get(ATTEMPTED))
        return require_volume(store, repository, tell)
    except KeyRefused:  # A replica that is behind might still take a key that was removed.
        raise
    except (Unreachable, UsageError) as error:
        for spec in store.remote_specs()[1:]:
            with suppress(CkptfsError):
                replica = require_volume(
                    store, open_repository(store, spec, retry_timeout=RETRY_TIMEOUT), tell
                )
                tell(f"{error} Reading the replica {spec.url} instead, which may be behind.")
                return replica
        raise


def require_volume(store: Store, repository: Repository, tell: Notify) -> Repository:
    """Return `repository` if it holds this store's volume. A new store adopts the volume that it finds."""
    catalog = store.catalog
    ours, marker = catalog.get(VOLUME), roles.describe(repository, tell)
    volume = marker and marker.volume
    if ours is not None and volume != ours:
        first, *replicas = catalog.get(REMOTES)
        if volume is None and repository.url != first:
            raise _no_volume_error(store, repository)
        advice = f"To go on from a replica, pass --remote {replicas[0]} --takeover." if replicas else None
        raise UsageError(
            f"The store {store.path} belongs to the volume in {first}, and {repository.url} holds "
            f"{'a different one' if volume else 'none'}. {advice or 'Check --remote, or use a new store.'}"
        )
    if marker is None:
        raise NoVolume(f"There is no ckptfs volume in {repository.url}. Check --remote.")
    store.keyring.admit(repository, marker)
    if ours is None:
        with catalog.write() as tx:
            tx.set(VOLUME, marker.volume)
            tx.set(ENCRYPTED, marker.encrypted)
            remember_remotes(store)
    return repository


def _no_volume_error(store: Store, repository: Repository) -> UsageError:
    first = store.catalog.get(REMOTES)[0]
    return UsageError(
        f"The store {store.path} belongs to the volume in {first}, and {repository.url} holds none. "
        "Check --remote, or use a new store. If the volume is to move there, it has not caught up: "
        f"run `ckptfs sync --remote {first} --remote {repository.url}` first."
    )


def remember_remotes(store: Store) -> None:
    store.catalog.set(REMOTES, [spec.url for spec in store.remote_specs()])


@contextmanager
def open_primary(store: Store, tell: Notify, *, create: bool = False) -> Iterator[Repository]:
    """Open the primary for a writer. With `create`, make a new volume if every remote is fit for one.

    The block is for claiming the lease, and the repository looks ahead until it ends.
    """
    catalog, ours = store.catalog, store.catalog.get(VOLUME)
    known = catalog.get(REMOTES)
    held = {
        spec.url: _volume_in(store, spec, tell) for spec in store.remote_specs()[1:] if spec.url not in known
    }
    repository, volume = primary(store), ours
    repository.look_ahead(catalog.get(ATTEMPTED), writer=True, create=create and not ours)
    with suppress(NoSuchRoot):
        volume = ours or roles.identify(repository, lambda _: None)
    for url, other in held.items():
        if other and volume is None:
            raise UsageError(
                f"{repository.url} holds no volume, and its replica {url} does. Name only the replica: "
                "it mounts read-only, or becomes the primary with --takeover."
            )
        if other and other != volume:
            raise roles.another_volume(url)
    with ThreadPoolExecutor(1, "probe") as pool:
        probe = None
        if volume is None and create:
            if store.remote_specs()[0].is_directory:
                repository = primary(store, create=True)
            probe = pool.submit(repository.has_conditional_writes)
            store.keyring.create_volume(repository)
            keep = " It is encrypted, and lost if its key is." if store.keyring.source else ""
            if not store.settings.remotes and Path(repository.url).is_relative_to(store.path):
                keep += " No --remote was given, so it is inside the store and will not survive the node."
            tell(f"Created a new, empty volume in {repository.url}.{keep}")
            if not store.settings.retention:
                key = " --key-file FILE" if store.keyring.source else ""
                tell(
                    "It has no retention policy, so nothing will be pruned. To give it one: "
                    f"ckptfs config set keep_last 3 --remote {shlex.quote(repository.url)}{key}"
                )
        try:
            require_volume(store, repository, tell)
        except NoSuchRoot:
            if ours and repository.url != known[0]:
                raise _no_volume_error(store, repository) from None
            raise
        try:
            fetch_settings(store, repository)  # The lease is stored with the volume's encryption too.
            yield repository
        finally:
            repository.stop_looking_ahead()
        if probe and not probe.result():
            tell(
                f"{repository.url} ignores conditional writes, "
                "so two writers that start together may both proceed."
            )


def _volume_in(store: Store, spec: RemoteSpec, tell: Notify) -> str | None:
    """Return the id of the volume in a new replica. A replica that does not answer is checked later."""
    try:
        return roles.identify(open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT), tell)
    except NoSuchRoot:
        return None
    except Unreachable as error:
        tell(f"{error} The replica will catch up when it is back.")
        return None


def newer_snapshot(store: Store, repository: Repository) -> str | None:
    """Return the key of the remote's newest snapshot, if this store neither wrote nor loaded it."""
    return repository.newest_snapshot(store.catalog.get(ATTEMPTED))


def _fetch(
    store: Store, repository: Repository, key: str
) -> tuple[Snapshot, dict[bytes, tuple[bytes | None, int]]]:
    """Fetch a snapshot with its records, from a replica if both copies of one part are damaged."""
    try:
        return loader.fetch(repository, key)
    except Damaged:
        for spec in store.remote_specs():
            with suppress(CkptfsError):
                if spec.url != repository.url:
                    return loader.fetch(open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT), key)
        raise


def catch_up(store: Store, repository: Repository, tell: Notify, *, repairing: bool = False) -> None:
    """Adopt what other writers have published, and set aside the files that only this store has.

    With `repairing`, accept a remote that has lost snapshots that this store has.
    """
    catalog = store.catalog
    if key := newer_snapshot(store, repository):
        adopt(store, repository, *_fetch(store, repository, key), tell)
    elif loader.last_snapshot(catalog) is None:
        if role := roles.replica_role(repository):
            raise not_caught_up(repository.url, role.primary)
        if next(repository.objects(PACKS), None):
            raise Damaged(
                f"{repository.url} has data but no snapshot. Put snapshots/ back, or mount a replica."
            )
        loader.make_root(catalog, os.geteuid(), os.getegid())
    elif not repairing or roles.replica_role(repository):
        require_not_older(store, repository)
        if repository.url == store.remote_specs()[0].url and (key := loader.to_load_again(catalog)):
            adopt(store, repository, *_fetch(store, repository, key), tell)
    fetch_settings(store, repository)
    if repository.url == store.remote_specs()[0].url:
        confirm_packs(store, repository)
    load_for_damage(store)


def require_not_older(store: Store, repository: Repository) -> None:
    """Refuse a primary that lacks this store's last snapshot, since reads would report damage."""
    last = loader.last_snapshot(store.catalog)
    if (
        last
        and repository.url == store.remote_specs()[0].url
        and (repository.newest_snapshot() or "") < last.key
    ):
        if role := roles.replica_role(repository):
            raise not_caught_up(repository.url, role.primary)
        raise Damaged(
            f"{repository.url} is older than this store: it lacks {last.key}. Run `ckptfs verify --repair` "
            "to write it again; to go on from what the remote has, mount it on a new store."
        )
