"""The commands `prefetch` and `evict`, which make the files under a path hot or cold."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from ckptfs.catalog.catalog import Catalog
from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.model import Version, show, within
from ckptfs.progress import Progress, counting
from ckptfs.store.confirm import confirm_packs
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, primary
from ckptfs.store.store import Store
from ckptfs.text.units import format_size
from ckptfs_lifecycle.checkpoints.finding import no_such_path
from ckptfs_lifecycle.hot_tier.tier import HotTier


def _versions(catalog: Catalog, path: bytes) -> dict[Version, bytes]:
    with catalog.read():
        top = catalog.tree.resolve(path)
        if top is None:
            raise no_such_path(path)
        return {catalog.versions[i.version]: name for name, i in catalog.tree.walk(top, path) if i.version}


def evict(store: Store, path: bytes) -> tuple[int, list[bytes]]:
    """Drop the hot files under `path`. Return the bytes freed, and the files that are open or not durable."""
    catalog, freed, kept = store.catalog, 0, []
    shown = _versions(store.catalog, path)
    with suppress(Unreachable):  # Room may be needed in an outage, and the last commit showed the packs.
        confirm_packs(store, primary(store, retry_timeout=SHORT_RETRY_TIMEOUT), again=True)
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


def footprint(catalog: Catalog, versions: Iterable[Version]) -> int:
    """Return the disk space that these versions take when hot. Holes take none."""
    return sum(catalog.chunks.covered(v.id) if v.stored else v.size for v in versions)


def cold(versions: Mapping[Version, bytes]) -> dict[Version, bytes]:
    return {v: name for v, name in versions.items() if v.stored and v.size and not v.complete}


def prefetch(store: Store, path: bytes, progress: Progress | None = None) -> int:
    """Fetch the cold files under `path`, and return their size."""
    tier, versions = HotTier(store), _versions(store.catalog, path)
    if not (wanted := cold(versions)):
        return 0
    size, capacity = footprint(store.catalog, versions), tier.capacity()
    if size > capacity:
        raise CkptfsError(
            f"{show(path)} takes {format_size(size)}, and the hot tier can hold {format_size(capacity)}. "
            "Prefetch a part of it, or just read it: that needs no prefetch."
        )
    tier.make_room(footprint(store.catalog, wanted), keep={version.id for version in versions})
    fetch(store, wanted, progress)
    return sum(version.size for version in wanted)


def fetch(store: Store, versions: Mapping[Version, bytes], progress: Progress | None = None) -> None:
    """Fetch each version into a new hot file, which it gets only if it was not opened meanwhile."""
    from ckptfs.store.fetcher import Fetcher

    catalog, hots = store.catalog, []
    try:
        with Fetcher(store, counting(progress, sum(version.size for version in versions))) as fetcher:
            for version, name in versions.items():
                hots.append(store.hot_files.new(complete=False))
                digest = catalog.chunks.digest(version.id, version.size)
                attach = partial(_attach, catalog, version, digest, hots[-1])
                fd = os.open(store.hot_files.path(hots[-1]), os.O_WRONLY)
                try:
                    fetcher.fetch(version, name, fd, attach)
                finally:
                    os.close(fd)
            fetcher.finish()
            fetcher.raise_if_damaged()
    finally:
        for hot in hots:
            catalog.versions.drop_hot_if_unused(hot)
        store.collect_garbage()


def _attach(catalog: Catalog, version: Version, digest: bytes, hot: int) -> None:
    versions = catalog.versions
    with catalog.write():
        now = versions.find(version.id)
        if not now or now.complete or catalog.chunks.digest(now.id, now.size) != digest:
            return
        if (now.hot is None or versions.evict(now.hot)) and versions.use_hot(hot, complete=True):
            versions.update(version.id, hot=hot)
