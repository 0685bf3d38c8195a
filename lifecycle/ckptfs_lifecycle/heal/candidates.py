"""Gather what healing needs to know of each run, without reading more than a resume would need."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import cache, partial

from ckptfs.catalog.state import SNAPSHOT, SOUND
from ckptfs.errors import NotUploaded
from ckptfs.model import Inode, lineage, show
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.guard import MAX_COMPANION
from ckptfs_lifecycle.checkpoints.losses import has_no_good_copy, missing_versions, still_unreadable
from ckptfs_lifecycle.checkpoints.nans import has_new_nans
from ckptfs_lifecycle.checkpoints.pointing import pointers_in
from ckptfs_lifecycle.heal.run import Run
from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.pointer_files import copied_pointers, follows_newest

log = logging.getLogger(__name__)


def runs(
    store: Store,
    contents: Contents,
    wanted: Callable[[bytes], bool],
    tell: Notify = log.warning,
    *,
    nans: bool = False,
    explicit: bool = False,
) -> Iterator[Run]:
    """Yield each run whose path is `wanted`, unless `contents` does not wait for a pointer that it has."""
    catalog, found = store.catalog, dict[bytes, list[Generation]]()
    damaged = {
        version.id: version
        for version in (*catalog.versions.damaged(), *catalog.versions.among(missing_versions(store)))
    }
    unread = still_unreadable(store)
    for g in ranking.in_history(catalog.generations.under()):
        if g.state is not State.FROZEN and not ranking.is_thinned(g):
            found.setdefault(g.run, []).append(g)
    checkpoints = {g.path for generations in found.values() for g in generations if g.visible}
    for path, generations in sorted(found.items()):
        directory = (
            catalog.tree.resolve(path) if wanted(path) and checkpoints.isdisjoint(lineage(path)) else None
        )
        if directory is None or not directory.is_dir:
            continue
        children = {name: inode for _, name, inode in catalog.tree.children(directory.id)}
        temporary = (inode.mtime for name, inode in children.items() if names.is_temporary(os.fsdecode(name)))
        unfit = {g.id: "it holds NaNs" for g in generations if nans and has_new_nans(catalog, g, generations)}
        affected = {g.id: [damaged[v] for v in g.versions().values() if v in damaged] for g in generations}
        unfit |= {
            g.id: FaultCode.UNREADABLE.value
            for g in generations
            if unread & {*g.versions().values()} or code_of(g.info.fault) is FaultCode.UNREADABLE
        }
        unfit |= {number: FaultCode.DAMAGED.value for number, versions in affected.items() if versions}
        lost = {number for number, versions in affected.items() if not all(v.stored for v in versions)}
        try:
            pointers = [p for p in pointers_in(store, contents, path) if follows_newest(os.fsencode(p.name))]
            small_files = _small_files(contents, generations, children)
        except NotUploaded:
            tell(f"Another node may be saving in {show(path)}, so it was left alone.")
            continue
        yield Run(
            path,
            generations,
            unfit,
            pointers,
            small_files,
            children.keys(),
            max(temporary, default=0),
            lost,
            explicit,
        )


def _small_files(
    contents: Contents, generations: list[Generation], children: dict[bytes, Inode]
) -> dict[bytes, bytes]:
    """Return the content of a run's files that may name a checkpoint, and are not known as pointers."""
    small = {
        *(name for g in generations for name in g.evidence.companions),
        *map(os.fsencode, copied_pointers()),
    }
    return {
        name: contents.read(inode.version, 0, inode.size)
        for name in small & children.keys()
        if (inode := children[name]).version and inode.size <= MAX_COMPANION and not inode.is_being_written
    }


def with_losses(store: Store, run: Run, *, record: bool) -> Run:
    """Add to what is unfit the checkpoints that need a chunk of which there is no good copy."""
    lost = _lost_versions(store, run)
    for version in lost if record else ():
        store.catalog.versions.update(version, damaged=1)
    affected = {
        g.id: FaultCode.DAMAGED.value for g in run.generations if lost and lost & {*g.versions().values()}
    }
    return run._replace(unfit={**run.unfit, **affected})


def _lost_versions(store: Store, run: Run) -> set[int]:
    """Return the versions with no good copy, among the checkpoints that a resume could pick.

    Those are the ones that a pointer names, and each series from its newest back to the first sound one.
    """
    lost, is_lost = set[int](), cache(partial(has_no_good_copy, store))

    def is_sound(generation: Generation) -> bool:
        if generation.id in run.unfit or not generation.whole:
            return False
        found = set(filter(is_lost, suspects(store, generation)))
        lost.update(found)
        return not found

    for series in ranking.in_series(run.generations):
        for order in (ranking.by_step, ranking.by_time):
            for generation in sorted(series, key=order, reverse=True):
                if is_sound(generation) and generation.visible:
                    break
        for generation in filter(run.points_to, series):
            is_sound(generation)
    return lost


def suspects(store: Store, generation: Generation) -> set[int]:
    """Return a generation's versions that have a bad chunk.

    Every node of a job asks, so the first that finds none records that for the others.
    """
    catalog = store.catalog
    with catalog.read() as tx:
        moment = [tx.get(SNAPSHOT), catalog.changes.newest()]  # A chunk that goes bad is a change.
        then, sound = tx.get(SOUND)
        sound = sound if then == moment else []
        if generation.id in sound:
            return set()
        found = catalog.chunks.with_bad_extents(set(generation.versions().values()))
    if catalog.shared and not found:
        catalog.set(SOUND, (moment, [*sound, generation.id]))
    return found
