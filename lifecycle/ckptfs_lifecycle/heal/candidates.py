"""Finding the lost versions among those that a resume would need, without reading the rest."""

from functools import cache, partial

from ckptfs.catalog.state import SNAPSHOT, SOUND
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.losses import has_no_good_copy
from ckptfs_lifecycle.heal.plan import Run


def lost_versions(store: Store, run: Run) -> set[int]:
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
