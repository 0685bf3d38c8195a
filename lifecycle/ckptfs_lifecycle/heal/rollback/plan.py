"""Decide how to roll a run back, or how to undo that. This is pure: rollback.py gathers the facts and acts.

Frameworks find their checkpoint by the highest step, by the latest time, by a pointer, or under a fixed name
such as `last.ckpt`. A rollback makes all four agree.
"""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import show, split
from ckptfs.repository.generation import Generation, State
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.moving import NO_POINTER
from ckptfs_lifecycle.checkpoints.resume import BEST, has_time_of_copy
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.heal import pointers
from ckptfs_lifecycle.heal.pointers import Repoint
from ckptfs_lifecycle.heal.run import Run
from ckptfs_lifecycle.layouts import Pointer, names
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

_ALSO_FOLLOW = ("current", "checkpoint", "ckpt")
_LIKE_SIZE = 0.1
"""A checkpoint may stand in for `last.pt` only if their sizes differ by less than this share."""
_STEPS_NAMED = 8


class Facts(NamedTuple):
    run: Run
    pointers: Sequence[Pointer]
    """All of them, also those such as `best`."""
    left_behind: Sequence[Generation]
    """By earlier rollbacks."""
    is_good: Callable[[Generation], bool]
    """Whether a job could resume from it, were it in the tree."""

    @property
    def checkpoints(self) -> list[Generation]:
        return ranking.checkpoints(self.run.generations)

    @property
    def shown(self) -> list[Generation]:
        return sorted((g for g in self.checkpoints if g.visible), key=ranking.by_step)


@dataclass
class RollbackPlan:
    step: int | None
    set_aside: list[Generation] = field(default_factory=list)
    bring_back: dict[bytes, Generation] = field(default_factory=dict)
    """By the path that each is to have."""
    repoint: list[Repoint] = field(default_factory=list)
    stand_ins: list[Generation] = field(default_factory=list)
    """What a rollback put in the place of the checkpoints that now come back. They count as deleted."""
    leave_behind: list[Generation] = field(default_factory=list)
    """Later checkpoints that are deleted already, and that healing must not bring back."""
    rejoin: list[Generation] = field(default_factory=list)
    """Those that the rollback that is being undone left behind."""
    notes: list[str] = field(default_factory=list)

    @property
    def acts(self) -> bool:
        return bool(self.set_aside or self.bring_back or self.repoint or self.leave_behind)


def plan_rollback(facts: Facts, step: int) -> RollbackPlan:
    shown, spares = facts.shown, _spares(facts, step)
    there = [g for g in shown if g.info.step == step and not g.info.staging and facts.is_good(g)]
    if not (anchors := there or spares[:1]):
        raise _no_such_step(facts, step)
    plan = RollbackPlan(step)
    plan.set_aside = [g for g in shown if g not in there and (g.info.step == step or _is_later(g, anchors))]
    vacated = {g.path for g in plan.set_aside}
    taken, targets = {g.path for g in shown} - vacated, list(there)
    for spare in spares:
        is_part = is_loose(spare) and spare.evidence.save in {g.evidence.save for g in there} - {0}
        is_wanted = (not there or is_part or spare.path in vacated) and spare.path not in taken
        is_alone = all(g.info.series != spare.info.series for g in targets)
        if is_wanted and is_alone and spare.info.rolled_back == anchors[0].info.rolled_back:
            plan.bring_back[spare.path] = spare
            targets.append(spare)
    for g in plan.set_aside:
        if g.path not in plan.bring_back and _is_copy_of_newest(g):
            plan.bring_back[g.path] = _source_of_copy(g, targets, step)
        elif g.info.step == step and all(t.info.series != g.info.series for t in targets):
            raise _not_resumable(g)
    gone = (g for g in facts.checkpoints if g.state is State.DELETED and g not in targets)
    plan.leave_behind = [g for g in gone if g.info.step != step and _is_later(g, anchors)]
    plan.repoint = _repoint(facts, plan, targets)
    plan.notes = list(_warnings(plan, targets))
    return plan


def plan_undo(facts: Facts) -> RollbackPlan:
    """Bring back what the last rollback set aside. What a job has saved since is set aside in its turn."""
    set_aside = [g for g in facts.left_behind if g.state is State.QUARANTINED]
    if not set_aside:
        raise UsageError(
            f"No rollback has set anything aside in {show(facts.run.path)}, so none can be undone."
        )
    number = max(g.info.rolled_back for g in set_aside)
    back = sorted((g for g in set_aside if g.info.rolled_back == number), key=ranking.by_step)
    whole = [g for g in back if not g.info.fault]
    plan = RollbackPlan(whole[-1].info.step if whole else None, bring_back={g.path: g for g in back})
    in_the_way = [g for g in facts.shown if g.path in plan.bring_back]
    since = [g for g in facts.shown if g.evidence.save > number or g.info.brought_by == number]
    since += [g for g in in_the_way if not g.info.stands_in]  # One that was moved there is an older save.
    if since:
        plan.set_aside = [g for g in facts.shown if g in since or g in in_the_way]
    else:
        plan.stand_ins = in_the_way
    plan.leave_behind = [
        g for g in facts.checkpoints if g.state is State.DELETED and g.evidence.save > number
    ]
    plan.rejoin = [g for g in facts.left_behind if g.state is State.DELETED and g.info.rolled_back == number]
    recorded = {
        os.fsencode(name): Repoint(os.fsencode(name), kind, b"", g, os.fsencode(content))
        if kind != NO_POINTER
        else Repoint(os.fsencode(name), kind, b"", None)
        for g in back
        for name, (kind, content) in g.info.pointers.items()
    }
    going = {g.name for g in plan.set_aside}
    others = _repoint(facts._replace(pointers=[p for p in facts.pointers if p.target in going]), plan, whole)
    now = {os.fsencode(p.name): os.fsencode(p.target) for p in facts.pointers}
    plan.repoint = [each._replace(was=now.get(name, b"")) for name, each in recorded.items()]
    plan.repoint += [each for each in others if since and each.name not in recorded]
    return plan


