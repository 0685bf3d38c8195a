"""Deciding how to heal a run. Pure: healing.py gathers the facts and acts."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptfs.model import join, split
from ckptfs.repository.generation import Generation, State
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.guard import LOST_LINK
from ckptfs_lifecycle.layouts import Layouts, Pointer
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

_RELINK_NS = 600 * 10**9
"""A `last` link removed this soon after a save was being replaced. Later, somebody meant it."""


class Run(NamedTuple):
    path: bytes
    generations: list[Generation]
    unfit: Mapping[int, str]
    """By generation: why no job should resume from it, even if it is whole."""
    pointers: Sequence[Pointer]
    """Those that are meant to name the newest checkpoint."""
    names: Collection[bytes]
    temporary_mtime: int
    """Of the newest temporary file: the trace of a save that was cut short. 0 if there is none."""
    lost: Collection[int] = ()
    """Generations with a file that was lost before it was uploaded. No sync succeeds while one shows."""

    def points_to(self, generation: Generation) -> bool:
        return any(join(self.path, os.fsencode(p.target)) == generation.path for p in self.pointers)

    def spares(self, among: list[Generation], *, pruned: bool = False) -> list[Generation]:
        """Those that are out of the tree, and fit to come back."""
        deleted = (g for g in ranking.checkpoints(among) if g.state is State.DELETED)
        return [g for g in deleted if g.id not in self.unfit and (pruned or not g.facts.pruned)]


class Repoint(NamedTuple):
    name: bytes
    kind: str
    was: bytes
    to: Generation | None
    """None if there is nothing left to point to, and the pointer goes."""


@dataclass
class HealPlan:
    set_aside: list[Generation] = field(default_factory=list)
    bring_back: dict[bytes, Generation] = field(default_factory=dict)
    """By the path that each is to have."""
    repoint: list[Repoint] = field(default_factory=list)
    in_progress: list[Generation] = field(default_factory=list)
    could_undelete: Generation | None = None
    starts_afresh: bool = False

    @property
    def acts(self) -> bool:
        return bool(self.set_aside or self.bring_back or self.repoint)


def plan_healing(run: Run, *, after_read: bool = False) -> HealPlan:
    """`after_read`: a read has just failed, and a job may be running. Only what is unfit goes, of any age."""
    remedy, left = HealPlan(), list[Generation]()
    for series in ranking.in_series(run.generations):
        left += _heal_series(run, series, remedy, after_read=after_read)
    left = [g for g in left if g.whole]
    for bad in remedy.set_aside:
        # A torn `last.ckpt` was a copy of the newest checkpoint. With no version before it, make that copy.
        name = split(bad.path)[1]
        if follows_newest(name) and bad.versions().keys() == {b""} and (sources := _alike(name, left)):
            remedy.bring_back.setdefault(bad.path, ranking.newest(sources)[0])
    if not remedy.in_progress:
        remedy.repoint = list(_repoint(run, left, remedy))
        if not left:
            earlier = (g for g in run.generations if g.state is State.QUARANTINED and not g.facts.pruned)
            remedy.starts_afresh = bool(remedy.set_aside) or any(earlier)
            remedy.could_undelete = max(run.spares(run.generations), key=ranking.by_step, default=None)
    return remedy


def _heal_series(
    run: Run, series: list[Generation], remedy: HealPlan, *, after_read: bool
) -> list[Generation]:
    """Add to the remedy, and return the checkpoints that a resume may pick afterwards."""
    shown = [g for g in series if g.visible and (not g.facts.staging or g.id in run.lost)]
    broken = [g for g in shown if not g.facts.accepted and (not g.whole or g.id in run.unfit)]
    sound = [g for g in shown if g not in broken]
    writing = [
        g
        for g in series
        if g.visible and g.facts.writing and code_of(g.facts.fault) is not FaultCode.UNREADABLE
    ]
    remedy.in_progress += writing
    if after_read or writing:  # Beside a save, a partial checkpoint may be on its way in or out.
        broken = [g for g in broken if g.whole or (g.id in run.lost and not writing)]
    spares, heads, vacated = run.spares(series), ranking.newest(sound), []
    for bad in broken:
        before = [g for g in spares if g.path == bad.path][-1:]
        torn = ranking.overwritten([*before, bad]) is not None
        picked = run.points_to(bad) or bad in ranking.newest([bad, *heads])
        if after_read or torn or picked or bad.id in run.lost:
            remedy.set_aside.append(bad)
            if before and (torn or bad.whole):
                remedy.bring_back[bad.path] = before[0]
                sound += before
            else:
                vacated.append(bad)
    if not sound and any(g.whole for g in vacated):  # The policy counted on what has turned out unfit.
        spares = run.spares(series, pruned=True)
    if not writing and (spare := _rotated_too_soon(run, spares, sound, vacated)):
        remedy.bring_back[spare.path] = spare
        sound.append(spare)
    return sound


def _rotated_too_soon(
    run: Run, spares: list[Generation], sound: list[Generation], vacated: list[Generation]
) -> Generation | None:
    """The good checkpoint that a job deleted for a save that it never finished.

    Without a trace of such a save, the user may have deleted it to go back, or to start again.
    """
    attempts = vacated + [g for g in run.generations if g.visible and g.facts.staging]
    taken = {join(run.path, name) for name in run.names} - {g.path for g in vacated}
    wanted = [
        spare
        for spare in spares
        if any(g.facts.step is None or (spare.facts.step or 0) <= g.facts.step for g in attempts)
        or run.temporary_mtime >= spare.mtime
        or (run.points_to(spare) and not sound)
    ]
    best = max(wanted, key=ranking.by_time, default=None)
    return best if best and best.path not in taken and ranking.newest([best, *sound]) == [best] else None


def _alike(name: bytes, generations: list[Generation]) -> list[Generation]:
    """Those that a pointer or file of this name could stand for: `last.ckpt` means a `.ckpt`."""
    suffix = os.path.splitext(name)[1]
    return [g for g in generations if suffix in (b"", b".txt") or g.path.endswith(suffix)]


def _repoint(run: Run, left: list[Generation], remedy: HealPlan) -> Iterator[Repoint]:
    there = set(run.names) - {split(g.path)[1] for g in remedy.set_aside}
    there |= {split(path)[1] for path in remedy.bring_back}
    known = {split(g.path)[1]: g for g in ranking.checkpoints(run.generations)}

    def successor(name: bytes, was: bytes) -> Generation | None:
        options = _alike(name, left)
        same_series = [g for g in options if was in known and g.facts.series == known[was].facts.series]
        return max(same_series or options, key=ranking.by_time, default=None)

    for pointer in run.pointers:
        name, was = os.fsencode(pointer.name), os.fsencode(pointer.target)
        ours = was in known or pointer.kind == "text"  # A link may lead out of the volume.
        if ours and was not in there and ((to := successor(name, was)) or remedy.set_aside):
            yield Repoint(name, pointer.kind, was, to)
    for name, kind in dict(_expected_pointers(run, left)).items():
        if name not in there and (to := successor(name, b"")):
            yield Repoint(name, kind, b"", to)


def _expected_pointers(run: Run, left: list[Generation]) -> Iterator[tuple[bytes, str]]:
    """The one without which the framework starts from nothing, and any link that a save was replacing."""
    for newest in ranking.newest(left):
        if expected := Layouts.expected_pointer(newest.facts.layout):
            yield os.fsencode(expected), Layouts.pointer_kind(expected)
        for link in (g for g in run.generations if g.facts.layout == LOST_LINK):
            removed = link.state_at * 1e9
            if max(link.mtime, removed - _RELINK_NS) <= newest.mtime <= removed:
                yield split(link.path)[1], "link"
