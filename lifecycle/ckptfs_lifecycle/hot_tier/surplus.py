"""Evicts the durable files that a tier with no `hot_size` can spare, since others may need the disk.

Nothing here makes a save wait, or takes what a job that is saving would resume from. Only a full disk does.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.hot import Evictable, HotIndex
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import ATTEMPTED
from ckptfs.errors import CkptfsError
from ckptfs.repository.generation import Generation, State
from ckptfs.store.confirm import confirm_packs
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, primary
from ckptfs.store.store import Store
from ckptfs.text.units import DAY, HOUR, MINUTE
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.hot_tier import eviction
from ckptfs_lifecycle.hot_tier.meter import Meter
from ckptfs_lifecycle.hot_tier.room import REMEMBERED_SAVES, Room

OLD_SECONDS = HOUR
"""A checkpoint that has successors goes cold once it has not been used for this long."""
IDLE_SECONDS = 7 * DAY
"""So do a run's newest, once no file of the run's checkpoints has been used for this long."""
_OLD_SWEEP_SECONDS = 10 * MINUTE
_RETRY_SECONDS = 30
_SMALL_BYTES = 1 << 20
"""Smaller files free little, and are the ones that are read to judge a checkpoint or are appended to."""


class Surplus:
    def __init__(self, store: Store, clock: Callable[[], float] = time.time) -> None:
        self._store, self._catalog, self._clock = store, store.catalog, clock
        self._index, self._meter = HotIndex(store.catalog), Meter(store.hot_files)
        self._swept_at = clock()
        self._last_attempt: object = None

    def evict(self) -> bool:
        """Evict what is old, and what exceeds the tier's share. Return whether it is still exceeded."""
        if abs(self._clock() - self._swept_at) >= _OLD_SWEEP_SECONDS:
            self._swept_at = self._clock()
            self._evict_old()
        if not self._over_share(self._meter.at_most()):
            return False
        if self._last_attempt != (now := (self._index.change_token(), self._clock() // _RETRY_SECONDS)):
            self._last_attempt = now
            with self._store.lock(Lock.EVICT):
                if wanted := self._over_share(self._meter.exactly()):
                    eviction.evict_from(
                        self._store.hot_files, self._meter, self._spare(), needed=0, wanted=wanted
                    )
        return bool(self._over_share(self._meter.exactly()))

    def _over_share(self, used: int) -> int:
        disk = os.statvfs(self._store.path)
        return Room(None, used, disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize).over_share

    def _large(self, files: Iterable[Evictable]) -> list[Evictable]:
        return [hot for hot in files if self._meter.size(hot.id) >= _SMALL_BYTES]

    def _spare(self) -> list[Evictable]:
        """Return what may go, in order. The runs that were saved last keep their newest."""
        catalog = self._catalog
        runs = {save.series[0] for save in self._index.recent_saves(REMEMBERED_SAVES)}
        if self._store.settings.prefetch:
            runs |= {generation.run for generation in eviction.newest_good(catalog)}
        ordinary, newest = eviction.queues(catalog, keep=set(_for_resuming(catalog, runs)))
        return self._large(ordinary + newest)

    def _evict_old(self) -> None:
        """Evict the files that have long been unused, once the remote shows that it still has the packs."""
        store, catalog = self._store, self._catalog
        if not self._old():
            return
        with suppress(CkptfsError, BlockingIOError):
            with catalog.lock(Lock.GC, wait=False):  # Or a pack that gc deletes would be taken for lost.
                repository = primary(store, retry_timeout=SHORT_RETRY_TIMEOUT)
                if repository.newest_snapshot(catalog.get(ATTEMPTED)):  # So could another writer's gc.
                    return
                confirm_packs(store, repository, again=True)
            with store.lock(Lock.EVICT):
                for hot in self._old():
                    catalog.versions.evict(hot.id)
            store.collect_garbage()

    def _old(self) -> list[Evictable]:
        catalog, now = self._catalog, self._clock()
        files = self._index.evictable()
        if not (unused := self._large(hot for hot in files if now - hot.used_at > OLD_SECONDS)):
            return []
        shown = ranking.checkpoints(catalog.generations.in_state(State.CURRENT))
        recent = {hot.version for hot in files if now - hot.used_at <= IDLE_SECONDS}
        runs = {g.run for g in shown if self._store.settings.prefetch or _versions([g]) & recent}
        old = _versions(shown).difference(_for_resuming(catalog, runs))
        return [hot for hot in unused if hot.version in old]


def _versions(generations: Iterable[Generation]) -> set[int]:
    return {version for generation in generations for version in generation.versions().values()}


def _for_resuming(catalog: Catalog, runs: Collection[bytes]) -> Iterator[int]:
    """Yield what these runs go on from: each series' newest good checkpoint, and the keyframes in use."""
    keyframes = catalog.chunks.keyframe_versions()
    for run in runs:
        every = catalog.generations.in_run(run)
        yield from _versions(every) & keyframes
        for series in ranking.in_series(g for g in every if g.state is State.CURRENT):
            yield from _versions(ranking.newest_that(partial(ranking.is_good, catalog, run=every), series))
