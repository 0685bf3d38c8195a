"""The verdicts on a run's saves, as a pure function of its history.

docs/reference/healing.md has the rules as a table. What a layout merely expects never outweighs evidence that
a save was finished.
"""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import islice, takewhile, zip_longest
from typing import NamedTuple

from msgspec.structs import replace

from ckptfs.model import lineage
from ckptfs.repository.evidence import Ending, Mark
from ckptfs.repository.generation import Generation
from ckptfs.repository.judgement import Evidence, File, Verdict
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.checkpoints.jobs import PHRASES, Jobs
from ckptfs_lifecycle.checkpoints.saves import Files, Save, Writer, is_open_marker, saves_in, writers_of
from ckptfs_lifecycle.checkpoints.timeline import Change, Timeline, in_order, next_stage
from ckptfs_lifecycle.layouts.contents import is_training_state

COMPARED = 3
"""A save is compared with this many finished ones before it."""
_CALLBACK_NS = 60 * 10**9


class Judgement(NamedTuple):
    evidence: Evidence
    """The generation's own, with the conclusions filled in."""
    whole: bool


class _Ruling(NamedTuple):
    verdict: Verdict
    reason: str
    ending: Ending
    final: bool
    doubted: bool = False

    @property
    def is_whole(self) -> bool:
        """A doubt counts for nothing if the mount could neither see the job fail nor see it finish."""
        excused = not self.doubted or self.ending in (Ending.IMPORTED, Ending.DETACHED)
        return self.verdict is Verdict.FINISHED or (self.verdict is Verdict.UNCONFIRMED and excused)


def judge(history: Sequence[Generation]) -> dict[int, Judgement]:
    """Return, by id, the judgement of each generation whose verdict was not final.

    `history` needs only those, what was at their paths, and the last few finished saves of their series.
    """
    jobs = Jobs(history)
    saves = saves_in(history, jobs)
    timeline, judged = Timeline(saves, jobs), {}
    for save in saves:
        if not all(g.is_final for g in save.members):
            change = timeline.place(save)
            ruling = (_rule_on_edit if change.is_edit else _rule_on_save)(timeline, save, change)
            save.finished, save.whole = ruling.verdict is Verdict.FINISHED, ruling.is_whole
            for g in save.members:
                wrote, saved_at = ([], g.mtime) if save.is_loose else (save.wrote, save.saved_at)
                found = replace(g.evidence, save=save.id, wrote=wrote, saved_at=saved_at, **ruling._asdict())
                judged[g.id] = Judgement(found, save.whole)
        else:  # What version 0.1.0 called whole is finished.
            known = save.evidence
            save.whole = not any(g.info.fault for g in save.members)
            save.finished = save.whole and (known.verdict is Verdict.FINISHED or not known.seen)
            save.id, save.saved_at = known.save or save.order[0], save.first.saved_at
            save.wrote = known.wrote or in_order(save.files)
        timeline.add(save)
    return judged


