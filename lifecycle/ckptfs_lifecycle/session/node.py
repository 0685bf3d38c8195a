"""This store's role among the nodes that write to a volume: the only one, or one of a cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptfs.catalog.db import retrying
from ckptfs.catalog.state import OWN_LOSS
from ckptfs.errors import CkptfsError
from ckptfs.linux.supervisor import Supervisor
from ckptfs.progress import Notify
from ckptfs.store.store import Store
from ckptfs_lifecycle.cluster import hot_record
from ckptfs_lifecycle.cluster.member import Member
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.session import join
from ckptfs_lifecycle.session.writer_session import WriterSession


class Node:
    """The only node. It always leads, and the lease is its own."""

    chore_seconds = 0.5
    """The pause between two rounds of each of the mover's chores."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.session = WriterSession(store)

    @contextmanager
    def attached(
        self, tell: Notify, attach: Callable[[], object], *, staying: bool = False
    ) -> Iterator[None]:
        """Call `attach` unless another node already has, and renew the lease during the block.

        With `staying`, a mount's mover carries on after the block. Otherwise the lease is released, unless
        something is not yet durable: the next writer must not think that it has seen everything.
        """
        try:
            attach()
            with self.session.renewing():
                yield
        finally:
            if not (staying or sync.backlog(self._store)):
                self.session.release()

    def start(self) -> None:
        """Start what a mount's mover does for the other nodes."""

    def hurry(self) -> None:
        """Have this node's own uploads begin again, with the newest checkpoint."""

    def leads(self, among: int = 1) -> bool:
        """Say whether this is one of the `among` oldest mounts. The oldest publishes."""
        return True

    def stop(self, *, drained: bool) -> None:
        """End the mount's role. `drained` says that it was a writer, and that everything is durable."""
        if drained:
            with suppress(CkptfsError):
                self.session.lease(claim_late=True)
                self.session.release()


class ClusterNode(Node):
    """One of the nodes that share a catalog, and with it one lease."""

    chore_seconds = 1.5  # Each round makes requests to the catalog's server.

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._member = Member(store, mounted=True)

    @contextmanager
    def attached(
        self, tell: Notify, attach: Callable[[], object], *, staying: bool = False
    ) -> Iterator[None]:
        with join.joined(self._store, tell, attach, staying=staying):
            self._store.refresh_settings()  # Another node may have only now read them.
            self.session.resume()
            with self.session.renewing():
                yield

    def start(self) -> None:
        self._member.start()
        self._member.start_uploading()

    def hurry(self) -> None:
        self._member.uploader.cancel()

    def leads(self, among: int = 1) -> bool:
        return self._member.rank in range(among)

    def stop(self, *, drained: bool) -> None:
        self._member.stop()
        join.leave(self._store)


class PrivateClusterNode(ClusterNode):
    """A node whose catalog may not outlast the job, so that it must itself remember its hot files."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._recorder = hot_record.Recorder(store)
        self._loop = Supervisor("record", retry_seconds=10)

    @contextmanager
    def attached(
        self, tell: Notify, attach: Callable[[], object], *, staying: bool = False
    ) -> Iterator[None]:
        store = self._store
        with super().attached(tell, attach, staying=staying):
            if (loss := retrying(lambda: hot_record.reclaim(store, tell))) and not staying:
                store.catalog.set(OWN_LOSS, (store.catalog.last_id(), loss, ""))  # So that `sync` fails.
            try:
                yield
            finally:
                self._record()

    def start(self) -> None:
        super().start()
        self._loop.repeat(self._recorder.step)

    def stop(self, *, drained: bool) -> None:
        self._loop.stop(5)
        self._record()
        super().stop(drained=drained)

    def _record(self) -> None:
        with suppress(CkptfsError, OSError):  # Files that the record lacks are set aside, and not lost.
            retrying(self._recorder.record)


def node_of(store: Store) -> Node:
    if store.has_private_catalog:
        return PrivateClusterNode(store)
    return ClusterNode(store) if store.catalog.shared else Node(store)