def _spares(facts: Facts, step: int) -> list[Generation]:
    """Return the good saves of a step that are out of the tree. This branch's latest and fullest is first."""
    deleted = [g for g in facts.checkpoints if g.state is State.DELETED]
    found = (g for g in (*deleted, *facts.left_behind) if g.info.step == step and not g.info.staging)
    return sorted(
        filter(facts.is_good, found),
        key=lambda g: (not g.info.rolled_back, g.has_step_name, g.saved_at, len(g.files), g.order),
        reverse=True,
    )


def _not_resumable(g: Generation) -> CkptfsError:
    why = (g.info.fault or "it is damaged or holds NaNs").rstrip(".")
    return CkptfsError(f"No job could resume from {show(g.path)}: {why}. Choose another step.")


def _no_such_step(facts: Facts, step: int) -> CkptfsError:
    run = show(facts.run.path)
    for g in (g for g in facts.shown if g.info.step == step):
        return _not_resumable(g)
    every = (g for g in (*facts.checkpoints, *facts.left_behind) if g.whole or g.info.rolled_back)
    steps = {g.info.step for g in every if g.info.step is not None and not g.info.fault} - {step}
    if not steps:
        return UsageError(f"No good checkpoint in {run} has a step, so it cannot be rolled back to one.")
    near = sorted(sorted(steps, key=lambda each: abs(each - step))[:_STEPS_NAMED])
    return UsageError(
        f"{run} has no good checkpoint of step {step}, so nothing was changed. "
        f"Choose another, such as {', '.join(map(str, near))}."
    )


def _is_copy_of_newest(generation: Generation) -> bool:
    return follows_newest(split(generation.path)[1]) and not generation.has_step_name


def _is_later(g: Generation, anchors: Sequence[Generation]) -> bool:
    """Whether a resume could prefer it to the `anchors`, which are of one step."""
    if g.info.step is not None and g.info.step > (anchors[0].info.step or 0):
        return True
    if g.visible and _is_copy_of_newest(g):
        return True
    goes_on = any(g.info.series == a.info.series for a in anchors)
    may_be_resumed = goes_on or (g.evidence.has_optimizer and not BEST.search(g.name))
    return may_be_resumed and g.saved_at > max(a.saved_at for a in anchors) and not has_time_of_copy(g)


def _source_of_copy(last: Generation, targets: Sequence[Generation], step: int) -> Generation:
    """Choose what to put under a name such as `last.ckpt`. With nothing there, a job would start afresh."""

    def distance(g: Generation) -> float:
        return abs(g.info.size - last.info.size) / max(last.info.size, 1)

    same_kind = [g for g in pointers.alike(split(last.path)[1], targets) if is_loose(g) == is_loose(last)]
    options = [g for g in same_kind if not last.whole or distance(g) < _LIKE_SIZE]
    if not options:
        raise CkptfsError(
            f"A job may resume from {show(last.path)}, and no checkpoint of step {step} is like it, so "
            "nothing was changed. If your job does not need it, move it out of the run first."
        )
    return min(options, key=distance)


def _repoint(facts: Facts, plan: RollbackPlan, targets: Sequence[Generation]) -> list[Repoint]:
    """Turn the pointers that follow the newest checkpoint, and remove any other that would dangle."""
    stays = [g for g in facts.shown if g.whole and g not in plan.set_aside and g.path not in plan.bring_back]
    heads = {g.info.series: g for g in (*stays, *targets)}
    known = {g.name: g.info.series for g in facts.checkpoints}
    there = _names_afterwards(facts.run.names, plan)
    changes = []
    for pointer in facts.pointers:
        name, was = os.fsencode(pointer.name), os.fsencode(pointer.target)
        head = heads.get(known.get(pointer.target) or names.parse(pointer.target).series)
        goes = was in facts.run.names and was not in there
        if not (follows_newest(name) or pointer.name in _ALSO_FOLLOW):
            changes += [Repoint(name, pointer.kind, was, None)] * goes
        elif head in targets or goes or (pointer.kind == "text" and was not in there):
            fallback = max(pointers.alike(name, targets), key=ranking.by_time, default=None)
            to = head if head in targets else fallback or head
            if to is None or to.name != pointer.target:
                changes.append(Repoint(name, pointer.kind, was, to))
    turned = [each for each in changes if follows_newest(each.name)]
    completed = pointers.completed(facts.run, list(targets), plan.set_aside, there, turned)
    return list({each.name: each for each in (*completed, *changes)}.values())


def _names_afterwards(now: Collection[bytes], plan: RollbackPlan) -> set[bytes]:
    return {*now} - {split(g.path)[1] for g in plan.set_aside} | {split(path)[1] for path in plan.bring_back}


def _warnings(plan: RollbackPlan, targets: Sequence[Generation]) -> Iterator[str]:
    later = [g for g in plan.set_aside if g.whole]
    if any(g.evidence.has_optimizer for g in later) and not any(g.evidence.has_optimizer for g in targets):
        yield f"{show(targets[0].path)} has no optimizer state, which the later checkpoints have."
    yield from (f"{show(g.path)} is not exact: it has {g.rounding}." for g in targets if g.rounding)
    series = {g.info.series for g in targets}
    lacking = {g.info.series: g for g in later if g.has_step_name and g.info.series not in series}
    for g in lacking.values():
        yield f"There is no checkpoint like {show(g.path)} of step {plan.step}. Check that none is needed."
