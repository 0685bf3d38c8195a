import math
import time
from dataclasses import replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.config.retention import Policy, make_policy
from ckptfs.errors import UsageError
from ckptfs_lifecycle.checkpoints.policy import Candidate, plan_prune, plan_run, policy_for

HOUR, DAY = 3600, 86400
NOW = datetime(2025, 6, 15, 12, tzinfo=UTC).timestamp()

# Moments when a clock jumps or a calendar turns.
EDGES = [
    ("America/New_York", "2025-11-02T06:00Z"),
    ("America/New_York", "2025-03-09T07:00Z"),
    ("Australia/Lord_Howe", "2025-04-05T15:00Z"),  # back by half an hour
    ("America/Havana", "2025-11-02T05:00Z"),  # midnight twice
    ("Pacific/Apia", "2011-12-30T10:00Z"),  # a whole day skipped
    ("Asia/Kathmandu", "2020-12-31T18:15Z"),  # a new year within week 53
    ("UTC", "2024-12-30T00:00Z"),  # week 1 begins in December
]


def series(*steps, gap=HOUR):
    """Checkpoints saved in this order, the last one now."""
    return [
        Candidate(f"checkpoint-{step}", step, NOW - gap * (len(steps) - 1 - index), 1000)
        for index, step in enumerate(steps)
    ]


def kept(run, **rules):
    return [each.candidate.step for each in plan_prune(run, make_policy(rules), NOW, UTC) if each.kept_by]


@st.composite
def cases(draw):
    zone, edge = draw(st.sampled_from(EDGES))
    middle = datetime.fromisoformat(edge).timestamp()
    unit = draw(st.sampled_from([600, 5 * HOUR, 3 * DAY]))
    times = draw(st.lists(st.integers(-15, 15), max_size=12, unique=True))
    in_order = draw(st.booleans())
    steps = [tick + 15 for tick in times] if in_order else draw(st.permutations(range(len(times))))
    run = [
        Candidate(
            f"c{step}",
            step,
            middle + tick * unit,
            draw(st.integers(1, 9)),
            {"loss": draw(st.integers(0, 4))},
            good=draw(st.integers(0, 4)) > 0,
            protected=() if draw(st.integers(0, 7)) else ("pinned",),
        )
        for step, tick in zip(steps, times, strict=True)
    ]
    count = st.sampled_from([0, 0, 0, 1, 2, 4, -1])
    counts = {
        f"keep_{name}": draw(count) for name in ("last", "hourly", "daily", "weekly", "monthly", "best")
    }
    policy = Policy(
        **counts,
        keep_within=draw(st.sampled_from([0, 0, 12 * unit])),
        keep_every=draw(st.sampled_from([0, 0, 5])),
        metric="loss",
        mode=draw(st.sampled_from(["min", "max"])),
    )
    return run, policy, middle + 10 * unit, ZoneInfo(zone)


def model(one, run, policy, now, zone):
    """The rules that keep one checkpoint, found by counting its rivals instead of sorting."""
    rules = set(one.protected)
    if not policy.selects:
        rules.add("no keep rule")
    if policy.keep_within and one.time >= now - policy.keep_within:
        rules.add("keep-within")
    good = [each for each in run if each.good]
    branch = [each for each in good if not any(g.time > each.time and g.step < each.step for g in good)]
    later = sum(each.time > one.time for each in branch)
    if one in branch and (policy.keep_last == -1 or later < policy.keep_last):
        rules.add("keep-last")
    for order in ("time", "step"):
        newer = [each for each in good if getattr(each, order) > getattr(one, order)]
        if not newer:
            rules.add("newest good" if one.good else "after the newest good")
        if not one.good:
            continue
        sign = 1 if policy.mode == "min" else -1
        lead = [(sign * (one.metrics["loss"] - each.metrics["loss"]), each in newer) for each in good]
        rivals = {"last": len(newer), "best": sum(each > (0, False) for each in lead)}
        for name, pattern in {
            "hourly": "%F %H %z",
            "daily": "%F",
            "weekly": "%G %V",
            "monthly": "%Y %m",
        }.items():
            own, *others = (
                datetime.fromtimestamp(each.time, zone).strftime(pattern) for each in (one, *newer)
            )
            if own not in others:
                rivals[name] = len(set(others))
        for name, ahead in rivals.items():
            if (limit := getattr(policy, f"keep_{name}")) == -1 or ahead < limit:
                rules.add(f"keep-{name}")
        if policy.keep_every and one.step % policy.keep_every == 0:
            rules.add("keep-every")
    return rules


