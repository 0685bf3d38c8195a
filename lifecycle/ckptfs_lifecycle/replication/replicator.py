"""Keeps the replicas up to date with the primary. The catalog records how far each has got."""

import logging
import math
import os
import threading
import time
import zlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.events import Topic
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import EPOCH, FENCED, RECORDING, REPLICAS, REPLICAS_WANTED, SWEPT_AT
from ckptfs.errors import Cancelled, CkptfsError, Fenced, Unreachable
from ckptfs.progress import Notify
from ckptfs.remote import Denied, RemoteSpec, open_remote
from ckptfs.store.deadlines import Deadline, how_to_finish
from ckptfs.store.remotes import RETRY_TIMEOUT
from ckptfs.store.store import Store

if TYPE_CHECKING:
    from ckptfs_lifecycle.replication.copier import Copier

log = logging.getLogger(__name__)
RETRY_SECONDS = 2.0
REFUSED_SECONDS = 60.0
"""The pause after a failure that is not an outage. A new snapshot, or somebody who waits, cuts it short."""


class Standing(NamedTuple):
    snapshot: str | None = None
    """The last snapshot that the replica is known to have whole."""
    swept_at: object = None
    """The time of the last gc whose deletes have been applied to the replica."""
    behind_since: float | None = None
    error: str | None = None
    failed_for: int = 0
    """The ticket of the last `drain` for which an attempt failed."""


def standing(catalog: Catalog, url: str) -> Standing:
    return Standing(*(catalog.get(REPLICAS) or {}).get(url, ()))


def _note(catalog: Catalog, url: str, **fields: Any) -> None:
    with catalog.write() as tx:
        tx.set(REPLICAS, (tx.get(REPLICAS) or {}) | {url: standing(catalog, url)._replace(**fields)})


def _goal(catalog: Catalog) -> tuple[str | None, object]:
    with catalog.read() as tx:
        snapshot = last_snapshot(catalog)
        return snapshot and snapshot.key, tx.get(SWEPT_AT)


class Replicator:
    def __init__(self, store: Store, spec: RemoteSpec, cancel: threading.Event | None = None) -> None:
        self._store, self._catalog, self._spec = store, store.catalog, spec
        self._cancel = cancel or threading.Event()
        self._copier: Copier | None = None
        self._tried: object = None
        self._retry_at = 0.0

    def catch_up(self) -> None:
        """Copy the last snapshot, if the replica lacks it. Failures go to `lags`, and stop nothing else."""
        catalog, url = self._catalog, self._spec.url
        with catalog.read() as tx:
            goal, now, drain = _goal(catalog), standing(catalog, url), tx.get(REPLICAS_WANTED)
            if now[:2] == goal or tx.get(FENCED) or tx.get(EPOCH) is None:
                return
        if self._tried == (goal, drain) and time.monotonic() < self._retry_at:
            return
        try:
            with catalog.lock(Lock.REPLICA, part=f"{zlib.crc32(os.fsencode(url)):08x}"):
                self._advance(now, goal[1])
        except Cancelled:
            return
        except (CkptfsError, OSError) as error:
            self._tried = goal, drain
            if self._copier:
                self._copier.forget()
            pause = RETRY_SECONDS if isinstance(error, Unreachable) else REFUSED_SECONDS
            self._retry_at = time.monotonic() + (math.inf if isinstance(error, Fenced) else pause)
            if str(error) != now.error and self._store.is_mounted:
                log.warning("The replica %s is behind. %s", url, error)
            with suppress(OSError):
                _note(catalog, url, error=str(error), failed_for=drain)

    def _advance(self, now: Standing, swept_at: object) -> None:
        from ckptfs_lifecycle.replication.copier import Copier, Superseded, current_goal

        catalog, url, started = self._catalog, self._spec.url, time.time()
        if (goal := current_goal(self._store, self._cancel)) is None:
            return
        if now.snapshot != goal.snapshot.key and now.behind_since is None:
            _note(catalog, url, behind_since=goal.snapshot.time)
        # Once it has had a snapshot, an absent directory is a disk that is not mounted.
        if self._spec.is_directory and not now.snapshot:
            open_remote(self._spec, create=True)
        self._copier = self._copier or Copier(self._store, self._spec, self._cancel)
        try:
            self._copier.copy(goal)
        except Superseded:
            return
        with catalog.write():
            level = _goal(catalog)[0] == goal.snapshot.key
            _note(
                catalog, url, snapshot=goal.snapshot.key, behind_since=None if level else started, error=None
            )
        if now.swept_at != swept_at:
            try:
                self._copier.sweep(goal, catalog.get(EPOCH) or 0)
            except Denied as error:  # Object Lock, say. The next gc tries again.
                _note(catalog, url, error=str(error))
            _note(catalog, url, swept_at=swept_at)


def lags(store: Store) -> list[dict[str, Any]]:
    """Return each replica's `url`, `lag` in seconds (None before its first snapshot), and `error`."""
    last, found = last_snapshot(store.catalog), []
    for spec in store.specs_in_use()[1:]:
        now, lag = standing(store.catalog, spec.url), None
        if last and now.snapshot:
            behind = max(1, math.ceil(time.time() - (now.behind_since or last.time)))
            lag = 0 if now.snapshot == last.key else behind
        found.append({"url": spec.url, "lag": lag, "error": now.error})
    return found


def drain(store: Store, deadline: Deadline, tell: Notify) -> bool:
    """Bring the replicas up to the last snapshot, through the mover if there is one. Return whether all are.

    It gives up on a replica once a fresh attempt has failed, so a dead one does not use up the timeout.
    """
    catalog, specs = store.catalog, store.specs_in_use()[1:]
    if not specs:
        return True
    with catalog.write() as tx:
        tx.set(REPLICAS_WANTED, ticket := tx.next_id())
    (snapshot, swept_at), over = _goal(catalog), threading.Event()

    def has_snapshot(spec: RemoteSpec) -> bool:
        return (standing(catalog, spec.url).snapshot or "") >= (snapshot or "")

    def is_settled(spec: RemoteSpec) -> bool:
        now = standing(catalog, spec.url)
        return now.failed_for >= ticket or (
            has_snapshot(spec) and now.swept_at in (swept_at, _goal(catalog)[1])
        )

    def work(spec: RemoteSpec) -> None:
        replicator = Replicator(store, spec, over)
        while not (is_settled(spec) or catalog.get(RECORDING) or over.wait(0.01)):
            replicator.catch_up()

    own = () if store.is_mounted else specs
    threads = [threading.Thread(target=work, args=(spec,), daemon=True) for spec in own]
    for thread in threads:
        thread.start()
    try:
        with catalog.events.subscribe(Topic.REPLICATED, Topic.FENCED) as wait:
            while not all(map(is_settled, specs)) and not deadline.passed() and not catalog.get(FENCED):
                if not (store.is_mounted or any(thread.is_alive() for thread in threads)):
                    break
                wait(deadline.next_check())
    finally:
        over.set()
        for thread in threads:
            thread.join(RETRY_TIMEOUT)  # A dead NFS server would hold it for ever.
    behind = [spec.url for spec in specs if not has_snapshot(spec)]
    for url in behind:
        cause = standing(catalog, url).error or "It needs more time."
        tell(f"The replica {url} is not up to date. {cause} {how_to_finish(store)}")
    return not behind
