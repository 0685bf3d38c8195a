"""Reading and changing the volume's settings. That takes no lease, so any node may be writing."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ckptfs.catalog import volume_settings
from ckptfs.catalog.state import MOUNT, VOLUME
from ckptfs.config import editing, volume
from ckptfs.config.volume import Table, VolumeSettings
from ckptfs.errors import CkptfsError, Damaged, Held, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import AlreadyExists, RemoteSpec
from ckptfs.remote.base import NoSuchRoot
from ckptfs.remote.storage import Storage
from ckptfs.repository import roles
from ckptfs.repository.keys import settings_key
from ckptfs.repository.settings import Revision, next_number
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, open_repository, primary
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import fetch_settings
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.writer import writer

Edit = Callable[[Table], Table]
_ATTEMPTS = 20


def look(store: Store, tell: Notify) -> None:
    """Bring the store's copy of the settings up to date, or say that it may be behind."""
    try:
        fetch_settings(store, primary(store, retry_timeout=SHORT_RETRY_TIMEOUT))
    except Unreachable as error:
        tell(f"{error} Going by the settings that the store knows.")


def prepare(store: Store, edit: Edit, tell: Notify, *, create: bool) -> None:
    """Upgrade an old volume, since 0.1.0 would ignore its settings. With `create`, make a missing one."""
    repository, found = primary(store), None
    with suppress(NoSuchRoot):
        found = roles.identify(repository, lambda _: None)
    is_new = create and not (found or store.catalog.get(VOLUME) or store.settings.must_exist)
    if is_new:  # Its very first object is then encrypted.
        store.use_volume_settings(volume.parse(edit({})))
    if is_new or (found and repository.outdated_marker() and not roles.replica_role(repository)):
        with writer(store, tell, create=is_new):
            pass


def change(store: Store, edit: Edit, tell: Notify, *, force: bool = False) -> bool:
    """Store the edited settings as a new revision, and return whether they differ.

    With `force`, start from what can be read of settings that are damaged.
    """
    catalog, (first, *replicas) = store.catalog, store.specs_in_use()
    repository = attach.require_volume(store, primary(store), tell)
    if role := roles.replica_role(repository):
        raise UsageError(
            f"{repository.url} is a replica. Change the settings in its primary, {role.primary}."
        )
    if repository.outdated_marker():
        raise Held(f"{repository.url} is yet to be upgraded by a writer. Run this where it is written.")
    for _ in range(_ATTEMPTS):
        fetch_settings(store, repository)
        known, problem = volume_settings.known(catalog), store.volume_settings.problem
        if problem and not force:
            raise Damaged(problem)
        before = editing.salvaged(known.text)
        if (table := edit(before)) == before and not problem:
            return False
        wanted = volume.parse(table)
        number = next_number(max(known[:2]), roles.newest_epoch(repository) // roles.PROMOTION_GAP)
        revision = Revision(number, catalog.volume_id(), json.dumps(table))
        if _write(
            store, first, revision, wanted, probe=table.get("storage_class") != before.get("storage_class")
        ):
            break
    else:
        raise Held(f"Other commands keep changing the settings in {repository.url}. Try again.")
    volume_settings.note(catalog, revision)
    for name in _of_another_cloud(wanted.storage, first):
        if table.get(name) != before.get(name):
            tell(f"That {name} is not one of {first.scheme.title}, so it does not apply to {first.url}.")
    store.refresh_settings()
    if store.is_mounted and not catalog.get(MOUNT)["read_only"]:
        catalog.changes.make_due()  # The snapshot takes them to the replicas and the read-only mounts.
    else:
        for spec in replicas:
            _copy_to(store, spec, revision, tell)
    return True


def _of_another_cloud(storage: Storage, spec: RemoteSpec) -> list[str]:
    used = storage if spec.is_directory else storage.for_scheme(spec.scheme.name)
    return [name for name in volume.STORAGE if getattr(used, name) != getattr(storage, name)]


def _write(
    store: Store, spec: RemoteSpec, revision: Revision, wanted: VolumeSettings, *, probe: bool
) -> bool:
    """Write a revision unless its number is taken.

    It is written and read back with the new encryption, so a key or a class that does not work is refused now
    and does not stop a job's uploads.
    """
    repository = open_repository(store, replace(spec, of_volume=lambda: wanted.storage))
    try:
        if probe and wanted.storage.storage_class:
            repository.try_a_pack()
        repository.write_settings(revision, exclusive=True)
    except AlreadyExists:
        return False
    stored = repository.read_settings(settings_key(revision.number))
    return stored == revision  # Some servers ignore `exclusive`.


def _copy_to(store: Store, spec: RemoteSpec, revision: Revision, tell: Notify) -> None:
    try:
        replica = open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT)
        if (role := roles.replica_role(replica)) and role.volume == revision.volume:
            replica.write_settings(revision)
    except CkptfsError as error:
        tell(f"{error} The replica {spec.url} gets the settings with the next snapshot that it is sent.")
