"""Decide which of a run's checkpoints a policy keeps. These functions use no clock and no catalog.

"Newest" has two orderings, by time and by step. They differ when a job was rolled back or its files were
copied. Each rule is applied under both, and a checkpoint is deleted only if neither keeps it. After a
rollback, keep-last also counts along the branch that was saved last.
"""

import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, tzinfo
from fnmatch import fnmatchcase

from ckptfs.config.retention import ALL, Policy
from ckptfs.errors import UsageError
from ckptfs.text.units import as_datetime

NEWEST_GOOD = "newest good"
UNSURE = "unsure of its number"
NEVER_THINNED = 2

_PERIODS: dict[str, Callable[[datetime], Hashable]] = {
    "hourly": lambda moment: (moment.date(), moment.hour, moment.utcoffset()),  # an hour can repeat
    "daily": lambda moment: moment.date(),
    "weekly": lambda moment: moment.isocalendar()[:2],
    "monthly": lambda moment: (moment.year, moment.month),
}


@dataclass(frozen=True)
class Candidate:
    path: str
    """Unique in the run."""
    step: int | None
    time: float
    """When it was saved, in seconds since the epoch."""
    size: int
    metrics: Mapping[str, float] = field(default_factory=dict)
    good: bool = True
    """A bad checkpoint never takes a good one's place in a rule."""
    protected: tuple[str, ...] = ()
    """Why no policy may touch it, such as "pinned"."""
    weights_only: bool = False
    """Its optimizer state has already been dropped."""
    may_be_good: bool = False
    """It is not good, but may load. It is kept wherever a good one would be, beside those that are."""
    save: Hashable = None
    """Equal for the loose files of one save, which are kept or deleted together."""


@dataclass(frozen=True)
class Verdict:
    candidate: Candidate
    kept_by: tuple[str, ...]
    """Empty if the checkpoint may be deleted."""
    thin: bool
    """It is kept, and may lose its optimizer state."""
    round: bool = False
    """It is kept, and its optimizer state may be rounded."""


def policy_for(run: str, policies: Iterable[Policy]) -> Policy | None:
    """Return the first policy whose pattern matches the run's path. The mount's root is `.`."""
    run = posixpath.normpath(run.strip("/"))
    return next((each for each in policies if each.path == run or fnmatchcase(run, each.path)), None)


def plan_run(
    run: Sequence[Sequence[Candidate]], policy: Policy, now: float, tz: tzinfo | None = None
) -> list[Verdict]:
    """Apply the rules to each series of a run, and `max_size` to them all together.

    A series that lacks the policy's metric or steps, as `last.pt` may, is kept whole.
    """
    check_applies([each for series in run for each in series], policy)
    rules = replace(policy, max_size=None)
    verdicts = [verdict for series in run for verdict in _plan_or_keep(series, rules, now, tz)]
    verdicts = _with_whole_saves(verdicts)
    if policy.max_size is None:
        return verdicts
    safe = {_save(v.candidate) for v in verdicts if NEWEST_GOOD in v.kept_by or v.candidate.protected}
    kept = [
        replace(v.candidate, protected=v.kept_by) if _save(v.candidate) in safe else v.candidate
        for v in verdicts
        if v.kept_by
    ]
    fits = {
        _save(v.candidate) for v in plan_prune(kept, Policy(max_size=policy.max_size), now, tz) if v.kept_by
    }
    return [v if _save(v.candidate) in fits else Verdict(v.candidate, (), False) for v in verdicts]


