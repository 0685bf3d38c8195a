"""The mover process: it publishes, renews the lease, and syncs sealed files to the local disk.

In a cluster every mover uploads. The oldest is the leader, which alone publishes, prunes and replicates.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ckptfs.catalog import events
from ckptfs.catalog.events import Topic
from ckptfs.catalog.state import (
    ERROR,
    HURRY,
    MAINTAINED_AT,
    PROGRESS,
    SYNC_DONE,
    SYNC_WANTED,
    Key,
)
from ckptfs.errors import Cancelled, CkptfsError, DeclaredDead, Held
from ckptfs.linux.priority import give_way
from ckptfs.linux.supervisor import Supervisor
from ckptfs.store import unreadable
from ckptfs.store.store import Store
from ckptfs_lifecycle.hot_tier.surplus import Surplus
from ckptfs_lifecycle.hot_tier.tier import HotTier
from ckptfs_lifecycle.monitor.monitor import Monitor
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.replication.replicator import Replicator
from ckptfs_lifecycle.retention import rotated
from ckptfs_lifecycle.retention.maintenance import maintain
from ckptfs_lifecycle.retention.pin_requests import PinRequests
from ckptfs_lifecycle.service import process
from ckptfs_lifecycle.service.config import ConfigWatcher, VolumeWatcher
from ckptfs_lifecycle.session import index_loading
from ckptfs_lifecycle.session.follower import Follower
from ckptfs_lifecycle.session.node import node_of

log = logging.getLogger(__name__)
NICENESS = 10
QUIET_SECONDS = 0.25
"""Publishing waits until nothing has changed for this long, but for no longer than MAX_DELAY_SECONDS."""
MAX_DELAY_SECONDS = 2.0
_QUIET_POLL_SECONDS = 0.025
"""How often the mover looks meanwhile. Events cannot show the last change, because they are throttled."""
_FOLLOWER_SECONDS = 0.25
"""How often a node that does not lead checks whether it now does. That costs no request."""
RETRY_SECONDS = 2.0
_TRIM_SECONDS = 3600.0
_TIDY_SECONDS = 5.0


class Mover:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._config = ConfigWatcher(store)
        self._publisher: Publisher | None = None
        self._creating = threading.Lock()
        self._cancel = threading.Event()
        self._surplus = Surplus(store)
        self._published = 0
        self._logs_at = time.monotonic()
        self._progress_at = 0.0
        self._node = node_of(store)
        self._loops = Supervisor(
            "mover",
            retry_seconds=RETRY_SECONDS,
            on_error=lambda error: self._try_set(ERROR, str(error)),
            on_recovery=self._clear_error,
        )

    def leads(self) -> bool:
        return self._node.leads()

    def start(self) -> None:
        store, pace = self._store, self._node.chore_seconds
        self._node.start()
        self._every(lambda: pace, self._config.refresh)
        self._every(lambda: pace, self._housekeeping)
        self._every(lambda: pace, HotTier(store).maintain)
        self._every(lambda: _TIDY_SECONDS, self._tidy)
        if store.settings.read_only:
            self._every(lambda: store.settings.follow_interval, Follower(store).follow)
        else:
            for spec in store.remote_specs()[1:]:
                self._as_leader(0, partial(self._replicate, Replicator(store, spec)))
            self._as_leader(store.settings.follow_interval, VolumeWatcher(store).look)
            self._as_leader(store.settings.follow_interval, PinRequests(store).answer)
            self._as_leader(0.5, self._maintain)
            self._as_leader(_TRIM_SECONDS, self._catalog.jobs.trim)
            self._every(lambda: self._store.settings.lease_time / 3, self._renew)
            self._every(lambda: pace, self._sync_locally)
            self._as_leader(0, self._publish)
            self._loops.repeat(
                index_loading.IndexLoading(store, self.leads).step, delay=index_loading.DELAY_SECONDS
            )

    def stop(self, *, drained: bool) -> None:
        self._node.stop(drained=drained)

    def _as_leader(self, pause: float, work: Callable[[], object]) -> None:
        """Repeat `work` in the background whenever this node leads."""
        self._every(lambda: pause if self.leads() else _FOLLOWER_SECONDS, lambda: self.leads() and work())

    def _renew(self) -> None:
        if self._node.leads(among=2):  # The next in line renews too, so that the lease outlives a leader.
            lease = self.publisher().lease
            lease.seconds = self._store.settings.lease_time  # config.toml may have changed it.
            lease.renew()

    def _every(self, pause: Callable[[], float], work: Callable[[], object]) -> None:
        """Repeat `work` in the background, until this node is fenced or declared dead."""

        def step() -> float | None:
            try:
                work()
            except DeclaredDead:
                return None
            except Held as error:
                try:
                    self._node.session.fence(error)
                except (OSError, CkptfsError):  # The disk may be full, or the catalog unreachable.
                    return RETRY_SECONDS
                log.error("%s", error)
                return None
            return pause()

        self._loops.repeat(step)

    def _clear_error(self) -> None:
        if not self.leads():  # A leader's next snapshot clears it.
            self._try_set(ERROR, None)

    def _try_set(self, key: Key[Any], value: object) -> None:
        with suppress(OSError, CkptfsError):  # The disk may be full, or the catalog unreachable.
            self._catalog.set(key, value)

    def publisher(self) -> Publisher:
        lease = self._node.session.lease(claim_late=True)
        with self._creating:
            self._publisher = self._publisher or Publisher(self._store, lease)
            return self._publisher

    def _housekeeping(self) -> None:
        self._store.refresh_settings()
        self._catalog.keep_ballast()
        if self._catalog.get(HURRY):
            self._catalog.set(HURRY, None)
            self._cancel.set()
            self._node.hurry()

    def _tidy(self) -> None:
        """With no `hot_size`, evict what can be spared, and drop or upload saves that were rotated away."""
        settings = self._store.settings
        if "hot_size" not in settings.given:
            crowded = self._surplus.evict()
            if not (settings.read_only or self._config.problem or self._store.volume_settings.problem):
                rotated.settle(self._store, crowded=crowded)

    def _maintain(self) -> None:
        """Prune and run gc on schedule. While config.toml is invalid the policy is in doubt, so only gc."""
        interval, last = self._store.settings.maintenance_interval, self._catalog.get(MAINTAINED_AT)
        if last is None or (interval and abs(time.time() - last) >= interval):
            self._catalog.set(MAINTAINED_AT, time.time())
            if last is not None:
                maintain(
                    self._store, self.publisher(), prune=self._config.problem is None, cancel=self._cancel
                )

    def _sync_locally(self) -> None:
        """Sync to the local disk the files that have waited a second for their upload.

        Most frameworks never call fsync.
        """
        waiting = self._catalog.versions.unsynced(time.time() - 1)
        for version in waiting:
            self._store.hot_files.sync_version(version)
        if waiting:
            self._catalog.sync()

    def _await_work(self) -> tuple[int, bool] | None:
        """Wait until a snapshot is due. Return the sync that it must satisfy, or 0, and whether logs are due.

        Return None as soon as this node does not lead.
        """
        catalog, first, seen, seen_at = self._catalog, None, 0, 0.0
        poll = events.CHANGE_EVENT_SECONDS  # A change just after the last snapshot may have sent no event.
        with catalog.events.subscribe(Topic.NAMES_CHANGED, Topic.SYNC_WANTED) as wait:
            while self.leads():
                now = time.monotonic()
                with catalog.read() as tx:
                    wanted, done = tx.get(SYNC_WANTED), tx.get(SYNC_DONE)
                    newest = catalog.changes.newest(urgent=True)
                until_logs = self._logs_at + self._store.settings.capture_interval - now
                if wanted > done or until_logs < 0:
                    self._logs_at = now
                    return wanted * (wanted > done), True
                if newest > self._published:
                    first, poll = first or now, _QUIET_POLL_SECONDS
                    seen, seen_at = newest, seen_at if newest == seen else now
                    if now - seen_at > QUIET_SECONDS or now - first > MAX_DELAY_SECONDS:
                        return 0, False
                wait(min(poll, max(until_logs, _QUIET_POLL_SECONDS)))
                poll = events.POLL_SECONDS
        return None

    def _replicate(self, replicator: Replicator) -> None:
        with self._catalog.events.subscribe(Topic.REPLICAS_DUE) as wait:
            replicator.catch_up()
            wait(events.POLL_SECONDS)

    def _publish(self) -> None:
        if (due := self._await_work()) is None:
            return
        ticket, logs = due
        publisher, newest_first = self.publisher(), True
        while True:
            self._cancel.clear()
            with self._catalog.read(exact=True) as tx:
                seen = tx.last_id()
            try:
                whole = publisher.publish(
                    newest_first=newest_first,
                    logs=logs,
                    retry=logs and newest_first,
                    progress=self._progress,
                    cancel=self._cancel,
                )
            except Cancelled:
                newest_first = True
                continue
            self._published = seen
            if whole or not ticket:
                break
            newest_first = False  # A sync must end, however fast new checkpoints come.
        with self._catalog.write() as tx:
            tx.set(PROGRESS, None)
            tx.set(ERROR, unreadable.problem(self._catalog))
            if ticket > tx.get(SYNC_DONE):
                tx.set(SYNC_DONE, ticket)

    def _progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._progress_at > 0.2:
            self._progress_at = time.monotonic()
            self._try_set(PROGRESS, [done, total])


def main() -> None:
    store, _ = process.start("mover")
    give_way(NICENESS)
    mover = Mover(store)
    monitor = Monitor(store, mover.leads)
    mover.start()
    monitor.start()
    drained = os.read(sys.stdin.fileno(), 1) == process.RELEASE
    monitor.stop()
    mover.stop(drained=drained)  # Last: a thread that outlived the lease could renew it, or claim it anew.
    os._exit(0)


if __name__ == "__main__":
    main()
