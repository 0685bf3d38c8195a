"""Chooses hot files to evict, and evicts them."""

import time
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.hot import Evictable, HotIndex
from ckptfs.repository.generation import Generation, State
from ckptfs.store.disposal import collect_garbage
from ckptfs.store.hot_files import HotFiles
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.hot_tier.meter import Meter

FRESH_SECONDS = 600
"""For this long a fetched file is evicted only if room is needed now, since a resuming job reopens it."""
_OPENING_SECONDS = 5
"""For this long an incomplete file is not evicted, since a download begins before its file has a handle."""


class Queues(NamedTuple):
    """The files that may be evicted, each list oldest first."""

    ordinary: list[Evictable]
    newest: list[Evictable]
    """The files of the newest checkpoints, and the keyframes in use. They are evicted last."""


def newest_good(catalog: Catalog) -> list[Generation]:
    """Return the newest good checkpoint of each run, the most recently saved first."""
    runs: dict[bytes, list[Generation]] = {}
    for generation in catalog.generations.in_state(State.CURRENT):
        runs.setdefault(generation.run, []).append(generation)
    good = partial(ranking.is_good, catalog)
    found = (g for generations in runs.values() for g in ranking.newest_that(good, generations))
    return sorted(found, key=ranking.by_time, reverse=True)


def queues(catalog: Catalog, keep: Collection[int] = ()) -> Queues:
    """Return what may be evicted, leaving out the versions in `keep`."""
    opening = time.time() - _OPENING_SECONDS
    files = [
        hot
        for hot in HotIndex(catalog).evictable()
        if hot.version not in keep and (hot.complete or hot.used_at < opening)
    ]
    if not files:
        return Queues([], [])
    newest = catalog.chunks.keyframe_versions()
    newest.update(
        version for generation in newest_good(catalog) for version in generation.versions().values()
    )
    return Queues(
        [hot for hot in files if hot.version not in newest],
        [hot for hot in files if hot.version in newest],
    )


def _is_fresh(hot: Evictable) -> bool:
    fetched = hot.id > hot.version  # A file that was written here is older than its version.
    return fetched and time.time() - hot.used_at < FRESH_SECONDS


def evict_from(hot_files: HotFiles, meter: Meter, queue: list[Evictable], *, needed: int, wanted: int) -> int:
    """Free `needed` bytes, and more up to `wanted`. Return the bytes of the fresh files that were spared.

    Those count toward `wanted`, since they can go at once when the room is really needed.
    """
    fresh = {hot.id for hot in queue if _is_fresh(hot)}
    freed, spared = 0, sum(map(meter.size, fresh))
    for hot in queue:
        if freed >= needed and freed + spared >= wanted:
            break
        size = meter.size(hot.id)
        if (freed < needed or hot.id not in fresh) and hot_files.catalog.versions.evict(hot.id):
            freed += size
            spared -= size * (hot.id in fresh)
    collect_garbage(hot_files)
    return spared