def plan_archive(
    run: Sequence[Sequence[Candidate]], policy: Policy, now: float, tz: tzinfo | None = None
) -> dict[str, tuple[str, ...]]:
    """Return the `keep_` rules that select each checkpoint of a run, for those that any selects.

    What a job has deleted stays only by such a rule, so one that cannot match keeps nothing and hinders no
    other. `max_size` then drops the oldest saves that are not protected.
    """
    reasons = defaultdict[str, dict[str, None]](dict)
    for series in run:
        good_readings = _orderings([each for each in series if each.good])
        selections = [("keep-last", _branch(good_readings[0], policy.keep_last))]
        for reading, good in zip(_orderings(series), good_readings, strict=True):
            selections += _rules(reading, good, policy, now, tz)
        for rule, kept in selections:
            for each in kept if rule.startswith("keep-") else ():
                reasons[each.path][rule] = None
    every = [each for series in run for each in series]
    saves = {_save(each) for each in every if each.path in reasons}
    kept = [each for each in every if _save(each) in saves]
    if policy.max_size is not None:
        safe = {each.path for each in every if each.protected}
        readings = _orderings([each for each in every if each.protected or _save(each) in saves])
        over = set.intersection(*(_over_budget(reading, safe, policy.max_size) for reading in readings))
        saves = {_save(each) for each in kept if each.path not in over}
    return {c.path: tuple(reasons[c.path]) or ("part of a kept save",) for c in kept if _save(c) in saves}


def _plan_or_keep(
    series: Sequence[Candidate], policy: Policy, now: float, tz: tzinfo | None
) -> list[Verdict]:
    try:
        return plan_prune(series, policy, now, tz)
    except UsageError:
        return plan_prune(series, Policy(), now, tz)


def _save(candidate: Candidate) -> Hashable:
    return candidate.path if candidate.save is None else (candidate.save,)


def _with_whole_saves(verdicts: list[Verdict]) -> list[Verdict]:
    """Keep every file of a save of which one file is kept, and round a save only if all of it may be."""
    exact = {_save(v.candidate) for v in verdicts if not v.round}
    verdicts = [replace(v, round=False) if _save(v.candidate) in exact else v for v in verdicts]
    kept = {_save(v.candidate): v.candidate.path for v in verdicts if v.kept_by}
    return [
        replace(v, kept_by=(f"saved with {kept[save]}",)) if not v.kept_by and save in kept else v
        for v in verdicts
        for save in [_save(v.candidate)]
    ]


def plan_prune(
    candidates: Sequence[Candidate], policy: Policy, now: float, tz: tzinfo | None = None
) -> list[Verdict]:
    """Say for each checkpoint, in the order given, which rules keep it. `tz` None is local time."""
    check_applies(candidates, policy)
    readings = _orderings(candidates)
    good_readings = _orderings([each for each in candidates if each.good])
    reasons = {each.path: dict.fromkeys(each.protected) for each in candidates}
    for reading, good in zip(readings, good_readings, strict=True):
        for rule, kept in _rules(reading, good, policy, now, tz):
            for each in kept:
                reasons[each.path][rule] = None
    for each in _branch(good_readings[0], policy.keep_last):
        reasons[each.path]["keep-last"] = None
    if any(each.may_be_good for each in candidates):
        hoped = [replace(each, good=each.good or each.may_be_good, may_be_good=False) for each in candidates]
        verdicts = _plan_or_keep(hoped, replace(policy, max_size=None), now, tz)
        for each, verdict in zip(candidates, verdicts, strict=True):
            if each.may_be_good:
                reasons[each.path] |= {rule: None for rule in verdict.kept_by if rule != NEWEST_GOOD}

    if policy.max_size is not None:
        safe = {each.path for each in candidates if each.protected or NEWEST_GOOD in reasons[each.path]}
        by_time, by_step = (
            _over_budget([each for each in reading if reasons[each.path]], safe, policy.max_size)
            for reading in readings
        )
        for path in by_time & by_step:
            reasons[path].clear()

    resumable = [[each for each in good if not each.weights_only] for good in good_readings]
    thinnable = set.intersection(*({each.path for each in good[NEVER_THINNED:]} for good in resumable))
    thinnable -= {each.path for each in _branch(resumable[0], NEVER_THINNED)}

    def may_shrink(each: Candidate, age: float | None) -> bool:
        old = age is not None and now - each.time > age
        return old and each.path in thinnable and bool(reasons[each.path]) and not each.protected

    ages = policy.weights_only_after, policy.round_optimizer_after
    return [Verdict(c, tuple(reasons[c.path]), *(may_shrink(c, age) for age in ages)) for c in candidates]


