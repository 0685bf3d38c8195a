"""What every node does for as long as it is in the cluster: it beats, buries the dead, and uploads."""

from ckptfs.errors import DeclaredDead
from ckptfs.linux.supervisor import Supervisor
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import history
from ckptfs_lifecycle.cluster.node_failure import fail_overdue_nodes
from ckptfs_lifecycle.cluster.uploader import Uploader

_HANDOVER_SECONDS = 30.0
"""The least lease of a command: nobody beats between its end and the start of a mount's mover."""


class Member:
    def __init__(self, store: Store, *, mounted: bool) -> None:
        self._store, self._nodes, self._mounted = store, store.catalog.nodes, mounted
        self._pulse = min(1.0, store.settings.lease_time / 8)
        self.lease = max(store.settings.lease_time, 0 if mounted else _HANDOVER_SECONDS)
        self._loops = Supervisor("member", retry_seconds=self._pulse, on_error=self._stop_if_dead)
        self._had_jobs = False
        self.rank: int | None = None
        """How many live mounts are older than this one, up to 2. The oldest leads."""

    def start(self) -> None:
        self._loops.repeat(self._beat)  # The heartbeat has a thread to itself, and never waits for a lock.
        self._loops.repeat(self._watch)

    def start_uploading(self) -> None:
        self._loops.repeat(Uploader(self._store, self._loops.stopping).step)

    def stop(self) -> None:
        self._loops.stop(5)

    def _stop_if_dead(self, error: Exception) -> None:
        if isinstance(error, DeclaredDead):
            self.rank = None
            self._loops.stop(0)

    def _beat(self) -> float:
        self.rank = self._nodes.beat(self.lease, mounted=self._mounted)
        if self.rank is None:
            raise DeclaredDead()
        return self._pulse

    def _watch(self) -> float:
        fail_overdue_nodes(self._store)
        has_jobs = bool(history.live_jobs(self._store))
        if self._had_jobs and not has_jobs:  # `ckptfs run` may have been killed along with its job.
            self._nodes.mark()
        self._had_jobs = has_jobs
        return self._pulse
