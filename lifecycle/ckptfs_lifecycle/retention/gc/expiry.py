"""Finds the deleted and quarantined generations whose grace time is over."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache

from ckptfs.catalog.catalog import Catalog
from ckptfs.model import lineage
from ckptfs.repository.generation import Generation, State
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.retention.weights_only import governing_run


def _has_run(catalog: Catalog, generation: Generation) -> bool:
    directory = catalog.tree.resolve(generation.run)
    return directory is not None and directory.is_dir


def abandoned(catalog: Catalog, now: float) -> list[Generation]:
    """Return the quarantined generations whose run was removed, with their grace time starting `now`."""
    return [
        replace(g, state_at=now, info=replace(g.info, pruned=True))
        for g in catalog.generations.in_state(State.QUARANTINED)
        if not g.info.pruned and not _has_run(catalog, g)
    ]


def expired(catalog: Catalog, now: float, grace: float) -> list[Generation]:
    @cache
    def last_good(run: bytes) -> set[int]:
        if governing_run(run) != run:
            return set()
        return ranking.last_good(catalog, run) | ranking.newest_on_disk(catalog, run)

    with catalog.read():
        discarded = [g for g in catalog.generations.in_state(State.QUARANTINED) if g.info.pruned]
        return [
            g
            for g in (*catalog.generations.in_state(State.DELETED), *discarded, *abandoned(catalog, now))
            if (not grace or g.state_at <= now - grace) and not g.is_kept and g.id not in last_good(g.run)
        ]


def versions_freed(catalog: Catalog, gone: Collection[Generation], kept: Iterable[int] = ()) -> set[int]:
    """Return the versions that only these generations have. Visible ones count as leaving the tree."""
    ids = {g.id for g in gone}
    leaving = {g.path for g in gone if g.visible}
    with catalog.read():
        others = {v for g in catalog.generations.under() if g.id not in ids for v in g.versions().values()}
        return {
            version
            for version in {v for g in gone for v in g.versions().values()} - others - set(kept)
            if all(not leaving.isdisjoint(lineage(path)) for path in catalog.tree.paths_of_version(version))
        }
