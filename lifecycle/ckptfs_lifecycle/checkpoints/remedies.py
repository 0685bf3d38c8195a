"""Deciding how to heal a run. Pure: healing.py gathers the facts and acts."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptfs.catalog.generations import Generation, State
from ckptfs.model import join, split
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.guard import LOST_LINK, follows_newest
from ckptfs_lifecycle.layouts import Layouts, Pointer

_RELINK_NS = 600 * 10**9
"""A `last` link removed this soon after a save was being replaced. Later, somebody meant it."""


class Run(NamedTuple):
    path: bytes
    generations: list[Generation]
    damaged: set[int]
    """The ids of the generations with a damaged file."""
    pointers: Sequence[Pointer]
    names: Collection[bytes]
    temporary_mtime: int
    """Of the newest temporary file: the trace of a save that was cut short. 0 if there is none."""


class Repoint(NamedTuple):
    name: bytes
    kind: str
    was: bytes
    to: Generation | None
    """None if there is nothing left to point to, and the pointer goes."""


@dataclass
class Remedy:
    set_aside: list[Generation] = field(default_factory=list)
    bring_back: list[tuple[Generation, bytes]] = field(default_factory=list)
    """Each with the path that it is to have."""
    repoint: list[Repoint] = field(default_factory=list)
    in_progress: list[Generation] = field(default_factory=list)
    could_undelete: list[Generation] = field(default_factory=list)
    starts_afresh: bool = False


def plan_healing(run: Run, *, only_damaged: bool = False) -> Remedy:
    remedy, left = Remedy(), list[Generation]()
    for series in ranking.in_series(run.generations):
        left += _heal_series(run, series, remedy, only_damaged=only_damaged)
    _replace_last_file(run, left, remedy)
    if not remedy.in_progress:
        _repoint(run, left, remedy)
    if not any(g.whole for g in left) and not remedy.in_progress:
        remedy.starts_afresh = bool(remedy.set_aside)
        remedy.could_undelete = ranking.newest(g for g in run.generations if _is_spare(run, g))[:1]
    return remedy


def _is_spare(run: Run, generation: Generation) -> bool:
    usable = generation.id not in run.damaged and not generation.facts.pruned
    return generation.state is State.DELETED and generation.facts.layout != LOST_LINK and usable


def _is_broken(run: Run, generation: Generation) -> bool:
    return not generation.facts.accepted and (
        generation.state is State.PARTIAL or generation.id in run.damaged
    )


def _heal_series(
    run: Run, series: list[Generation], remedy: Remedy, *, only_damaged: bool
) -> list[Generation]:
    """Add to the remedy, and return the checkpoints that a resume may pick afterwards."""
    shown = [g for g in series if g.visible and not g.facts.staging]
    sound = [g for g in shown if not _is_broken(run, g)]
    writing = [g for g in series if g.visible and g.facts.writing]
    remedy.in_progress += writing
    broken = [g for g in shown if g not in sound and g not in writing]
    if only_damaged or writing:  # Beside a save, a partial checkpoint may be on its way in or out.
        broken = [g for g in broken if g.state is State.CURRENT]
    spares = [g for g in series if _is_spare(run, g)]
    pointed = {
        join(run.path, os.fsencode(p.target)) for p in run.pointers if follows_newest(os.fsencode(p.name))
    }
    newest_sound = ranking.newest(sound)
    cut_short = []
    for bad in broken:
        history = [g for g in series if g.path == bad.path and g.id not in run.damaged - {bad.id}]
        before = [g for g in spares if g.path == bad.path][-1:]
        torn = ranking.overwritten(history) is not None
        if torn or bad.path in pointed or bad in ranking.newest([bad, *newest_sound]):
            remedy.set_aside.append(bad)
            if before and (torn or bad.state is State.CURRENT):
                remedy.bring_back.append((before[0], bad.path))
                sound.append(before[0])
            else:
                cut_short.append(bad)
    spare = None if writing else _rotated_too_soon(run, series, sound, cut_short, pointed)
    if spare and (split(spare.path)[1] not in run.names or any(g.path == spare.path for g in cut_short)):
        remedy.bring_back.append((spare, spare.path))
        sound.append(spare)
    return sound


def _rotated_too_soon(
    run: Run,
    series: list[Generation],
    sound: list[Generation],
    cut_short: list[Generation],
    pointed: set[bytes],
) -> Generation | None:
    """The good checkpoint that a job deleted for a save that it never finished.

    Without a trace of such a save, the user may have deleted it to go back, or to start again.
    """
    spares = [g for g in series if _is_spare(run, g)]
    staging = [g for g in run.generations if g.visible and g.facts.staging]
    steps = [g.facts.step for g in cut_short + staging]
    wanted = [
        spare
        for spare in spares
        if any(step is None or (spare.facts.step or 0) <= step for step in steps)
        or run.temporary_mtime >= spare.mtime
        or (spare.path in pointed and not sound)
    ]
    best = max(wanted, key=ranking.by_time, default=None)
    return best if best and ranking.newest([best, *sound]) == [best] else None


def _replace_last_file(run: Run, left: list[Generation], remedy: Remedy) -> None:
    """A torn `last.ckpt` is a copy of the newest checkpoint. With no version before it, make that copy."""
    for bad in remedy.set_aside:
        name = split(bad.path)[1]
        if (
            follows_newest(name)
            and bad.versions().keys() == {b""}
            and not any(g.path == bad.path for g in left)
        ):
            for source in ranking.newest(_alike(name, left))[:1]:
                remedy.bring_back.append((source, bad.path))


def _alike(name: bytes, generations: list[Generation]) -> list[Generation]:
    """Those that a pointer or file of this name could stand for: `last.ckpt` means a `.ckpt`."""
    suffix = os.path.splitext(name)[1]
    return [g for g in generations if g.whole and (suffix in (b"", b".txt") or g.path.endswith(suffix))]


def _repoint(run: Run, left: list[Generation], remedy: Remedy) -> None:
    gone = {g.path for g in remedy.set_aside} - {path for _, path in remedy.bring_back}
    there = {join(run.path, name) for name in run.names} - gone | {path for _, path in remedy.bring_back}
    known = {g.path: g for g in ranking.checkpoints(run.generations)}

    def successor(name: bytes, was: bytes) -> Generation | None:
        options, old = _alike(name, left), known.get(join(run.path, was))
        same_series = [g for g in options if old and g.facts.series == old.facts.series]
        return max(same_series or options, key=ranking.by_time, default=None)

    for pointer in run.pointers:
        name, was = os.fsencode(pointer.name), os.fsencode(pointer.target)
        if follows_newest(name) and not (was and join(run.path, was) in there):
            ours = not was or join(run.path, was) in known or pointer.kind == "text"
            if ours and ((to := successor(name, was)) or (remedy.set_aside and known)):
                remedy.repoint.append(Repoint(name, pointer.kind, was, to))

    missing = {}
    for newest in ranking.newest(g for g in left if g.whole):
        if expected := Layouts.expected_pointer(newest.facts.layout):
            missing[os.fsencode(expected)] = Layouts.pointer_kind(expected)
        for link in run.generations:
            removed = link.state_at * 1e9
            if (
                link.facts.layout == LOST_LINK
                and max(link.mtime, removed - _RELINK_NS) <= newest.mtime <= removed
            ):
                missing[split(link.path)[1]] = "link"
    for name, kind in missing.items():
        if join(run.path, name) not in there and (to := successor(name, b"")):
            remedy.repoint.append(Repoint(name, kind, b"", to))
