"""What a store remembers of saves, after the checkpoints themselves are pruned.

Times are seconds since the epoch. The history is the catalog's own: a store that was filled from a remote
knows the checkpoints that are there, but not how long they took to save or upload. past_saves.py has that.
"""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptfs.catalog.event_log import EventLog, whole_generations
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import SAVES_FORGOTTEN, SAVES_WAITING
from ckptfs.model import as_text, within
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import metrics, ranking

MAX_SAVES = 5000
_RECENT = 200
"""How far back to look for the save that a new one continues or overwrites."""
_BATCH = 200
_METRICS = 3


class Save(NamedTuple):
    generation: int
    """Its id in `catalog.generations`, where it may be no longer."""
    run: str
    path: str
    step: int | None
    size: int
    started_at: float | None
    """When its first file was opened for writing. None if that was not seen, as in an import."""
    whole_at: float
    durable_at: float | None
    """None if it is not durable, or became so before this store knew of it."""
    durable: bool
    """False for good if it was deleted or overwritten before its turn to be uploaded."""
    mtime: int
    """Of its newest file, in nanoseconds. A rename keeps it."""
    metrics: Mapping[str, float] = {}
    """The few that tell most."""

    @property
    def identity(self) -> tuple[str, int, int]:
        """What it has in common with the same save under another name, or as another store knows it."""
        return self.run, self.mtime, self.size

    @property
    def save_seconds(self) -> float | None:
        return None if self.started_at is None else max(0.0, self.whole_at - self.started_at)

    @property
    def upload_seconds(self) -> float | None:
        """From whole to durable, with any wait behind a backlog or an outage."""
        return None if self.durable_at is None else max(0.0, self.durable_at - self.whole_at)


def _saves(store: Store) -> EventLog:
    return EventLog(store.catalog, "save", MAX_SAVES)


def saves(store: Store, under: bytes = b"") -> list[Save]:
    """Return every known save at or below a path, oldest first. One that was renamed counts once."""
    with store.catalog.read():
        known = [Save(*row) for row in _saves(store).last()]
        known += [_sketch(store, g) for g in _unrecorded(store, {save.generation for save in known}, 0)]
    return each_once(save for save in known if within(os.fsencode(save.path), under))


def each_once(known: Iterable[Save]) -> list[Save]:
    first: dict[tuple[object, ...], Save] = {}
    for save in sorted(known, key=lambda save: (save.whole_at, save.generation)):
        twin = first.setdefault(save.identity, save)
        if save.durable and not twin.durable:
            first[save.identity] = twin._replace(durable=True, durable_at=save.durable_at)
    return list(first.values())


def recorded_from(store: Store, generation: int) -> list[Save]:
    return [Save(*row) for row in _saves(store).starting_at(generation)]


def _unrecorded(store: Store, recorded: set[int], after: int) -> list[Generation]:
    ids = (each for each in whole_generations(store.catalog, after) if each not in recorded)
    return ranking.checkpoints(filter(None, map(store.catalog.generations.find, ids)))


def _sketch(store: Store, generation: Generation, since: float = 0.0) -> Save:
    """Describe a generation's save. Files opened before `since` are left over from an earlier one."""
    tree, opened = store.catalog.tree, []
    top = tree.resolve(generation.path)
    inodes = dict(tree.walk(top)) if top else {}
    for name, version in generation.versions().items():
        inode = inodes.get(name)
        if inode and inode.version == version and not inode.work and (inode.work_at or 0) > since:
            opened.append(inode.work_at or 0)
    changed = generation.changed_at
    run, recorded = as_text(generation.run), generation.info.metrics
    return Save(
        generation.id,
        run,
        os.fsdecode(generation.path),
        generation.info.step,
        generation.info.size,
        min(opened, default=None),
        max([min(changed, generation.state_at), *opened]),  # The kernel's clock for ctime runs a tick late.
        None,
        bool(generation.rounding) or ranking.is_durable(store.catalog, generation),  # The exact one was.
        generation.mtime,
        {name: recorded[name] for name in metrics.ranked(recorded, run, store.settings.retention)[:_METRICS]},
    )


def observe(store: Store) -> None:
    """Record the saves that have been judged whole, and those that have become durable, since last time."""
    catalog, event_log = store.catalog, _saves(store)
    with suppress(OSError), store.catalog.lock(Lock.HISTORY):  # A full disk must not stop publishing.
        with catalog.read() as tx:
            before: list[int] = tx.get(SAVES_WAITING)
            new = _unrecorded(store, set(event_log.numbers()), tx.get(SAVES_FORGOTTEN))
            waiting = {g.id: g for g in map(catalog.generations.find, before) if g}
            arrived = [id for id, g in waiting.items() if ranking.is_durable(catalog, g)]
        last = (
            [Save(*row) for row in event_log.last(_RECENT)] if new else []
        )  # Rows of 0.1.0 lack the metrics.
        recent = {save.path: save for save in last}
        for start in range(0, len(new), _BATCH):
            _record(store, new[start : start + _BATCH], recent)
        if new or arrived or len(waiting) < len(before):
            with catalog.write() as tx:
                for row in filter(None, map(event_log.get, arrived)):
                    event_log.put(row[0], Save(*row)._replace(durable=True, durable_at=time.time()))
                gone = {*arrived, *set(before) - waiting.keys()}
                tx.set(SAVES_WAITING, [id for id in tx.get(SAVES_WAITING) if id not in gone])
                if forgotten := event_log.trim():
                    tx.set(SAVES_FORGOTTEN, forgotten)


def _record(store: Store, generations: list[Generation], recent: dict[str, Save]) -> None:
    """Add these generations' saves to the history, and to `recent`, the last save at each path.

    A save that only adds files to the last one replaces it, as it does among the generations.
    """
    catalog, event_log = store.catalog, _saves(store)
    found: dict[int, Save] = {}
    grown: list[int] = []
    with catalog.read():
        for generation in generations:
            save = _sketch(store, generation)
            if (earlier := recent.get(save.path)) and save.started_at and save.started_at <= earlier.whole_at:
                if earlier.step == save.step and not catalog.generations.find(earlier.generation):
                    grown.append(earlier.generation)
                    save = save._replace(started_at=earlier.started_at or save.started_at)
                else:
                    save = _sketch(store, generation, earlier.whole_at)
            found[save.generation] = recent[save.path] = save
    with catalog.write() as tx:
        for number, save in found.items():
            event_log.put(number, save)
        for number in grown:
            event_log.remove(number)
        if waiting := [number for number, save in found.items() if not save.durable]:
            tx.set(SAVES_WAITING, [*tx.get(SAVES_WAITING), *waiting])
