"""What every node of a cluster does in the background: heartbeats, failure detection and uploads."""

from ckptfs.errors import DeclaredDead
from ckptfs.linux.supervisor import Supervisor
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import job_history
from ckptfs_lifecycle.cluster.node_failure import fail_overdue_nodes
from ckptfs_lifecycle.cluster.uploader import Uploader

_HANDOVER_SECONDS = 30.0
"""A command's shortest lease. No heartbeat is sent between `mount` ending and its mover starting."""


class Member:
    def __init__(self, store: Store, *, mounted: bool) -> None:
        self._store, self._nodes, self._mounted = store, store.catalog.nodes, mounted
        self._heartbeat_seconds = min(1.0, store.settings.lease_time / 8)
        self.lease = max(store.settings.lease_time, 0 if mounted else _HANDOVER_SECONDS)
        self._loops = Supervisor("member", retry_seconds=self._heartbeat_seconds, on_error=self._stop_if_dead)
        self.uploader = Uploader(store)
        self._had_jobs = False
        self.rank: int | None = None
        """How many live mounts are older than this one, up to 2. The oldest leads."""

    def start(self) -> None:
        self._loops.repeat(self._send_heartbeat)  # It has its own thread, and never waits for a lock.
        self._loops.repeat(self._watch_nodes_and_jobs)

    def start_uploading(self) -> None:
        self._loops.repeat(self.uploader.step)

    def stop(self) -> None:
        self._loops.stop(5)
        self.uploader.cancel()

    def _stop_if_dead(self, error: Exception) -> None:
        if isinstance(error, DeclaredDead):
            self.rank = None
            self._loops.stop(0)
            self.uploader.cancel()

    def _send_heartbeat(self) -> float:
        self.rank = self._nodes.beat(self.lease, mounted=self._mounted)
        if self.rank is None:
            raise DeclaredDead()
        return self._heartbeat_seconds

    def _watch_nodes_and_jobs(self) -> float:
        fail_overdue_nodes(self._store)
        has_jobs = bool(job_history.live_jobs(self._store))
        if self._had_jobs and not has_jobs:  # `ckptfs run` may have been killed along with its job.
            self._nodes.mark()
        self._had_jobs = has_jobs
        return self._heartbeat_seconds
