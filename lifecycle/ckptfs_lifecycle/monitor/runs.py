"""Find each run's recovery point, and how much work losing the node would cost now.

The age of the newest durable checkpoint measures that only while a job works on the run. So a run is at risk
if it has a save that is not yet durable, or if a live `ckptfs run` is saving into it. Any other is idle:
nothing tells a job that has finished from one that is between two saves.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median

from ckptfs.model import as_text, split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import job_history, ranking
from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.checkpoints.reports import Checkpoint
from ckptfs_lifecycle.checkpoints.resume import resume_point
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

RECENT = 10
"""Durations and rates are medians over this many saves."""


@dataclass(frozen=True)
class Run:
    run: str
    active: bool
    path: str | None
    """The recovery point: the newest checkpoint that is good and durable."""
    step: int | None
    time: float | None
    age: float | None
    at_risk: float
    """The seconds of work that would be lost. The RPO is a limit on this."""
    waiting: int
    """Newer checkpoints that are whole and not yet durable."""
    last_save: float | None
    size: int | None
    interval: float | None
    save_seconds: float | None
    save_rate: float | None
    seconds_to_durable: float | None


def runs(
    store: Store,
    generations: Iterable[Generation],
    described: Mapping[int, Checkpoint],
    saves: Sequence[Save],
    now: float,
) -> list[Run]:
    """Describe each run. `generations` are all validated ones; `described` has the visible, by id."""
    members_of = defaultdict[str, list[Generation]](list)
    for generation in generations:
        members_of[as_text(generation.run)].append(generation)
    saves_of = defaultdict[str, list[Save]](list)
    for save in saves:
        saves_of[save.run].append(save)
    starts, worked_on = [start.at for start in job_history.starts(store)], _worked_on(store, saves)
    found = []
    for name in sorted({checkpoint.run for checkpoint in described.values()}):
        members = members_of[name]
        if not members or ranking.is_thinned(members[0]):
            continue
        members.sort(key=ranking.by_time, reverse=True)
        point = _recovery_point(store, members, described)
        newer = members[: members.index(point)] if point else members
        waiting = [
            g for g in newer if g.state is State.CURRENT and _awaits_upload(store, g, described.get(g.id))
        ]
        writing = [g for g in members if g.visible and g.info.writing and store.is_mounted]
        active = bool(waiting or writing) or name in worked_on
        saved_at, own = point.saved_at / 1e9 if point else None, saves_of[name]
        rolled_back_at = max((g.state_at for g in members if g.info.rolled_back), default=0)
        unsaved = _unsaved(point, newer, [save for save in own if save.whole_at > rolled_back_at])
        first = min([*unsaved, *(g.state_at for g in writing), now])
        recent = own[-RECENT:]
        found.append(
            Run(
                name,
                active,
                os.fsdecode(point.path) if point else None,
                _step(store, point, members, described) if point else None,
                saved_at,
                None if saved_at is None else max(0.0, now - saved_at),
                max(0.0, now - at_risk_since(saved_at, first, starts)) if active else 0.0,
                len(waiting),
                own[-1].whole_at if own else None,
                own[-1].size if own else None,
                _median(b.whole_at - a.whole_at for a, b in pairwise(recent)),
                _median(save.save_seconds for save in recent),
                _median(save.size / save.save_seconds for save in recent if save.save_seconds),
                _median(save.upload_seconds for save in recent),
            )
        )
    return found


def _recovery_point(
    store: Store, members: Sequence[Generation], described: Mapping[int, Checkpoint]
) -> Generation | None:
    """Return what a job would resume from if that is durable, and otherwise what the remote has instead."""

    def is_safe(generation: Generation) -> bool:
        return _is_safe(store, generation, described.get(generation.id))

    point = resume_point(store, (g for g in members if g.visible), partial(ranking.is_good, store.catalog))
    return point if point and is_safe(point) else resume_point(store, ranking.in_history(members), is_safe)


def at_risk_since(point: float | None, first: float, starts: Iterable[float]) -> float:
    """Return when the work that is not durable began, given the recovery point and the first save after it.

    The time before a job resumed does not count. A restart after that first save resets nothing.
    """
    return first if point is None else max([point, *(start for start in starts if start <= first)])


def _unsaved(point: Generation | None, newer: Sequence[Generation], saves: Sequence[Save]) -> list[float]:
    """Return when each save since the recovery point began, including those that rotation deleted."""
    kept, times = {g.id for g in newer if not g.info.pruned}, []
    for save in reversed(saves):
        if save.mtime <= point.mtime if point else save.durable and save.generation not in kept:
            break
        times.append(save.started_at or save.whole_at)
    return times


def _worked_on(store: Store, saves: Sequence[Save]) -> set[str]:
    """Return the runs last saved into, one for each live job. A sweep's earlier runs are over."""
    jobs = job_history.live_jobs(store)
    latest = dict.fromkeys(save.run for save in reversed(saves) if jobs and save.whole_at >= jobs[0].at)
    return set(list(latest)[: len(jobs)])


def _has_bad_chunks(store: Store, generation: Generation) -> bool:
    return any(map(store.catalog.chunks.bad_extents, generation.versions().values()))


def _awaits_upload(store: Store, generation: Generation, shown: Checkpoint | None) -> bool:
    state = shown and shown.state
    return state == "local" or (state == "durable" and _has_bad_chunks(store, generation))


def _is_safe(store: Store, generation: Generation, shown: Checkpoint | None) -> bool:
    """Whether the save is good and durable. The remote keeps a deleted one until a newer one arrives."""
    catalog = store.catalog
    durable = shown.state == "durable" if shown else ranking.is_durable(catalog, generation)
    good = durable and not generation.info.pruned and ranking.is_good(catalog, generation)
    return good and not _has_bad_chunks(store, generation)


def _step(
    store: Store, point: Generation, members: Sequence[Generation], described: Mapping[int, Checkpoint]
) -> int | None:
    """Return the step. If `last.pt` records none, use that of the numbered file saved just before it."""
    if point.info.step is None and follows_newest(split(point.path)[1]):
        for before in members[members.index(point) + 1 :][:1]:
            if _is_safe(store, before, described.get(before.id)):
                return before.info.step
    return point.info.step


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def upload_rate(saves: Iterable[Save]) -> float | None:
    """Return the raw bytes made durable per second. Saves that waited together count as one upload."""
    spells: list[tuple[float, float, int]] = []
    for save in saves:
        if save.durable_at is not None:
            start, end, size = save.whole_at, save.durable_at, 0
            if spells and start <= spells[-1][1]:
                start, earlier_end, size = spells.pop()
                end = max(end, earlier_end)
            spells.append((start, end, size + save.size))
    return _median(size / (end - start) for start, end, size in spells[-RECENT:] if end > start)
