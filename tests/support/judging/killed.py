"""Training jobs that keep to one habit and are killed at any call, and what a resume must then find."""

import random
from dataclasses import dataclass

from support.judging.calls import described, put
from support.judging.habits import FROZEN, Habit
from support.judging.stage import lines_about
from support.judging.stand_ins import TENSORS, contents

RUN = "run"


@dataclass
class Save:
    step: int
    states: list
    """The files that a resume reads, before the callback and after it."""
    begun: int
    """How many calls had been made, over all jobs, when every rank had opened a file of it."""
    whole: int
    """The same, when its state was in place."""
    job: int


def _writes_tensors(call):
    return call[1] == "write" and len(call[3]) > 5000


def _tensors(files):
    return {path: data for path, data in files.items() if path.endswith(TENSORS)}


class Case:
    def __init__(self, seed, mode):
        self.name, self._rng = f"seed{seed}", (rng := random.Random(f"killed {seed}"))
        self.habit = habit = Habit.drawn(rng)
        self.keep = None if habit.fixed else rng.choice((None, None, 1, 2, 3))
        self.rotates_first = bool(self.keep) and rng.random() < 0.4
        self.jobs, self._saves, self._ended_well, self._made = [], [], {}, 0
        self._gap, self._logs = rng.choice((1, 10, 500)), rng.random() < 0.3
        for _ in range(rng.choice((0, 0, 1, 1, 2))):
            self._add_job(mode, last=False)
        self._add_job(mode, last=True)

    def _rotation(self, steps, keep):
        old = steps[: max(len(steps) - keep, 0)][-1:]
        return [(0, "remove", f"{RUN}/{place}") for step in old for place in self.habit.places(step)]

    def _add_save(self, calls):
        """Add the calls of the next save."""
        habit, steps = self.habit, [save.step for save in self._saves]
        step = (len(steps) + 1) * self._gap
        tag = f"t:{step}.{len(self.jobs) + 1}"
        state = {path: data for path, (_, data) in habit.state(step, tag).items()}
        if habit.frozen:
            state[path := f"{habit.name}/{FROZEN}"] = contents(FROZEN, "t:frozen")
            calls += (
                [] if steps else [(0, "mkdir", f"{RUN}/{habit.name}"), *put(f"{RUN}/{path}", state[path])]
            )
        calls += self._rotation(steps, self.keep - 1) if self.rotates_first else []
        writing = habit.writing(self._rng, RUN, step, tag)
        opens = [(n, call[0]) for n, call in enumerate(writing) if _writes_tensors(call)]
        begun = max(min(n for n, by in opens if by == rank) for rank in range(habit.ranks)) + 1
        added = habit.called_back(step, tag)
        states = [state, state | _tensors(added)]
        start = self._made + len(calls)
        self._saves.append(Save(step, states, start + begun, start + len(writing), len(self.jobs)))
        calls += writing + habit.committing(RUN, step)
        calls += [call for path, data in added.items() for call in put(f"{RUN}/{path}", data)]
        calls += self._rotation([*steps, step], self.keep) if self.keep and not self.rotates_first else []
        calls += put(f"{RUN}/train.log", f"saved {step}\n".encode(), mode="a") if self._logs else []

    def _add_job(self, mode, last):
        """An earlier job ends well, or is killed early in a save, which the next job then repeats."""
        rng, calls = self._rng, [(0, "mkdir", RUN)]
        for _ in range(rng.choice((1, 2, 3, 4, 5) if last else (1, 2, 3))):
            start = len(calls)
            self._add_save(calls)
        if last:
            calls = calls[: rng.randint(start + 1, len(calls))]
        elif self._ended_well and rng.random() < 0.4:
            calls = calls[: rng.randint(start, max(start, self._saves.pop().begun - self._made - 1))]
        else:
            self._ended_well[len(self.jobs)] = self._made + len(calls)
        writes = (n for n, call in enumerate(calls, 1) if _writes_tensors(call))
        self._tensors_from = self._made + next(writes, len(calls) + 1)
        self.killed_at = self.synced_at = self._made + len(calls)
        if last and rng.random() < 0.5:
            at = rng.randint(start, len(calls))
            self.synced_at = self._made + at
            calls.insert(at, (0, "pause"))
        if len(self.jobs) not in self._ended_well:
            writers = (
                sorted({call[0] for call in calls if call[1] == "write"} - {0}) if mode == "mount" else []
            )
            calls.append(
                rng.choice([(0, "die"), (0, "die"), (0, "fail"), *((rank, "die") for rank in writers[:1])])
            )
        self.jobs.append(calls)
        self._made = self.killed_at

    def _resume(self, run):
        """Return the files that a script which checks nothing would load, or None for a fresh start."""
        habit, names = self.habit, [path.name for path in run.iterdir()] if run.exists() else []
        steps = [step for step in map(habit.step_of, names) if step is not None]
        if habit.pointer in names:
            if (step := habit.pointed_at(run)) is None:
                return {}
        elif habit.pointer or not (set(habit.places(0)) & set(names) if habit.fixed else steps):
            return None
        else:
            step = max(steps, default=0)
        read = set(habit.state(step, "")) | set(
            filter(lambda path: path.endswith(TENSORS), habit.called_back(step, ""))
        )
        read |= {f"{habit.name}/{FROZEN}"}
        return {path: (run / path).read_bytes() for path in sorted(read) if (run / path).is_file()}

    def fault(self, top, said, made):
        """Say what is wrong under `top`, after the first `made` calls and a mount that said `said`."""
        whole = [save for save in self._saves if save.whole <= made]
        following = self._saves[len(whole) :][:1]
        has_begun = any(save.begun <= made for save in following)
        found = self._resume(top / self.name / RUN)
        sure = len(whole) > 1 or (whole and (whole[0].job in self._ended_well or has_begun))
        states = [state for save in whole[-2:] + following for state in save.states]
        if found in states:
            return None
        only_edits = self.habit.fixed and self._tensors_from > made
        if only_edits and found and _tensors(found) in map(_tensors, states):
            return None  # A job that has written no tensors casts no doubt on a save.
        emptied = self.rotates_first and self.keep == 1 and (self.habit.staging or not has_begun)
        if not whole and (found is None or not has_begun):
            return None  # No work is lost, and there is nothing to warn of yet.
        if (not sure or emptied) and lines_about(self.name, said):
            return None
        got = "nothing" if found is None else {path: self._origin(path, data) for path, data in found.items()}
        wanted = f"step {' or '.join(str(save.step) for save in whole[-2:])}" if whole else "a fresh start"
        return f"a resume finds {got}, and not {wanted}{'' if sure and not emptied else ' or a warning'}"

    def _origin(self, path, data):
        steps = [save.step for save in self._saves if any(state.get(path) == data for state in save.states)]
        return f"of step {steps[-1]}" if steps else f"{len(data)} bytes of no whole save"

    def __str__(self):
        rotation = (
            f", keeps {self.keep} and rotates {'first' if self.rotates_first else 'last'}"
            if self.keep
            else ""
        )
        return f"  {self.habit}{rotation}{described(self.jobs)}"


def check(stage, seeds):
    """Return what went wrong, by seed.

    Besides the same store and a new one, a third takes over as if the node had been lost at the first sync.
    """
    cases = {seed: Case(seed, stage.mode) for seed in seeds}
    stage.play_calls({case.name: case.jobs[:-1] for case in cases.values()})
    lost = []
    last_jobs = [stage.command(case.jobs[-1], case.name) for case in cases.values()]
    stage.play(last_jobs, after_sync=lambda: lost or lost.append(stage.twin()))
    stage.node.umount()
    failures = {}
    for where, node in {
        "the same store": stage.node,
        "a new store": stage.twin(),
        "a lost node": lost[0],
    }.items():
        said = node.mount(*["--takeover"] * (node is lost[0])).stderr
        for seed, case in cases.items():
            made = case.synced_at if node is lost[0] else case.killed_at
            if seed not in failures and (fault := case.fault(node.dir, said, made)):
                told = "".join(f"\n  {line}" for line in lines_about(case.name, said))
                failures[seed] = f"after a mount on {where}, {fault}{told}\n{case}"
        node.clear()
    return failures