@settings(max_examples=300)
@given(cases())
def test_the_plan_agrees_with_the_model_and_a_second_prune_deletes_nothing(case):
    run, *rest = case
    verdicts = plan_prune(*case)
    assert [set(each.kept_by) for each in verdicts] == [model(each, *case) for each in run]
    left = [each.candidate for each in verdicts if each.kept_by]
    assert all(each.kept_by for each in plan_prune(left, *rest))


@settings(max_examples=150)
@given(cases(), st.integers(0, 40))
def test_max_size_and_thinning_spare_what_is_protected(case, budget):
    run, policy, now, zone = case
    verdicts = plan_prune(run, replace(policy, max_size=budget, weights_only_after=0), now, zone)
    left = [each.candidate for each in verdicts if each.kept_by]
    wanted = [each.candidate for each in plan_prune(*case) if each.kept_by]
    safe = [each for each in run if {"pinned", "newest good"} & model(each, *case)]
    assert all(each in left for each in safe) and all(each in wanted for each in left)

    def fits(one, order):
        newer = [each for each in wanted if getattr(each, order) >= getattr(one, order) or each in safe]
        return sum(each.size for each in newer) <= budget

    assert left == [each for each in wanted if each in safe or fits(each, "time") or fits(each, "step")]
    for one in (each.candidate for each in verdicts if each.thin):
        assert one in left and one.good and not one.protected
        assert sum(each.good and each.time > one.time for each in run) >= 2
        assert sum(each.good and each.step > one.step for each in run) >= 2


def test_steps_are_numbers_even_when_times_are_equal():
    assert kept(series(9800, 9900, 10000, gap=0), keep_last=2) == [9900, 10000]


def test_after_a_rollback_both_branches_keep_their_newest():
    assert kept(series(100, 500, 600, 200, 300), keep_last=1) == [600, 300]


def test_after_going_back_the_branch_saved_last_has_its_own_count():
    run = series(50, 100, 200, 300, 400, 150)
    assert kept(run, keep_last=2) == [100, 300, 400, 150]
    verdicts = plan_prune(run, make_policy({"weights_only_after": 0}), NOW)
    assert [each.candidate.step for each in verdicts if each.thin] == [50, 200]


def test_one_that_may_be_good_is_kept_as_if_it_were_and_displaces_none():
    run = [
        replace(each, good=each.step % 2 == 1, may_be_good=each.step % 2 == 0)
        for each in series(*range(1, 8))
    ]
    assert kept(run, keep_last=3) == [3, 5, 6, 7]
    assert kept(run, keep_every=4) == [4, 7]


def test_a_save_goes_only_if_all_its_files_do():
    def left(**rules):
        verdicts = plan_run(ranks, make_policy(rules), NOW)
        return [each.candidate.path for each in verdicts if each.kept_by]

    ranks = [
        [replace(each, path=f"{each.step}.{rank}", save=each.step) for each in series(1, 2, 3, 4)]
        for rank in (0, 1)
    ]
    assert left(max_size="3kB") == ["3.0", "4.0", "3.1", "4.1"]
    ranks[1][0] = replace(ranks[1][0], protected=("pinned",))
    assert left(keep_last=1) == left(max_size="4kB") == ["1.0", "4.0", "1.1", "4.1"]


def test_a_checkpoint_without_a_step_keeps_its_place_in_time():
    assert kept(series(1, 2, 3, None), keep_last=2) == [3, None]


def test_bad_checkpoints_do_not_push_out_good_ones():
    run = [replace(each, good=each.step in (1, 2, 4)) for each in series(1, 2, 3, 4, 5, 6)]
    assert kept(run, keep_last=2) == [2, 4, 5, 6]


