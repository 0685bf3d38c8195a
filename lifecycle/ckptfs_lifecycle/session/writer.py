"""Writing to the volume from a command, with or without a mount running."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ckptfs.catalog.db import retrying
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import MOUNT
from ckptfs.errors import Cancelled, UsageError
from ckptfs.progress import Notify, Progress
from ckptfs.store import plain
from ckptfs.store.deadlines import Deadline, Timeout, alarm, as_deadline, for_drain
from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.publish.scope import Scope
from ckptfs_lifecycle.publish.sync import Synced
from ckptfs_lifecycle.replication import replicator
from ckptfs_lifecycle.session.node import node_of
from ckptfs_lifecycle.session.recovery import recover
from ckptfs_lifecycle.session.writer_session import WriterSession


@contextmanager
def exclusive_use(store: Store, tell: Notify) -> Iterator[int | None]:
    """Wait for exclusive use of the store, recover it, and yield the lock's descriptor.

    Yield None instead as soon as the store is mounted.
    """
    started, told = time.monotonic(), False
    with ExitStack() as stack:
        lock = None
        while lock is None and not store.is_mounted:
            try:
                lock = stack.enter_context(store.lock(Lock.OWNER, wait=False))
            except BlockingIOError:
                if not told and time.monotonic() - started > 2:
                    tell(f"Waiting for another ckptfs command to finish with {store.path}.")
                    told = True
                time.sleep(0.02)
        if lock is not None:
            store.keyring.check()
            retrying(lambda: recover(store, tell))
        yield lock


def warn_of_inner_remotes(store: Store, tell: Notify) -> None:
    """Warn of each remote that is inside the store.

    A relative path in config.toml starts at the store, and may be a bucket with `s3://` forgotten.
    """
    for spec in store.settings.remotes:
        if Path(spec.url).is_relative_to(store.path):
            tell(
                f"The remote {spec.url} is inside the store on this machine, and will not survive the node. "
                "For a bucket, start it with s3://, gs:// or az://."
            )


class Writer:
    """What a command writes through. `session` is None beside a mount, whose mover then publishes."""

    def __init__(self, store: Store, session: WriterSession | None) -> None:
        self.store = store
        self._own_session = session
        self._deadline: Deadline | None = None

    def publisher(self) -> Publisher:
        """Return a publisher for work that needs the remote. Beside a mount it shares the mount's epoch."""
        return Publisher(self.store, (self._own_session or WriterSession(self.store)).lease())

    def publish_soon(self) -> None:
        """Publish what a command has changed, unless a mover will."""
        if self._own_session:
            self.sync()

    def sync(
        self, timeout: Timeout = None, progress: Progress | None = None, *, own_runs: bool = False
    ) -> Synced:
        """Return once every file closed so far is durable, which means in the primary.

        With `own_runs`, a mounted node of a cluster waits only for the runs that it wrote in.
        """
        deadline = as_deadline(timeout)
        self._deadline = None if timeout is None else deadline
        if self._own_session is None:
            sync.wait_for_mover(self.store, deadline, progress, own_runs=own_runs)
            return sync.outcome(self.store, own_runs=own_runs)

        def note(done: int, total: int) -> None:
            deadline.note(done, total)
            if progress:
                progress(done, total)

        started = self.store.catalog.last_id()
        try:
            with alarm(deadline) as late:
                publish = partial(self.publisher().publish, progress=note, cancel=late)
                if not retrying(partial(publish, newest_first=True)):
                    retrying(publish)
        except Cancelled:
            raise sync.timed_out(self.store, deadline) from None
        sync.await_own_uploads(self.store, deadline)
        sync.check_losses(self.store, started, Scope(self.store.catalog))
        return sync.outcome(self.store)

    def replicate(self, tell: Notify) -> None:
        """Wait for the replicas for the rest of the last sync's timeout, and report those still behind."""
        replicator.drain(self.store, self._deadline or for_drain(self.store), tell)


@contextmanager
def writer(
    store: Store, tell: Notify, *, create: bool = False, repairing: bool = False, moving: bool = False
) -> Iterator[Writer]:
    """Yield a Writer. Without a mount it takes the lease, which the last writer must have released.

    There is then no mover either, so the block ends by bringing the replicas up to date.

    A command that is `moving` checkpoints first lets a job's dead watcher be replaced. None could start
    while this command had the store to itself.
    """
    if moving:
        plain.await_watcher(store)
    with exclusive_use(store, tell) as lock:
        if lock is None:
            if store.catalog.get(MOUNT)["read_only"]:
                raise UsageError(
                    f"The store {store.path} is mounted read-only. Run this where the volume is written."
                )
            # Once this node is declared dead, nobody would upload its writes, and snapshots would wait.
            if store.catalog.shared:
                store.catalog.nodes.act_as_member(True)
            yield Writer(store, None)
            return
        if create and not store.catalog.shared:
            warn_of_inner_remotes(store, tell)
        node = node_of(store)
        with node.attached(tell, partial(node.session.claim, tell, create=create, repairing=repairing)):
            node.session.lease()  # A cluster that this command joins may have no lease yet.
            yield (own := Writer(store, node.session))
            own.replicate(tell)
