"""Compute the recovery point over time, which is the age of the newest durable save.

A curve covers each stretch in which a job worked on a run: from its first save, or from when it resumed,
until its last save is durable and the job has ended. Outside those stretches there is no work to lose, so a
finished run misses nothing.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.checkpoints.job_history import Start

Curve = list[tuple[float, float]]
"""Moments with the recovery point at each, in order. It rises with the clock and drops at once."""


class Miss(NamedTuple):
    """A period in which the recovery point was older than its objective."""

    start: float
    end: float
    worst: float


def recovery_point(
    saves: Sequence[Save], waiting: Collection[int], starts: Sequence[Start], now: float
) -> dict[str, list[Curve]]:
    """Return the curves of each run.

    `saves` are oldest first, and `waiting` names the generations that are yet to be uploaded.

    A job in `starts` that is still running must come with `now` as its end.
    A save that this store only found in the remote is left out: its neighbours may have been pruned.
    """
    seen = [save for save in saves if save.started_at or save.durable_at or not save.durable]
    times, breaks = [save.whole_at for save in seen], sorted(start.at for start in starts)
    resumed, worked_until = dict[int, float](), dict[int, float]()
    for job in (start for start in starts if start.kind == "job"):
        if own := seen[bisect_left(times, job.at) : bisect_right(times, job.ended_at or now)]:
            resumed[own[0].generation], worked_until[own[-1].generation] = job.at, job.ended_at or 0

    def end_of(stretch: list[Save]) -> float:
        return max(_settled_at(stretch, waiting, now), worked_until.get(stretch[-1].generation, 0))

    runs = defaultdict[str, list[list[Save]]](list)
    by_run = sorted(seen, key=lambda save: save.run)
    for (run, _), together in groupby(by_run, lambda save: (save.run, bisect_right(breaks, save.whole_at))):
        stretch = list(together)
        if runs[run] and _settled_at(runs[run][-1], waiting, now) > _began(stretch[0]):
            runs[run][-1] += stretch
        else:
            runs[run].append(stretch)
    return {
        run: [
            _curve(each, resumed.get(each[0].generation, now) if number else now, end_of(each))
            for number, each in enumerate(stretches)
            if any(save.started_at or save.generation in waiting for save in each)  # Else it is an import.
        ]
        for run, stretches in runs.items()
    }


def _began(save: Save) -> float:
    return min(save.started_at or save.whole_at, save.whole_at)


def _durable_at(save: Save) -> float:
    return max(save.durable_at or 0, save.whole_at)


def _settled_at(saves: Sequence[Save], waiting: Collection[int], now: float) -> float:
    """Return when the last save that still matters became durable."""
    last = next((save for save in reversed(saves) if save.durable or save.generation in waiting), saves[-1])
    return max(saves[-1].whole_at, now if last.generation in waiting else _durable_at(last))


def _curve(saves: Sequence[Save], resumed_at: float, end: float) -> Curve:
    safe = min(resumed_at, _began(saves[0]))
    curve = [(safe, 0.0)]
    for at, whole_at in sorted((_durable_at(save), save.whole_at) for save in saves if save.durable):
        if whole_at > safe and at <= end:
            curve += [(at, at - safe), (at, at - whole_at)]
            safe = whole_at
    return curve if curve[-1][0] >= end else [*curve, (end, end - safe)]


def misses(curves: Sequence[Curve], rpo: float) -> list[Miss]:
    found: list[Miss] = []
    for (before, _), (after, age) in (pair for curve in curves for pair in pairwise(curve)):
        if after > before and age > rpo:
            start = max(before, after - (age - rpo))
            if found and found[-1].end >= start:
                found[-1] = Miss(found[-1].start, after, max(found[-1].worst, age))
            else:
                found.append(Miss(start, after, age))
    return found