def test_the_preset():
    run = series(*range(120), gap=6 * HOUR)  # the last is at noon on a Sunday
    within, daily, weekly = [115, 116, 117, 118, 119], [96, 100, 104, 108, 112], [8, 36, 64, 92]
    assert kept(run, preset="standard") == [*weekly, *daily, *within]
    assert make_policy({"preset": "standard", "keep-daily": 30}).keep_daily == 30


def test_a_repeated_hour_counts_twice_in_local_time(monkeypatch):
    change = datetime(2025, 11, 2, 6, tzinfo=UTC).timestamp()
    run = [Candidate(f"c{step}", step, change + (step - 2) * HOUR + 60, 1) for step in range(3)]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        verdicts = plan_prune(run, Policy(keep_hourly=2), change + HOUR)
    time.tzset()
    assert [bool(each.kept_by) for each in verdicts] == [False, True, True]


def test_wild_times_are_no_error():
    run = [Candidate("a", 1, -1e15, 1), Candidate("b", 2, 1e15, 1)]
    assert kept(run, keep_daily=2) == [1, 2]


def test_best_passes_over_nan_and_missing_values():
    metrics = [{"loss": 2}, {"loss": math.nan}, {"loss": 1}, {}, {"loss": 3}]
    run = [replace(each, metrics=metrics[each.step]) for each in series(*range(5))]
    assert kept(run, keep_best=1, metric="loss", mode="min") == [2, 4]
    with pytest.raises(UsageError, match=r"los, so nothing was deleted\. Choose one of loss"):
        kept(run, keep_best=1, metric="los", mode="min", keep_last=1)


def test_keep_every_needs_steps():
    assert kept(series(500, 1000, 1500, 2000, 2500), keep_every=1000) == [1000, 2000, 2500]
    with pytest.raises(UsageError, match="has a step"):
        kept(series(None), keep_every=10)


def test_max_size_alone_drops_the_oldest_that_are_not_protected():
    run = series(1, 2, 3, 4, 5)
    run[0] = replace(run[0], protected=("pinned",))
    assert kept(run, max_size="3kB") == [1, 4, 5]
    assert kept(run, max_size="1kB") == [1, 5]


def test_thinning_alone_deletes_nothing():
    for age, thin in [("3.5d", [1]), ("1h", [1, 2, 3])]:
        verdicts = plan_prune(series(1, 2, 3, 4, 5, gap=DAY), make_policy({"weights_only_after": age}), NOW)
        assert all(each.kept_by for each in verdicts)
        assert [each.candidate.step for each in verdicts if each.thin] == thin


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, "no rule"),
        ({"keep_last": None, "path": "a"}, "no rule"),
        ({"keep_last": "0"}, "no rule"),
        ({"keep_last": -2}, "not a count"),
        ({"keep_last": True}, "not a count"),
        ({"keep_within": 7}, "no unit"),
        ({"keep_within": "2m"}, "minutes or"),
        ({"keep_within": "1y6m"}, "minutes or"),
        ({"max_size": 500}, "unit"),
        ({"keep_best": 1, "metric": "loss"}, "min or max"),
        ({"keep_last": 1, "metric": "loss"}, "keep_best"),
        ({"preset": "forever"}, "standard"),
        ({"keep_dayly": 1}, "Did you mean keep_daily"),
    ],
)
def test_a_doubtful_policy_is_refused(rules, expected):
    with pytest.raises(UsageError, match=expected):
        make_policy(rules)


def test_minutes_that_cannot_be_months_are_read():
    assert [make_policy({"keep_within": text}).keep_within for text in ("1h30m", "90min")] == [5400] * 2


def test_the_first_matching_policy_applies():
    policies = [make_policy({"path": path, "keep_last": 1}) for path in ("./a[1]/", "sweeps/*", "/")]
    for run, index in [("a[1]", 0), ("sweeps/x/y", 1), ("", 2), (".", 2)]:
        assert policy_for(run, policies) is policies[index]
    assert policy_for("sweeps-old", policies) is None
    assert policy_for(".", [Policy()]) is not None
