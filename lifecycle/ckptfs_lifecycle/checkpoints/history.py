"""What a store remembers of saves, starts and drills, after the checkpoints themselves are pruned.

Times are seconds since the epoch. The history is the catalog's own: a store that was filled from a remote
knows the checkpoints that are there, but not how long they took to save or upload. past_saves.py has that.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from ckptfs.catalog.event_log import EventLog, whole_generations
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import DRILL, SAVES_FORGOTTEN, SAVES_WAITING
from ckptfs.linux.locks import is_locked
from ckptfs.model import as_text, within
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import metrics, ranking

MAX_SAVES = 5000
MAX_STARTS = 500
_ONE_START_SECONDS = 60
"""In a cluster, starts this close together are those of one job on its nodes."""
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


class Start(NamedTuple):
    at: float
    kind: str
    """`mount`, or `job` for the command of `ckptfs run`."""
    ended_at: float | None = None
    """Of a job. None while it runs, and if `ckptfs run` itself was killed."""
    code: int | None = None


def _saves(store: Store) -> EventLog:
    return EventLog(store.catalog, "save", MAX_SAVES)


def _starts(store: Store) -> EventLog:
    return EventLog(store.catalog, "start", MAX_STARTS)


def saves(store: Store, under: bytes = b"") -> list[Save]:
    """Every known save at or below a path, oldest first. One that was renamed counts once."""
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
    """A save as its generation shows it. Files opened before `since` are left over from an earlier one."""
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
    catalog, diary = store.catalog, _saves(store)
    with suppress(OSError), store.catalog.lock(Lock.HISTORY):  # A full disk must not stop publishing.
        with catalog.read() as tx:
            before: list[int] = tx.get(SAVES_WAITING)
            new = _unrecorded(store, set(diary.numbers()), tx.get(SAVES_FORGOTTEN))
            waiting = {g.id: g for g in map(catalog.generations.find, before) if g}
            arrived = [id for id, g in waiting.items() if ranking.is_durable(catalog, g)]
        last = [Save(*row) for row in diary.last(_RECENT)] if new else []  # Rows of 0.1.0 lack the metrics.
        recent = {save.path: save for save in last}
        for start in range(0, len(new), _BATCH):
            _record(store, new[start : start + _BATCH], recent)
        if new or arrived or len(waiting) < len(before):
            with catalog.write() as tx:
                for row in filter(None, map(diary.get, arrived)):
                    diary.put(row[0], Save(*row)._replace(durable=True, durable_at=time.time()))
                gone = {*arrived, *set(before) - waiting.keys()}
                tx.set(SAVES_WAITING, [id for id in tx.get(SAVES_WAITING) if id not in gone])
                if forgotten := diary.trim():
                    tx.set(SAVES_FORGOTTEN, forgotten)


def _record(store: Store, generations: list[Generation], recent: dict[str, Save]) -> None:
    """`recent` has the last save at each path. The ledger drops that if a new one only adds to it."""
    catalog, diary = store.catalog, _saves(store)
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
            diary.put(number, save)
        for number in grown:
            diary.remove(number)
        if waiting := [number for number, save in found.items() if not save.durable]:
            tx.set(SAVES_WAITING, [*tx.get(SAVES_WAITING), *waiting])


def starts(store: Store, kind: str | None = None) -> list[Start]:
    """When mounts and jobs started, oldest first. `ckptfs run` is a job, and a mount if it made one."""
    found: list[Start] = []
    latest: dict[str, float] = {}
    for start in map(Start._make, _starts(store).last()):
        on_another_node = store.catalog.shared and start.at - latest.get(start.kind, 0) < _ONE_START_SECONDS
        latest[start.kind] = start.at
        if kind in (None, start.kind) and not on_another_node:
            found.append(start)
    return found


def live_jobs(store: Store) -> list[Start]:
    """The jobs of `ckptfs run` that are running on this node, oldest first. Each holds a lock file."""
    numbers = (int(lock.stem[4:]) for lock in store.path.glob("job-*.lock") if is_locked(lock))
    return sorted(Start(*row) for row in map(_starts(store).get, numbers) if row and row[2] is None)


def record_job(store: Store, job: Callable[[], int]) -> int:
    """Run a job, and return its exit code."""
    number = record_start(store, "job")
    lock = Lock.JOB.path_in(store.path, str(number))
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(store.lock(Lock.JOB, part=str(number)))
        stack.callback(lock.unlink, missing_ok=True)
        record_end(store, number, code := job())
    return code


def record_start(store: Store, kind: str) -> int:
    """Return a number for `record_end`."""
    for lock in store.path.glob("job-*.lock") if kind == "mount" else ():
        lock.unlink(missing_ok=True)  # Its job had another mount, which is over.
    with suppress(OSError), store.catalog.write() as tx:
        _starts(store).put(number := tx.next_id(), Start(time.time(), kind))
        _starts(store).trim()
        return number
    return 0


def record_end(store: Store, number: int, code: int) -> None:
    with suppress(OSError), store.catalog.write():
        if row := _starts(store).get(number):
            _starts(store).put(number, Start(*row)._replace(ended_at=time.time(), code=code))


class Drill(NamedTuple):
    at: float
    passed: bool
    """Whether the checkpoint was restored, verified and loaded, however long that took."""
    seconds: float
    details: dict[str, Any]


def record_drill(
    store: Store, *, passed: bool, seconds: float, details: Mapping[str, object] | None = None
) -> None:
    """`status` holds `seconds` against the RTO. `details` is any JSON, such as `remote`, `path`, `error`."""
    store.catalog.set(DRILL, Drill(time.time(), passed, seconds, dict(details or {})))


def last_drill(store: Store) -> Drill | None:
    row = store.catalog.get(DRILL)
    return Drill(*row) if row else None
