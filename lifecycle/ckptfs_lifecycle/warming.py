"""`prefetch` and `evict`: making files hot or cold by name."""

import os
from functools import partial

from ckptfs.errors import UsageError
from ckptfs.model import Version, show, within
from ckptfs.store import Store
from ckptfs_lifecycle.hot_tier import HotTier
from ckptfs_lifecycle.publishing.publisher import Progress, counting


def _versions(store: Store, path: bytes) -> dict[Version, bytes]:
    catalog = store.catalog
    with catalog.read():
        top = catalog.tree.resolve(path)
        if top is None:
            raise UsageError(f"There is no {show(path)} in this volume. `ckptfs ls` lists its checkpoints.")
        return {catalog.versions[i.version]: name for name, i in catalog.tree.walk(top, path) if i.version}


def evict(store: Store, path: bytes) -> tuple[int, list[bytes]]:
    """Drop the hot files under `path`. Return the bytes freed, and the files that are open or not durable."""
    catalog, freed, kept = store.catalog, 0, []
    shown = _versions(store, path)
    hidden = [g for g in catalog.generations.under() if not g.visible and within(g.path, path)]
    others = [
        found for g in hidden for each in g.versions().values() if (found := catalog.versions.find(each))
    ]
    for version in [*shown, *others]:
        if version.hot and catalog.versions.evict(version.hot):
            freed += version.size
        elif version.hot and version in shown and (now := catalog.versions.find(version.id)) and now.hot:
            kept.append(shown[version])
    store.collect_garbage()
    return freed, kept


def prefetch(store: Store, path: bytes, progress: Progress | None = None) -> int:
    """Fetch the cold files under `path`, and return their size.

    Each goes into a hot file of our own, which the version gets only if nobody has opened it meanwhile.
    """
    from ckptfs_lifecycle.fetching import Fetcher

    catalog, tier, hots = store.catalog, HotTier(store), []
    cold = {
        version: name
        for version, name in _versions(store, path).items()
        if version.stored and not version.complete
    }
    total = sum(version.size for version in cold)

    def attach(version: Version, hot: int) -> None:
        with catalog.write():
            now = catalog.versions.find(version.id)
            if now and now.hot and not now.complete:
                catalog.versions.evict(now.hot)
                now = catalog.versions.find(version.id)
            if now and now.hot is None and catalog.versions.use_hot(hot, complete=True):
                catalog.versions.update(version.id, hot=hot)

    try:
        with Fetcher(store, counting(progress, total)) as fetcher:
            for version, name in cold.items():
                tier.make_room(version.size)
                hots.append(store.new_hot(complete=False))
                fd = os.open(store.hot_path(hots[-1]), os.O_WRONLY)
                try:
                    fetcher.fetch(version, name, fd, partial(attach, version, hots[-1]))
                finally:
                    os.close(fd)
            fetcher.finish()
            fetcher.raise_if_damaged()
    finally:
        for hot in hots:
            catalog.versions.drop_hot_if_unused(hot)
        store.collect_garbage()
    return total
