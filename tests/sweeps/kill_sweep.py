"""Kill jobs at every point of their last save, and require that each resumes from the right step.

Each case has a directory of its own, and a batch of cases shares a volume. One `ckptfs run` covers the
killed jobs, a second their restart on the same store, and a third their restart on a new store, from
the remote as it was before any healing. The right step comes from the log of the job's own calls.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from support.mounts import CKPTFS, Node

TESTS = Path(__file__).parent.parent
BATCH = 40


class Job(NamedTuple):
    name: str
    steps: tuple[int, int]
    """Of the last save but one, and of the last."""
    start: str
    """The first event of the last save."""
    commits: list[str]
    """For each thing that a resume reads: the events that must all have happened for it to be new."""
    repeats: tuple[str, ...] = ()
    """Events whose last occurrence changes no byte: HDF5 ends by writing the same superblock again."""


JOBS = [
    Job("torch_save", (3, 4), "open step_4.pt", ["write step_4.pt", "rename latest.pt"]),
    Job("safetensors_io", (3, 4), "open .tmp*", ["close model-000004.safetensors"]),
    Job(
        "h5_npz",
        (3, 4),
        "open epoch-04.weights.h5",
        ["write epoch-04.weights.h5", "write latest.weights.h5", "write epoch-04.npz"],
        ("write epoch-04.weights.h5", "write latest.weights.h5"),
    ),
    Job("dcp", (3, 4), "mkdir step-4", ["rename step-4/.metadata"]),
    Job("deepspeed_zero", (2, 3), "mkdir global_step3", ["rename latest"]),
    Job("hf_trainer-full", (6, 8), "mkdir full/checkpoint-8", ["write full/checkpoint-8/*"]),
    Job("hf_trainer-lora", (6, 8), "mkdir lora/checkpoint-8", ["write lora/checkpoint-8/*"]),
    Job("lightning_fit-copy", (6, 8), "open copy/epoch=3-step=8.ckpt", ["write copy/last.ckpt"]),
    # Once the old pointer is gone, the newest whole checkpoint is the only thing to go by.
    Job("lightning_fit-link", (6, 8), "open link/epoch=3-step=8.ckpt", ["remove link/last.ckpt"]),
    Job("megatron-torch_dist", (2, 3), "mkdir iter_0000300", ["open latest_checkpointed_iteration.txt"]),
    Job("megatron-legacy", (2, 3), "mkdir iter_0000300", ["open latest_checkpointed_iteration.txt"]),
    Job("deletes_first-files", (2, 3), "remove step_2/*", ["write step_3/*"]),
    Job("same_directory-files", (2, 3), "open last/step.pt", ["write last/*"]),
    Job("same_directory-dcp", (2, 3), "open last/__0_0.distcp", ["rename last/.metadata"]),
    Job("orbax_manager", (3, 4), "mkdir 4.orbax-checkpoint-tmp", ["rename 4"]),
]


class Kill(NamedTuple):
    event: str
    count: int
    """Which of the job's events of that kind, from 1."""
    torn: bool

    def __str__(self):
        return f"{'halfway through' if self.torn else 'after'} `{self.event}` no. {self.count}"


class Outcome(NamedTuple):
    steps: list[int]
    """From which both restarts had to resume."""
    failures: list[str]


def read_log(path):
    """The events, with the random parts of names as wildcards."""
    random_part = r"(?<=/d/)\w{32}|(?<=\.tmp)\w{6}$|(?<=\.tmp\.)\d+|(?<=tfevents\.).*|(?<=runs/)[^/]+"
    return [re.sub(random_part, "*", line) for line in path.read_text().splitlines()]


def start_of_last_save(job, events):
    starts = [index for index, event in enumerate(events) if fnmatchcase(event, job.start)]
    return starts[0] if job.start.startswith("remove") else starts[-1]