def _rule_on_save(timeline: Timeline, save: Save, change: Change) -> _Ruling:
    """Judge a save by proofs of a fault, then by evidence that it finished, then by the doubts left."""
    own, earlier = change.own, timeline.earlier(save, change)
    models = _models(earlier)
    usual = _usual_files(models)
    if save.has_step_name and usual and save.forms(own).isdisjoint(models[0].forms(usual)):
        own = {**change.fresh, **own}  # To add a file to what a crash left is not to save it again.
    tensors = sorted((file for file in own.values() if file.tensors), key=lambda file: file.serial)
    writers = writers_of(own.values())
    regular = _regular_writers(earlier, writers)
    team = {file.job for file in tensors or own.values()} or set(save.evidence.removers.values())
    team |= {job for job, _ in regular}
    ending, is_over = timeline.jobs.ending(team), timeline.jobs.are_over(team)
    if proof := save.proof(own):
        return _Ruling(Verdict.BROKEN, proof, ending, is_over)

    failed = [name for name, file in own.items() if file.marks & Mark.WRITE_FAILED]
    left_open = [n for n, file in own.items() if file.marks & Mark.LEFT_OPEN and not is_open_marker(n, file)]
    unfilled = [name for name, file in own.items() if file.marks & Mark.UNFILLED]
    written = save.forms(own)
    missing = [name for name in usual if written.isdisjoint(models[0].aliases(name))]
    lacks = None if any(model.evidence.lacks for model in models) else save.evidence.lacks
    is_open, stage = save.first.info.writing, next_stage(save, team)
    all_closed = regular <= writers and not is_open

    if tensors and not (failed or left_open):
        if usual and models[0].finished and not (missing or lacks or unfilled):
            return _Ruling(Verdict.FINISHED, "it has every file that the saves before it have", ending, True)
        if all_closed and not (lacks or unfilled) and (act := _last_act(save, change, models, team)):
            return _Ruling(Verdict.FINISHED, f"its job {act} after writing its tensors", ending, True)
        if save.has_step_name or not stage:
            who = [tensors[-1].job, *(regular if save.has_step_name else ())]
            went_on = not stage and timeline.wrote_after(save, max(f.serial for f in own.values()), who)
            if missing and save.has_step_name and timeline.saves_overlap(save, tensors[-1]):
                went_on = False  # It saves in the background, so it may be at work on both.
        else:
            went_on = not unfilled and any(file.serial not in stage.content for file in tensors)
        if all_closed and (went_on or (not stage and _moved_on(timeline, tensors, regular, earlier))):
            return _Ruling(Verdict.FINISHED, "its job went on to the next save", ending, True)
    if ending.is_good and tensors and not (failed or stage or is_open):
        return _Ruling(Verdict.FINISHED, PHRASES[ending], ending, is_over)

    doubts = [
        *(f"a write to {name} failed" for name in failed),
        *(f"{name} may be incomplete" for name in left_open + unfilled),
        *(f"{name} was not written, as it was in the saves before" for name in missing),
        *filter(None, [lacks]),
        *["it has no tensors"] * (not tensors),
        *["it is only the start of a save"] * bool(stage and save.content <= stage.content),
    ]
    reason = (
        f"{doubts[0] if doubts else 'there is no finished save to compare it with'}, and {PHRASES[ending]}"
    )
    return _Ruling(Verdict.UNCONFIRMED, reason, ending, is_over, bool(doubts))


def _rule_on_edit(timeline: Timeline, save: Save, change: Change) -> _Ruling:
    """Judge an edit. The save keeps its verdict, unless the edit may start a new save or a deletion."""
    base, fresh = change.base, change.fresh
    assert base is not None
    gone = [
        name
        for name, file in base.files.items()
        if name not in save.files and file.serial not in save.content and not drafts.is_lock(name)
    ]
    editors = {file.job for file in fresh.values()} | {_remover(save, name) for name in gone}
    ending = timeline.jobs.ending(editors) if editors else base.evidence.ending
    is_over = timeline.jobs.are_over(editors)
    models = _models(timeline.earlier(save, change))
    needed = [name for name in fresh if name in base.files or (models and _all_wrote(models, save, name))]
    if proof := save.proof(needed):
        return _Ruling(Verdict.BROKEN, proof, ending, is_over)

    gone = [name for name in gone if _all_wrote(models, base, name)]
    trains = any(timeline.wrote_tensors_after(editors, 0))
    went_on = all(timeline.wrote_tensors_after(editors, max(e.ctime for e in save.first.files.values())))
    crashed = ending in (Ending.FAILED, Ending.LOST) or (trains and ending.is_bad)
    is_slimmed = all(map(is_training_state, gone)) and not (trains and timeline.is_last_whole(base))
    rewritten = [name for name in fresh if name in base.files]
    begins_save = trains and not save.has_step_name and not (ending.is_good or went_on)
    begins_save |= _opens_next_save(save, base, rewritten, editors)
    doubts = [
        *(f"{name} was written again" for name in rewritten if begins_save and name != _marker([base])),
        *(
            f"{name} may be incomplete"
            for name in rewritten
            if crashed
            and fresh[name].marks & Mark.LEFT_OPEN
            and (begins_save or not is_open_marker(name, fresh[name]))
        ),
        *(f"{name} was deleted" for name in gone if crashed and not (is_slimmed or went_on)),
        *["its tensors were deleted"] * (not any(file.tensors for file in save.files.values())),
    ]
    if doubts:
        return _Ruling(Verdict.UNCONFIRMED, f"{doubts[0]}, and {PHRASES[ending]}", ending, is_over, True)
    if not base.finished:
        ruling = _rule_on_save(timeline, save, change)
        return ruling._replace(final=ruling.final and is_over)
    if trains and not (went_on or ending.is_good) and (lost := [n for n in gone if not is_training_state(n)]):
        return _Ruling(Verdict.FINISHED, f"it was finished, but {lost[0]} was deleted", ending, is_over, True)
    reason = "it was finished, and has been edited since" if editors else "it was finished"
    return _Ruling(Verdict.FINISHED, reason, ending, is_over or went_on)


