"""Decide how to heal a run. This is pure: healer.py gathers the facts and acts."""

from dataclasses import dataclass, field

from ckptfs.model import join, show, split
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.judgement import Verdict
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.heal import pointers
from ckptfs_lifecycle.heal.pointers import Repoint
from ckptfs_lifecycle.heal.run import Run
from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.pointer_files import follows_newest


@dataclass
class HealPlan:
    set_aside: list[Generation] = field(default_factory=list)
    reasons: dict[int, str] = field(default_factory=dict)
    bring_back: dict[bytes, Generation] = field(default_factory=dict)
    """By the path that each is to have."""
    repoint: list[Repoint] = field(default_factory=list)
    in_progress: list[Generation] = field(default_factory=list)
    doubtful: list[Generation] = field(default_factory=list)
    """A resume would pick these, and there is nothing better to offer it."""
    could_undelete: Generation | None = None
    starts_afresh: bool = False

    @property
    def acts(self) -> bool:
        return bool(self.set_aside or self.bring_back or self.repoint)

    @property
    def would_meet_a_save(self) -> bool:
        """Whether a living job may write the rest of a save into the checkpoint that takes its place."""
        return any(
            not set(back.evidence.wrote) <= set(bad.evidence.wrote)
            and any(job.ending in (Ending.RUNNING, Ending.IDLE) for job in bad.evidence.jobs.values())
            for bad in self.set_aside
            if (back := self.bring_back.get(bad.path))
        )


def plan_healing(run: Run, *, after_read: bool = False) -> HealPlan:
    """Decide what to set aside, bring back and repoint in a run.

    With `after_read`, a read has just failed and a job may be running. Then only unfit checkpoints are set
    aside, however old they are.
    """
    plan, left = HealPlan(), list[Generation]()
    for series in ranking.in_series(run.generations):
        left += _heal_series(run, series, plan, after_read=after_read)
    if rest := _rest_of_saves(run, plan):
        return plan_healing(run._replace(unfit={**run.unfit, **rest}), after_read=after_read)
    plan.bring_back |= _deleted_with(run, plan, left)
    left = [g for g in left if g.whole]
    there = set(run.names) - {split(g.path)[1] for g in plan.set_aside}
    # A torn `last.ckpt` was a copy of the newest checkpoint. With no version before it, make that copy.
    copies = [name for g in plan.set_aside if is_loose(g) and follows_newest(name := split(g.path)[1])]
    copies += [name for name, kind in dict(pointers.missing(run, left)).items() if kind == "copy"]
    for name in copies if not plan.in_progress or after_read else ():
        if name not in there and (sources := pointers.alike(name, left)):
            plan.bring_back.setdefault(join(run.path, name), ranking.newest(sources)[-1])
    if not plan.in_progress:
        there |= {split(path)[1] for path in plan.bring_back}
        plan.repoint = pointers.repoint(run, left, plan.set_aside, there)
        if not left and not plan.doubtful:
            earlier = (g for g in run.generations if g.state is State.QUARANTINED and not g.info.pruned)
            plan.starts_afresh = bool(plan.set_aside) or any(earlier)
            plan.could_undelete = max(run.spares(run.generations), key=ranking.by_step, default=None)
    return plan


def _heal_series(run: Run, series: list[Generation], plan: HealPlan, *, after_read: bool) -> list[Generation]:
    """Add to the plan, and return the checkpoints that a resume may pick afterwards."""
    shown = [g for g in series if g.visible and (not g.info.staging or g.id in run.lost)]
    suspect = [g for g in shown if not g.info.accepted and (g.id in run.unfit or _is_in_doubt(run, g))]
    sound = [g for g in shown if g not in suspect]
    writing = [g for g in series if g.visible and _is_in_progress(run, g, after_read=after_read)]
    plan.in_progress += writing
    if after_read or writing:  # Beside a save, a partial checkpoint may be on its way in or out.
        suspect = [
            g for g in suspect if (g.whole and g.id in run.unfit) or (g.id in run.lost and not writing)
        ]
    spares, heads, vacated = run.spares(series), ranking.newest(sound), list[Generation]()
    for bad in suspect:
        is_unfit, jobs = bad.id in run.unfit, {*bad.evidence.jobs, *run.last_jobs}
        spares = [
            g for g in spares if not (_is_only_its_start(g, bad, series) or _is_abandoned(g, bad, sound))
        ]
        wanted = [g for g in spares if is_unfit or ranking.was_replaced_by(g, jobs)]
        before = [g for g in wanted if g.path == bad.path][-1:]
        is_torn = ranking.overwritten([*before, bad]) is not None
        is_picked = run.points_to(bad) or bad in ranking.newest([bad, *heads])
        if not (after_read or is_torn or is_picked or bad.id in run.lost):
            continue
        crashed = run.is_bad(bad.evidence.ending)
        has_fallback = bool(before or any(g.whole for g in sound) or (crashed and wanted))
        is_broken = bad.evidence.verdict is Verdict.BROKEN
        goes = (
            (crashed or is_broken) if has_fallback else crashed and (is_broken or bad.evidence.lacks_commit)
        )
        if not (is_unfit or goes):
            plan.doubtful.append(bad)
            continue
        plan.set_aside.append(bad)
        plan.reasons[bad.id] = run.unfit.get(bad.id) or bad.info.fault or bad.evidence.reason
        if before:
            plan.bring_back[bad.path] = before[0]
        (sound if before else vacated).append(before[0] if before else bad)
    if not sound and any(g.id in run.unfit for g in vacated):  # The policy counted on what proved unfit.
        spares = run.spares(series, pruned=True)
    if not writing and (spare := _rotated_too_soon(run, spares, sound, vacated)):
        plan.bring_back[spare.path] = spare
        sound.append(spare)
    plan.doubtful += filter(_is_unconfirmed_after_crash, () if after_read else ranking.newest(sound)[-1:])
    return sound