def kills(job, events):
    """After each event of the last save, and inside the first, the middle and the last write to each file."""
    start = start_of_last_save(job, events)
    seen, found, writes = Counter(events[:start]), [], defaultdict(list)
    for event in events[start:]:
        seen[event] += 1
        if event.startswith("write "):
            writes[event].append(Kill(event, seen[event], True))
        else:
            found.append(Kill(event, seen[event], False))
    for event, each in writes.items():
        found += {each[0]: 0, each[len(each) // 2]: 0, each[-1]: 0}
        if event.replace("write", "close", 1) not in seen:  # It is renamed while open.
            found.append(each[-1]._replace(torn=False))
    return found


def right_steps(job, all_events, events):
    missing = Counter(all_events) - Counter(events) - Counter(job.repeats)
    return [job.steps[not any(fnmatchcase(event, commit) for event in missing)] for commit in job.commits]


class Sweep:
    def __init__(self, scratch, env=None):
        self._scratch = scratch
        killer = scratch / "killer.so"
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-o", killer]
        subprocess.run([*compiler, TESTS / "sweeps/killer.c", "-ldl", "-lpthread"], check=True)
        self._output = scratch / "jobs.log"
        with self._output.open("a") as output:
            self._server = subprocess.Popen(
                [sys.executable, "-P", TESTS / "sweeps/kill_jobs.py"],
                env=os.environ
                | {"LD_PRELOAD": str(killer), "PYTHONPATH": str(TESTS / "workloads")}
                | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )

    def close(self):
        self._server.communicate(timeout=60)

    def _ask(self, *request, codes=(0,), is_excused=lambda code: False):
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        code, result = json.loads(self._server.stdout.readline() or '["lost", null]')
        is_expected = code in codes or is_excused(code)
        assert is_expected, f"{request} ended with {code}: {self._output.read_text()[-3000:]}"
        return result

    def _save(self, job, directory, kill=None, pause=None):
        log = self._scratch / "events"
        log.unlink(missing_ok=True)
        code = -signal.SIGKILL if kill else 0

        def never_came(code):
            """How many files Orbax writes depends on its threads. Its finished save is then checked."""
            return code == 0 and read_log(log).count(kill.event) < kill.count

        request = ("save", job.name, directory, log, *(kill or ("", 0, False)), pause)
        self._ask(*request, codes=[code], is_excused=never_came)
        return read_log(log)

    @contextmanager
    def _run(self, node):
        """`ckptfs run`, with a command that stands for the server's children. Yields what it has said."""
        said = self._scratch / "said"
        command = [CKPTFS, "run", node.dir, "--store", node.store, "--remote", node.remote, "--"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with said.open("w") as errors:
            run = subprocess.Popen([*command, "sh", "-c", "echo; cat"], stderr=errors, **pipes)
        try:
            assert run.stdout.readline(), said.read_text()
            yield said.read_text()
            run.communicate(timeout=600)
            assert run.returncode == 0, said.read_text()
            assert "Traceback" not in node.log, node.log
        finally:
            run.kill()
            node.clear()

    def sweep(self, jobs, choose=lambda job, every: every):
        """Kill each job at the chosen points. Return an Outcome by job's name and Kill."""
        top = self._scratch / "volume"
        node = Node(top / "mnt", top / "store", top / "remote")
        plans, todo, results = {}, [], {}
        with self._run(node):  # A job's calls on a mount differ from those on a disk.
            for job in jobs:
                plans[job.name] = self._save(job, node / job.name)
                for commit in job.commits:
                    assert any(fnmatchcase(event, commit) for event in plans[job.name]), (commit, plans)
        shutil.rmtree(top)
        for job in jobs:
            todo += [(job, kill) for kill in choose(job, kills(job, plans[job.name]))]
        for first in range(0, len(todo), BATCH):
            results |= self._batch(node, plans, todo[first : first + BATCH])
            shutil.rmtree(top)
        return results

    def _batch(self, node, plans, todo):
        cases, emptied, outcomes = defaultdict(dict), {}, {}
        with self._run(node):
            for number, (job, kill) in enumerate(todo):
                directory = node / f"case{number:03d}"
                steps = right_steps(job, plans[job.name], self._save(job, directory, kill))
                cases[job.name][job.name, kill] = (directory, steps)
                outcomes[job.name, kill] = Outcome(steps, [])
                if not os.listdir(directory):
                    emptied[directory] = f"{directory.name}/step_{job.steps[0]}"
        elsewhere = Node(node.dir, f"{node.store}2", f"{node.remote}2")
        shutil.copytree(node.remote, elsewhere.remote)
        for where, restarted in (("same store", node), ("new store", elsewhere)):
            with self._run(restarted) as said:
                for directory, last_good in emptied.items():  # A user may have meant that.
                    assert f"{last_good}, can be undeleted" in said and not os.listdir(directory), said
                    restarted("undelete", last_good)
                for name, each in cases.items():
                    for case, why in zip(each, self._ask("check", name, list(each.values())), strict=True):
                        if why:
                            directory, steps = each[case]
                            told = [line for line in said.splitlines() if directory.name in line]
                            outcomes[case].failures.append(f"{where}, steps {steps}: {told}\n{why}")
        return outcomes
