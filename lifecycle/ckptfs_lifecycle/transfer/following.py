"""Follow a run: hand out each checkpoint once it is finished and durable."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptfs.catalog.state import MOUNT
from ckptfs.errors import TimedOut, Unreachable
from ckptfs.model import show, split, within
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.checkpoints import ranking, reports
from ckptfs_lifecycle.checkpoints.finished import for_readers, fullest, is_finished, save_of
from ckptfs_lifecycle.checkpoints.losses import is_lost
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.layouts.contents import is_training_state
from ckptfs_lifecycle.session.watch import Watch


class Arrival(NamedTuple):
    store: Store
    """It lasts until the next one is asked for."""
    checkpoint: reports.Checkpoint
    save: int
    has_path: bool
    """Its path means this save, and not a later one."""
    is_in_mount: bool
    """This node's mount shows it at that path."""


def finished_saves(generations: Iterable[Generation], top: bytes) -> list[Generation]:
    """Return a generation for each finished save at or below `top`, by step. Some may have been deleted.

    A step that was saved again counts once. What was only renamed counts under its new name.
    """
    histories = defaultdict[bytes, list[Generation]](list)
    every = ranking.in_history(ranking.checkpoints(generations))
    for g in every:
        is_part = is_loose(g) and is_training_state(split(g.path)[1].decode(errors="replace"))
        if is_finished(g) and not is_part and (not ranking.is_thinned(g) or within(top, g.run)):
            histories[g.path].append(g)
    shown = {frozenset(g.versions().values()): g.path for g in every if g.visible}
    found = []
    for each in histories.values():
        history = list(filter(is_finished, for_readers(each)))
        last = max(history, key=lambda g: (g.visible, g.order))
        for save in {save_of(last)} if last.has_step_name else {save_of(g) for g in history}:
            best = last if last.visible and save_of(last) == save else fullest(history, save)
            if best and shown.get(frozenset(best.versions().values()), best.path) == best.path:
                found.append(best)
    return sorted(found, key=ranking.by_step)


class Follow:
    """The checkpoints at or below `run` with a step above `after`.

    Without `after`, it begins with those that the run has now. With it, also with those that were rotated
    away, since the caller is going on from where it was.
    """

    def __init__(self, watch: Watch, run: bytes, after: int | None, tell: Notify) -> None:
        self._watch, self._run, self._after, self._tell = watch, run, after, tell
        self._done: set[tuple[bytes, int]] = set()
        self._is_first_look = True
        self._outage: Unreachable | None = None
        self._why = ""

    def arrivals(self, timeout: float | None) -> Iterator[Arrival]:
        """Yield each in turn. Raise TimedOut, or Unreachable, after waiting `timeout` seconds for one."""
        deadline = time.monotonic() + (limit := math.inf if timeout is None else timeout)
        while True:
            looked_at, is_stale = time.monotonic(), False
            for arrival in self._look():
                yield arrival
                deadline = time.monotonic() + limit
                if is_stale := time.monotonic() - looked_at > self._watch.interval:
                    break
            if is_stale:
                continue
            if looked_at >= deadline:
                raise self._outage or self._timed_out(limit)
            time.sleep(max(0, min(looked_at + self._watch.interval, deadline) - time.monotonic()))

    def _timed_out(self, seconds: float) -> TimedOut:
        after = "" if self._after is None else f" after step {self._after}"
        return TimedOut(
            f"{show(self._run)} got no finished, durable checkpoint{after} in {format_duration(seconds)}. "
            f"{self._why or 'Check that its job is saving, or wait longer.'}"
        )

    def _look(self) -> Iterator[Arrival]:
        try:
            store, self._outage = self._watch.look(), None
        except Unreachable as error:
            if not self._outage:
                self._tell(f"{error} Still waiting.")
            self._outage = error
            return
        is_first_look, self._is_first_look, self._why = self._is_first_look, False, self._watch.absence
        if store is None:
            return
        with store.catalog.read():
            every = ranking.checkpoints(store.catalog.generations.under(self._run))
            saves = [g for g in finished_saves(every, self._run) if self._is_wanted(g)]
            if is_first_look and self._after is None:
                self._done |= {_identity(g) for g in saves if not g.visible}
            due = [g for g in saves if _identity(g) not in self._done and _is_durable(store, g, every)]
            described = reports.describe_all(store, due)
        waiting = (g for g in every if g.visible and not is_finished(g) and self._is_wanted(g))
        last = max(waiting, key=ranking.by_time, default=None)
        self._why = (
            f"{show(last.path)} is not finished: {last.evidence.reason or last.info.fault}." if last else ""
        )
        for g in due:
            if not is_lost(store, g):
                self._done.add(_identity(g))
                yield _arrival(store, g, described[g.id], [h for h in every if h.path == g.path])

    def _is_wanted(self, generation: Generation) -> bool:
        step = generation.info.step
        is_later = self._after is None or (step is not None and step > self._after)
        return is_later and _identity(generation) not in self._done


def _identity(generation: Generation) -> tuple[bytes, int]:
    return generation.path, save_of(generation)


def _is_durable(store: Store, generation: Generation, every: list[Generation]) -> bool:
    """Whether the remote has it undamaged, and the other loose files of its save."""
    place = generation.run, save_of(generation)
    save = [g for g in every if (g.run, save_of(g)) == place] if is_loose(generation) else [generation]
    healths = ranking.healths(store.catalog, save)
    return all(
        ranking.is_durable(store.catalog, g, healths[g.id]) and not healths[g.id].damaged for g in save
    )


def _arrival(store: Store, g: Generation, found: reports.Checkpoint, history: list[Generation]) -> Arrival:
    later = [h for h in history if save_of(h) != save_of(g) and (h.visible or h.order > g.order)]
    has_path = g.visible or not any(map(is_finished, later))
    keeps_rotated = store.catalog.get(MOUNT).get("whole_only", False)
    return Arrival(
        store, found, save_of(g), has_path, store.is_mounted and has_path and (g.visible or keeps_rotated)
    )