def check_applies(candidates: Sequence[Candidate], policy: Policy) -> None:
    """Refuse a rule that cannot match anything, because it would delete what it was meant to keep."""
    good = [each for each in candidates if each.good]
    if good and policy.keep_best and not _best(good, policy):
        names = ", ".join(sorted({name for each in good for name in each.metrics})[:20])
        advice = f"Choose one of {names}." if names else "They record no metrics; drop keep-best."
        raise UsageError(
            f"No good checkpoint in the run of {good[0].path} has a value for {policy.metric}, "
            f"so nothing was deleted. {advice}"
        )
    if good and policy.keep_every and all(each.step is None for each in good):
        raise UsageError(
            f"No good checkpoint in the run of {good[0].path} has a step, so nothing was deleted. "
            "Drop keep-every."
        )


def _orderings(candidates: Sequence[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
    """Sort newest first, by time and by step. A checkpoint with no step keeps its place in time."""
    by_time = sorted(candidates, key=lambda each: (each.time, each.step or 0, each.path), reverse=True)
    stepped = [each for each in by_time if each.step is not None]
    highest = iter(sorted(stepped, key=lambda each: each.step or 0, reverse=True))
    return by_time, [each if each.step is None else next(highest) for each in by_time]


def _branch(by_time: list[Candidate], count: int) -> list[Candidate]:
    """Return the newest of the branch that was saved last: those that no later save has gone back behind."""
    branch: list[Candidate] = []
    lowest = math.inf
    for each in by_time:
        if each.step is None or each.step <= lowest:
            branch.append(each)
            lowest = lowest if each.step is None else each.step
    return _first(branch, count)


def _rules(
    everything: list[Candidate], good: list[Candidate], policy: Policy, now: float, tz: tzinfo | None
) -> Iterator[tuple[str, list[Candidate]]]:
    """List each rule's name with what it keeps under one ordering. Both lists are newest first."""
    yield NEWEST_GOOD, good[:1]
    if not policy.selects:
        yield "no keep rule" if policy.max_size is None else "max-size", everything
    # Until a good save follows them, bad ones are the only record of the latest work.
    yield "after the newest good", [each for each in _before(everything, good[:1]) if not each.good]
    yield "keep-last", _first(good, policy.keep_last)
    if policy.keep_within:
        yield "keep-within", [each for each in everything if now - each.time <= policy.keep_within]
    for name, period in _PERIODS.items():
        if count := getattr(policy, f"keep_{name}"):
            newest: dict[Hashable, Candidate] = {}
            for each in good:
                newest.setdefault(period(_moment(each.time, tz)), each)
            yield f"keep-{name}", _first(list(newest.values()), count)
    if every := policy.keep_every:
        yield "keep-every", [each for each in good if each.step is not None and each.step % every == 0]
    yield "keep-best", _first(_best(good, policy), policy.keep_best)


def _before(ordered: list[Candidate], stop: list[Candidate]) -> list[Candidate]:
    return ordered[: ordered.index(stop[0])] if stop else ordered


def _first(ordered: list[Candidate], count: int) -> list[Candidate]:
    return ordered if count == ALL else ordered[:count]


def _moment(time: float, tz: tzinfo | None) -> datetime:
    moment = as_datetime(time, tz)
    return moment if tz else moment.astimezone()


def _best(newest_first: list[Candidate], policy: Policy) -> list[Candidate]:
    """Sort by the metric, best first. The newer checkpoint wins a tie."""
    metric = policy.metric or ""
    scored = [each for each in newest_first if math.isfinite(each.metrics.get(metric, math.nan))]
    return sorted(scored, key=lambda each: each.metrics[metric], reverse=policy.mode == "max")


def _over_budget(newest_first: list[Candidate], safe: set[str], budget: int) -> set[str]:
    total = sum(each.size for each in newest_first)
    dropped = set()
    for each in reversed(newest_first):
        if total > budget and each.path not in safe:
            dropped.add(each.path)
            total -= each.size
    return dropped