def _is_in_doubt(run: Run, generation: Generation) -> bool:
    return not generation.whole or (generation.evidence.doubted and run.is_bad(generation.evidence.ending))


def _is_only_its_start(stage: Generation, bad: Generation, series: list[Generation]) -> bool:
    """Whether `stage` is only the first part of the save `bad`, and passed for finished too soon.

    That shows if the save went on to write a file that other saves have too.
    """
    added = (
        set(bad.evidence.wrote) - set(stage.evidence.wrote)
        if stage.evidence.save == bad.evidence.save
        else ()
    )
    others = (g for g in series if added and g.whole and g.evidence.save != bad.evidence.save)
    return any(name in added for g in others for name in g.evidence.wrote)


def _is_in_progress(run: Run, generation: Generation, *, after_read: bool) -> bool:
    if generation.info.writing:
        return code_of(generation.info.fault) is not FaultCode.UNREADABLE
    is_alive = generation.evidence.ending in (Ending.RUNNING, Ending.IDLE) and not (
        run.explicit or after_read
    )
    return is_alive and not generation.whole and generation.id not in run.unfit


def _is_unconfirmed_after_crash(generation: Generation) -> bool:
    """Whether to warn of a checkpoint that nothing confirms. A single file need only be closed and whole."""
    known = generation.evidence
    is_unconfirmed = known.verdict is Verdict.UNCONFIRMED and not generation.info.accepted
    return is_unconfirmed and (known.doubted or (known.ending.is_bad and not is_loose(generation)))


def _rest_of_saves(run: Run, plan: HealPlan) -> dict[int, str]:
    """Return the loose files that were saved with one that goes, since an earlier save will replace it."""

    def has_earlier(generation: Generation) -> bool:
        series = (g for g in run.generations if g.info.series == generation.info.series and g.whole)
        return any(g.saved_at < generation.saved_at and g.id not in run.unfit for g in series)

    going = {g.evidence.save: g for g in plan.set_aside if g.evidence.save and is_loose(g) and has_earlier(g)}
    return {
        g.id: f"it was saved with {show(split(going[g.evidence.save].path)[1])}"
        for g in (run.generations if going else ())
        if g.evidence.save in going and g.visible and g.whole and g.id not in run.unfit and has_earlier(g)
    }


def _deleted_with(run: Run, plan: HealPlan, left: list[Generation]) -> dict[bytes, Generation]:
    """Return the loose files that a job deleted from the save that a resume will pick, before it crashed."""
    back = [g for path, g in plan.bring_back.items() if g.path == path]
    is_killed = run.crashed and not {Ending.FAILED, Ending.LOST}.isdisjoint(run.last_jobs.values())
    newest = ranking.newest(left if is_killed and not plan.in_progress else ())[-1:]
    shards = [g for g in newest if names.family(g.name).shard_of]
    saves = {g.evidence.save for g in back + shards if is_loose(g)} - {0}
    spares = (g for g in run.spares(run.generations) if g.evidence.save in saves) if saves else ()
    return {
        g.path: g
        for g in spares
        if split(g.path)[1] not in run.names and ranking.was_replaced_by(g, run.last_jobs)
    }


def _is_abandoned(spare: Generation, bad: Generation, sound: list[Generation]) -> bool:
    """Whether a job deleted a step's checkpoint to go back, and has since finished a save."""
    return ranking.was_made_anew(spare, bad) and any(g.saved_at > spare.saved_at for g in sound)


def _rotated_too_soon(
    run: Run, spares: list[Generation], sound: list[Generation], vacated: list[Generation]
) -> Generation | None:
    """Return the good checkpoint that a job deleted for a save that it never finished, or that is unfit.

    Without a trace of such a save, the user may have deleted it to go back, or to start again.
    """
    staged = [g for g in run.generations if g.visible and g.info.staging]
    attempts = [g for g in vacated + staged if g.id in run.unfit or run.is_bad(g.evidence.ending)]
    jobs = {*run.last_jobs, *(job for g in attempts for job in g.evidence.jobs)}
    is_unfit, crashed = any(g.id in run.unfit for g in attempts), run.crashed
    taken = {join(run.path, name) for name in run.names} - {g.path for g in vacated}
    wanted = [
        spare
        for spare in spares
        if (is_unfit or ranking.was_replaced_by(spare, jobs))
        and (
            any(g.info.step is None or (spare.info.step or 0) <= g.info.step for g in attempts)
            or (crashed and (run.temporary_mtime >= spare.mtime or (run.points_to(spare) and not sound)))
        )
    ]
    best = max(wanted, key=ranking.by_time, default=None)
    return best if best and best.path not in taken and ranking.newest([best, *sound]) == [best] else None
