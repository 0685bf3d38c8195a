"""The generated jobs of killed.py and well_ended.py on a plain directory, whose watcher lags at random."""

import os
import random
import shutil
import tempfile
from pathlib import Path

from support.judging import killed, well_ended
from support.judging.player import Calls
from support.judging.stage import differences, tree
from support.plain import Machine, fast_clock


def _play(session, name, calls, rng, *, lag, after_call=lambda: None):
    """Make a job's calls, and return whether it ends well. With `lag`, copying seldom gets a turn."""
    (session.dir / name).mkdir(exist_ok=True)
    player, well = Calls(session.dir / name), True
    hears, works = (
        (rng.choice((1, 1, 0.9, 0.5)), rng.choice((0, 0.02, 0.1))) if lag else (1, rng.random() / 3)
    )
    for _, call, *arguments in calls:
        if call in ("die", "fail"):
            well = False
            break
        if call != "pause":
            getattr(player, call)(*arguments)
            if call == "mkdir" or rng.random() < hears:
                session.hear()
            if rng.random() < works:
                session.work(rng.choice((0, 0, 1)))
        after_call(call)
    for fd in player._open.values():
        os.close(fd)
    return well


def _mix(case, top, made):
    """Say how what a resume would load, after the first `made` calls, is of more than one save."""
    found = case._resume(top / case.name / killed.RUN) or {}
    since = case.jobs[-1][case._tensors_from - case.killed_at + len(case.jobs[-1]) :]
    closes_in = next((n for n, call in enumerate(since) if call[1] == "close"), 0)
    if case.habit.fixed and made <= case._tensors_from + closes_in and made < case.killed_at:
        found = killed._tensors(found)  # Until a job has closed some tensors, it is only seen to edit.
    saves = [
        {n for n, s in enumerate(case._saves) if any(state.get(path) == data for state in s.states)}
        for path, data in found.items()
    ]
    if (known := [each for each in saves if each]) and not set.intersection(*known):
        return f"a resume finds { ({path: case._origin(path, data) for path, data in found.items()}) }"
    return None


def check_killed(top, clock, seed, *, lag):
    """Without `lag` each save is copied before the next, and the right step is required. With it, no mix."""
    case, rng = killed.Case(seed, "run"), random.Random(f"lag {seed}")
    machine, made, lost = Machine(top, top / "remote", clock), 0, []
    lost_at = rng.randint(case.killed_at - len(case.jobs[-1]) + 2, case.killed_at)
    for calls in case.jobs:
        with machine.session() as session:

            def after_call(call, session=session):
                nonlocal made
                made += call != "pause"
                if not lag and any(save.whole == made for save in case._saves):
                    session.work()
                if made >= lost_at and not lost:
                    session.publish()
                    lost.append(machine.twin("lost"))

            session.end(well=_play(session, case.name, calls, rng, lag=lag, after_call=after_call))
    for where, each in (
        ("a new store", machine.twin("new")),
        ("the same store", machine),
        *(("a lost node", m) for m in lost),
    ):
        each.said.clear()
        each.run()
        said = "\n".join(each.said)
        is_exact, made = not lag and each not in lost, lost_at if each in lost else case.killed_at
        if fault := case.fault(each.dir, said, made) if is_exact else _mix(case, each.dir, made):
            return f"on {where}, {fault}\n{said}\n{case}"
    return None


def check_well_ended(top, clock, seed, *, lag):
    case, rng = well_ended.Case(seed, top / "plain"), random.Random(f"lag {seed}")
    machine = Machine(top, top / "remote", clock, fetch="all")
    for number, calls in enumerate(case.jobs):
        with machine.session() as session:
            session.end(well=_play(session, case.name, calls or (), rng, lag=lag, after_call=lambda _: None))
        for where, each in (
            ("a new store", machine.twin(f"new{number}", fetch="all")),
            ("the same store", machine),
        ):
            if faults := differences(tree(each.run() / case.name), case.trees[number]):
                return f"after job {number + 1} on {where}, {'; '.join(faults[:6])}\n{each.said}\n{case}"
    return None


def check(kind, seeds):
    """Return what went wrong, by seed. The watcher lags with the odd ones."""
    one, failures = {"killed": check_killed, "well-ended": check_well_ended}[kind], {}
    with fast_clock() as clock:
        for seed in seeds:
            top = Path(tempfile.mkdtemp(prefix="judging-"))
            try:
                if fault := one(top, clock, seed, lag=bool(seed % 2)):
                    failures[seed] = fault
            finally:
                shutil.rmtree(top)
    return failures
