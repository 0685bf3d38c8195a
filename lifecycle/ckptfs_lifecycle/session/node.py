"""This store's role among the nodes that write to a volume: the only one, or one of a cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptfs.errors import CkptfsError
from ckptfs.progress import Notify
from ckptfs.store.store import Store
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

    def leads(self, among: int = 1) -> bool:
        return self._member.rank in range(among)

    def stop(self, *, drained: bool) -> None:
        self._member.stop()
        join.leave(self._store)


def node_of(store: Store) -> Node:
    return ClusterNode(store) if store.catalog.shared else Node(store)
