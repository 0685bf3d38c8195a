"""What every node does for as long as it is in the cluster: it beats, buries the dead, and uploads."""

import logging
import threading
from collections.abc import Callable

from ckptfs.errors import CkptfsError, DeclaredDead
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import history
from ckptfs_lifecycle.cluster.node_failure import fail_overdue_nodes
from ckptfs_lifecycle.cluster.uploader import Uploader

log = logging.getLogger(__name__)
_HANDOVER_SECONDS = 30.0
"""The least lease of a command: nobody beats between its end and the start of a mount's mover."""


class Member:
    def __init__(self, store: Store, *, mounted: bool) -> None:
        self._store, self._nodes, self._mounted = store, store.catalog.nodes, mounted
        self._pulse = min(1.0, store.settings.lease_time / 8)
        self.lease = max(store.settings.lease_time, 0 if mounted else _HANDOVER_SECONDS)
        self._over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._had_jobs = False
        self.rank: int | None = None
        """How many live mounts are older than this one, up to 2. The oldest leads."""

    def start(self) -> None:
        self._repeat(self._beat)  # It has a thread to itself, and never waits for a lock.
        self._repeat(self._watch)

    def start_uploading(self) -> None:
        self._repeat(Uploader(self._store, self._over).step)

    def stop(self) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join(5)

    def _repeat(self, step: Callable[[], float]) -> None:
        """`step` says how long to pause after it."""

        def loop() -> None:
            pause, last = 0.0, None
            while not self._over.wait(pause):
                try:
                    pause, last = step(), None
                except Exception as error:
                    if str(error) != last:
                        log.error("%s", error, exc_info=not isinstance(error, CkptfsError | OSError))
                    if isinstance(error, DeclaredDead):
                        self.rank = None
                        self._over.set()
                    pause, last = self._pulse, str(error)

        self._threads.append(threading.Thread(target=loop, daemon=True))
        self._threads[-1].start()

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
