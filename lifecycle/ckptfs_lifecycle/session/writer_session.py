"""Becoming the volume's one writer, and ceasing to be it.

    READER --claim--> CLAIMING --> WRITER --release--> RELEASED
      ^  |               |         ^  |
      |  +----resume-----|---------+  +--another writer takes over--> FENCED
      +--the claim fails-+

One process claims the lease and records its epoch in the catalog. The mover, commands beside the mount and
the other nodes of a cluster each resume that epoch in a session of their own.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum, auto

from ckptfs.catalog.load import loader
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import ATTEMPTED, EPOCH, FENCED, WROTE
from ckptfs.errors import CkptfsError, Damaged, Fenced, Held, Unreachable
from ckptfs.progress import Notify
from ckptfs.repository import records, roles
from ckptfs.repository.keys import epoch_in, snapshot_key
from ckptfs.repository.lease import Lease, claim, renewed
from ckptfs.repository.repository import Repository
from ckptfs.store.confirm import confirm_packs
from ckptfs.store.epoch import recorded_lease
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import fetch_settings, require_known_encryption
from ckptfs_lifecycle.publish.change_set import ChangeSet
from ckptfs_lifecycle.publish.commit import commit
from ckptfs_lifecycle.replication.promotion import claim_as_set, promote
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.upgrade import upgrade

log = logging.getLogger(__name__)


class SessionState(Enum):
    READER = auto()
    """The session may not write, but it may claim the lease or resume a recorded epoch."""
    CLAIMING = auto()
    """The session is taking the lease, and checking the catalog against the remote."""
    WRITER = auto()
    FENCED = auto()
    """Another writer has taken over. The store can write again only after it is unmounted."""
    RELEASED = auto()
    """The lease was given back, so the next writer need not wait for it to expire."""


class WriterSession:
    """One process's right to write to the volume."""

    def __init__(self, store: Store) -> None:
        self._store, self._catalog = store, store.catalog
        self._lease: Lease | None = None
        self._resuming = threading.Lock()
        self.state = SessionState.READER

    def claim(
        self, tell: Notify, *, create: bool = False, wait: bool = False, repairing: bool = False
    ) -> None:
        """Take the lease, and adopt what earlier writers published. The store must not be mounted.

        With `wait`, wait for an unreleased lease to expire. Raises IsReplica for a replica that may not be
        promoted.
        """
        with attach.open_primary(self._store, tell, create=create) as repository:
            self._become_writer(
                lambda: self._take_lease(repository, tell, wait=wait),
                lambda: attach.catch_up(self._store, repository, tell, repairing=repairing),
                tell,
            )

    def _claim_late(self) -> None:
        """Take the lease for a mount that began during an outage.

        A live mount cannot adopt another writer's snapshot, so it is fenced if there is one.
        """
        store = self._store
        repository = attach.require_volume(store, primary(store), lambda _: None)
        overtaken = Fenced(
            f"Another node has written to {repository.url} since this store did. "
            "Unmount; the next mount sets aside what was not published."
        )

        def check_remote() -> None:
            if attach.newer_snapshot(store, repository) or loader.to_load_again(store.catalog):
                raise overtaken
            confirm_packs(store, repository, again=True)

        if attach.newer_snapshot(store, repository) or roles.replica_role(repository):
            raise overtaken
        fetch_settings(store, repository)
        try:
            attach.require_not_older(store, repository)
        except Damaged:  # Saves go on meanwhile, and must not evict what only this store now has.
            confirm_packs(store, repository, again=True)
            raise
        self._become_writer(
            lambda: claim(repository, store.id, store.settings.lease_time, wait=lambda _: None),
            check_remote,
            log.warning,
        )

    def _become_writer(
        self, take_lease: Callable[[], Lease], check_remote: Callable[[], None], tell: Notify
    ) -> None:
        """Take the lease, check the remote now that no other writer can change it, and only then write."""
        self.state = SessionState.CLAIMING
        try:
            self._lease = take_lease()
            with renewed(self._lease):
                check_remote()
                require_known_encryption(self._store)
                upgrade(self._lease, tell)
                self._begin_epoch(self._lease)
        except BaseException:
            self.state = SessionState.READER
            raise
        self.state = SessionState.WRITER

    def _take_lease(self, repository: Repository, tell: Notify, *, wait: bool) -> Lease:
        store, seconds = self._store, self._store.settings.lease_time
        if role := roles.replica_role(repository):
            repository.stop_looking_ahead()
            lease = promote(store, repository, role, tell, wait=wait)
        else:
            lease = claim_as_set(store, repository, tell, wait=wait)
            # If epochs/ was lost, this writer's snapshots would sort before the existing ones.
            if (used := epoch_in(repository.newest_snapshot() or "")) >= lease.epoch:
                Lease(repository, store.id, used, seconds).release()
                lease = claim(repository, store.id, seconds)
        attach.remember_remotes(store)
        return lease

    def _begin_epoch(self, lease: Lease) -> None:
        """Record the epoch. From here on, a late snapshot of a fenced writer is older than this writer's."""
        catalog = self._catalog
        with catalog.write() as tx:
            tx.set(EPOCH, lease.epoch)
            tx.set(ATTEMPTED, snapshot_key(lease.epoch, 0))
            tx.set(WROTE, True)
        catalog.sync()
        if (last := loader.last_snapshot(catalog)) is None:
            root = catalog.tree.resolve(b"")
            assert root is not None
            root_only = ChangeSet(records={records.path_key(b""): records.encode_entry(root.entry())})
            commit(catalog, lease, root_only)
        elif lease.epoch - epoch_in(last.key) >= roles.PROMOTION_GAP:  # Outrank the old primary's writer.
            commit(catalog, lease, ChangeSet(), compact=True)

    def resume(self) -> bool:
        """Go on with the epoch that the catalog records, and return whether there is one."""
        if lease := recorded_lease(self._store):
            self._lease, self.state = lease, SessionState.WRITER
        return lease is not None

    def lease(self, *, claim_late: bool = False) -> Lease:
        """Return the lease to write with. Raises Fenced if any process has found the writer fenced.

        A mount that began during an outage has no epoch yet. Only its mover passes `claim_late`, to get one.
        """
        with self._resuming:
            if reason := self._catalog.get(FENCED):
                self.state = SessionState.FENCED
                raise Fenced(reason)
            if self.state is SessionState.READER:
                with self._catalog.lock(Lock.ATTACH) if claim_late else nullcontext():
                    if not self.resume() and claim_late:
                        self._claim_late()
            if self._lease is None or self.state is SessionState.READER:
                url = self._store.remote_specs()[0].url
                raise Unreachable(f"The mount has not yet reached {url}. Try again later.")
            return self._lease

    def renewing(self) -> AbstractContextManager[None]:
        """Renew the lease in the background for the length of a block, if this session is the writer."""
        return renewed(self._lease) if self._lease and self.state is SessionState.WRITER else nullcontext()

    def fence(self, cause: Held) -> None:
        """Record that another writer has the lease, so that every process of this store stops writing."""
        self._catalog.set(FENCED, str(cause))
        self.state = SessionState.FENCED

    def release(self) -> None:
        """Give back the lease, even one from a claim that failed. If that fails too, the lease expires."""
        if self._lease and self.state not in (SessionState.FENCED, SessionState.RELEASED):
            with suppress(CkptfsError):
                self._lease.release()
                self.state = SessionState.RELEASED