def _moved_on(
    timeline: Timeline, tensors: Sequence[File], regular: set[Writer], earlier: Sequence[Save]
) -> bool:
    """Whether the last writer has gone on to saves elsewhere, and no other can still owe this one a file."""
    last, jobs = tensors[-1], timeline.jobs
    others = {file.job for file in tensors} | {job for old in earlier[:1] for job, _ in old.writers}
    beside = [jobs[job] for job in others - {last.job} if jobs.overlap(job, last.job)]
    is_alone = regular <= writers_of([last]) and all(job.ending.is_good for job in beside)
    return is_alone and timeline.moved_on(last)


def _opens_next_save(save: Save, base: Save, rewritten: Sequence[str], editors: set[int]) -> bool:
    """Whether a file that saves begin with was written again, and its job then overwrote the tensors."""
    stage = None if save.has_step_name else next_stage(save, editors)
    first = takewhile(lambda name: not (name in base.files and base.files[name].tensors), base.wrote)
    return stage is not None and any(save.files[n].serial in stage.content for n in first if n in rewritten)


def _models(earlier: Sequence[Save]) -> list[Save]:
    """Return the saves to compare with: the last finished ones, or else those with nothing against them."""
    found = [old for old in earlier if old.finished] or [old for old in earlier if old.whole]
    saves_by = Counter(job for old in earlier for job in {job for job, _ in old.writers})

    def is_revision(old: Save, before: Save) -> bool:
        """Whether it rewrote a part of a fixed name's files, as a converter or a callback does.

        A converter's job saves nothing else. A callback comes at once, and skips files that are not frozen.
        """
        if old.has_step_name or not old.wrote_forms < before.wrote_forms:
            return False
        skipped = before.wrote_forms - old.wrote_forms
        is_callback = old.saved_at - before.saved_at < _CALLBACK_NS and any(
            each is not before and skipped & each.wrote_forms for each in earlier
        )
        return is_callback or all(saves_by[job] == 1 for job, _ in old.writers)

    return list(
        islice((a for a, b in zip_longest(found, found[1:]) if not (b and is_revision(a, b))), COMPARED)
    )


def _usual_files(models: Sequence[Save]) -> list[str]:
    """Return the files that all these saves wrote, by their names in the first."""
    wrote = models[0].wrote if models else ()
    return [name for name in wrote if _all_wrote(models, models[0], name) and not drafts.is_lock(name)]


def _all_wrote(models: Sequence[Save], save: Save, name: str) -> bool:
    return all(save.aliases(name) & model.wrote_forms for model in models)


def _marker(models: Sequence[Save]) -> str | None:
    """Return the small file with which all these saves ended."""
    lasts = {model.wrote[-1] if model.wrote else "" for model in models}
    file = models[0].files.get(name := lasts.pop()) if len(lasts) == 1 else None
    return name if file and not file.tensors else None


def _follows_tensors(save: Save, own: Files, name: str) -> bool:
    if is_open_marker(name, own[name]):
        return save.first.files[os.fsencode(name)].mtime >= save.saved_at
    return all(file.serial < own[name].serial for file in own.values() if file.tensors)


def _last_act(save: Save, change: Change, models: Sequence[Save], team: set[int]) -> str | None:
    """Say what its job did after the tensors, if that is how saves end."""
    if (name := _marker(models) or "") in change.own and _follows_tensors(save, change.own, name):
        return f"wrote {name}"
    if save.evidence.renamed_by in team - {0}:
        return "renamed it"
    return "pointed to it" if any(g.evidence.pointed_by in team - {0} for g in save.members) else None


def _regular_writers(earlier: Sequence[Save], writers: set[Writer]) -> set[Writer]:
    """Return the processes that wrote in each of the last two saves, if this save is theirs too."""
    regular = set.intersection(*(old.writers for old in earlier[:2])) if earlier else set()
    return regular if regular & writers else set()


def _remover(save: Save, name: str) -> int:
    removers = save.evidence.removers
    return next(
        (removers[above] for above in lineage(os.fsencode(name))[::-1] if above in removers),
        removers.get(b"", 0),
    )
