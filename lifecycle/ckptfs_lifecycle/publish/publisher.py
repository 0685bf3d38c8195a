"""Publishing: take a change set, pack and upload its versions, and commit a snapshot."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property, partial
from typing import TYPE_CHECKING

from ckptfs.catalog.locks import Lock
from ckptfs.errors import CkptfsError, Damaged, UsageError
from ckptfs.model import Version, show, split
from ckptfs.progress import Progress, counting
from ckptfs.repository.lease import Lease
from ckptfs.store.disposal import version_names
from ckptfs.store.store import Store
from ckptfs.store.unreadable import hold_back, unreadable
from ckptfs_lifecycle.checkpoints import history, past_saves
from ckptfs_lifecycle.heal.healer import lost_in_tree, set_aside_lost
from ckptfs_lifecycle.publish.change_set import ChangeSet, take_change_set
from ckptfs_lifecycle.publish.commit import commit, finish_recording
from ckptfs_lifecycle.publish.leader import Leader
from ckptfs_lifecycle.publish.open_files import await_releases, capture_open_files

if TYPE_CHECKING:
    from ckptfs.data.write import Packer
    from ckptfs_accel import Backend

log = logging.getLogger(__name__)
_ATTEMPTS = 5


def open_accel(store: Store) -> "Backend":
    from ckptfs_accel import AccelError, open_backend

    settings = store.settings
    try:
        return open_backend(settings.accel, settings.gpu_device, settings.gpu_memory)
    except AccelError as error:
        raise UsageError(str(error)) from None


class Publisher:
    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._catalog = store.catalog
        self.lease = lease

    @cached_property
    def _backend(self) -> "Backend":
        return open_accel(self._store)

    def packer(self) -> "Packer":
        from ckptfs.data.write import Packer

        self._store.refresh_settings()  # A command may have just asked for encryption.
        settings = self._store.settings
        return Packer(
            *(self._catalog, self.lease.repository, self.lease.epoch, self._backend),
            threads=settings.threads,
            memory=settings.memory,
            sha256=settings.sha256,
        )

    def publish(
        self,
        *,
        newest_first: bool = False,
        logs: bool = False,
        retry: bool = True,
        compact: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> bool:
        """Publish one change set. Return whether it had everything, and so postponed no checkpoint.

        With `retry`, files that the disk could not read before are tried again first.
        """
        retakes, judged = 0, False
        with self._catalog.lock(Lock.PUBLISH), self._leader(progress, cancel) as leader:
            finish_recording(self._catalog, self.lease.repository)
            if retry and not leader:  # In a cluster, the uploaders do this.
                self._retry_unreadable(progress, cancel)
            while True:
                with self._taken(leader, newest_first=newest_first, logs=logs) as change_set:
                    if change_set.closing and (retakes := retakes + 1) < _ATTEMPTS:
                        continue
                    if not (
                        leader.await_uploads(change_set)
                        if leader
                        else self._pack(change_set, progress, cancel)
                    ):
                        continue
                    self._requeue(change_set)
                    self._commit(change_set, compact=compact)
                if judged or not change_set.unjudged:
                    return not (change_set.postponed or change_set.skips_deleted)
                judged = True  # Their files are stored now, so one more round classifies them.

    def _leader(
        self, progress: Progress | None, cancel: threading.Event | None
    ) -> AbstractContextManager[Leader | None]:
        if not self._catalog.shared:
            return nullcontext()
        take = partial(self._taken, None, newest_first=True, logs=False)
        return closing(Leader(self._store, take, self._commit, progress, cancel))

    @contextmanager
    def _taken(self, leader: Leader | None, *, newest_first: bool, logs: bool) -> Iterator[ChangeSet]:
        """Yield a change set with all that this node has closed. With a `leader`, wait for the others too."""
        store = self._store
        await_releases(store)
        capture_open_files(store, logs=logs)
        if leader:
            leader.await_closings()
        while True:
            set_aside_lost(store, lost := lost_in_tree(store) if store.catalog.shared else set(), log.warning)
            with take_change_set(store, newest_first=newest_first) as change_set:
                history.observe(store)
                if not store.catalog.shared or lost_in_tree(store) <= lost:  # Else a node has just died.
                    yield change_set
                    return

    def _commit(self, change_set: ChangeSet, *, compact: bool = False) -> None:
        change_set.records |= past_saves.changed_pages(self._store, self.lease.epoch, change_set.records)
        commit(self._catalog, self.lease, change_set, compact=compact)
        history.observe(self._store)

    def _requeue(self, change_set: ChangeSet) -> None:
        """Put the postponed and unclassified checkpoints back in the journal, for the next change set."""
        for directory, name in map(
            split, change_set.postponed | {g.path for g in change_set.unjudged if g.visible}
        ):
            if parent := self._catalog.tree.resolve(directory):
                self._catalog.changes.note(parent.id, name)
        for generation in change_set.unjudged:
            self._catalog.changes.note_generation(generation.id)

    def _pack(self, change_set: ChangeSet, progress: Progress | None, cancel: threading.Event | None) -> bool:
        """Store the change set's versions. Return False if one cannot be stored, and must be left out."""
        for _ in range(_ATTEMPTS):
            waiting = [
                version for version in self._catalog.versions.among(change_set.versions) if not version.stored
            ]
            if not waiting:
                return True
            if any(v.is_lost for v in waiting) or not self.pack(
                waiting, change_set.versions, progress, cancel
            ):
                return False
        raise CkptfsError("Files kept changing while they were packed. Try again.")

    def _retry_unreadable(self, progress: Progress | None, cancel: threading.Event | None) -> None:
        versions = self._catalog.versions.among(unreadable(self._catalog))
        if names := version_names(self._catalog, [version.id for version in versions]):
            self.pack([version for version in versions if version.id in names], names, progress, cancel)

    def pack(
        self,
        waiting: Sequence[Version],
        names: Mapping[int, bytes],
        progress: Progress | None,
        cancel: threading.Event | None,
    ) -> bool:
        """Try to store versions from their hot files. Return False if one is lost or unreadable."""
        from ckptfs.data.write import Source

        sources = {
            v.id: Source(v.id, v.hot, self._store.hot_files.path(v.hot or 0), v.size, names[v.id])
            for v in waiting
        }
        step = counting(progress, sum(v.size for v in waiting))
        failures = self.packer().pack(sources.values(), step, cancel)
        if new := failures.keys() - unreadable(self._catalog).keys() if failures else None:
            failures = {version: error for version, error in failures.items() if version not in new}
            failures |= self.packer().pack([sources[version] for version in new], None, cancel)
        with self._catalog.write() if failures else nullcontext():
            still = [v.id for v in self._catalog.versions.among(failures) if v.hot == sources[v.id].hot]
            lost = [version for version in still if isinstance(failures[version], Damaged)]
            for version in lost:
                log.error("%s is lost: %s", show(names[version]), failures[version])
                self._catalog.versions.update(version, damaged=1)
                message = f"{show(names[version])} was lost before it was uploaded."
                self._catalog.nodes.note_loss(message, [names[version]])
            if causes := {version: str(failures[version]) for version in still if version not in lost}:
                hold_back(self._catalog, causes)
        return not still
