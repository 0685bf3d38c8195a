"""Pin and unpin checkpoints. A pin keeps one save, even if the job deletes or overwrites it."""

from dataclasses import replace

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import lineage, show
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.survey import surveyed


def pin(store: Store, path: bytes) -> Generation:
    """Pin the checkpoint at or around `path`; if it is gone, the one in the archive, or else the last."""
    with surveyed(store):
        generation = max(_history(store, path), key=lambda g: (g.visible, g.is_archived, g.state_at, g.id))
        if generation.visible and not generation.whole:
            fault = str(generation.info.fault).rstrip(".")
            raise CkptfsError(f"{show(generation.path)} is not whole: {fault}. Pin it when the save is over.")
        _mark(store, generation, pinned=True)
    store.catalog.sync()
    return generation


def unpin(store: Store, path: bytes) -> list[Generation]:
    """Unpin every save that was ever at `path`, and return those that were pinned."""
    with surveyed(store):
        pinned = [g for g in _history(store, path) if g.info.pinned]
        for generation in pinned:
            _mark(store, generation, pinned=False)
    return pinned


def _history(store: Store, path: bytes) -> list[Generation]:
    generations = store.catalog.generations
    around = [g for above in lineage(path)[:-1] for g in generations.at(above) if g.visible]
    if not (found := ranking.checkpoints(generations.at(path)) or around):
        raise UsageError(f"{show(path)} is not a checkpoint. `ckptfs ls` lists them.")
    return found


def _mark(store: Store, generation: Generation, *, pinned: bool) -> None:
    store.catalog.generations.save(replace(generation, info=replace(generation.info, pinned=pinned)))
