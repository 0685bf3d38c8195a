"""The main job: real training code saves, the node is lost, and a new node resumes from the bucket."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.mounts import tree_of

WORKLOADS = Path(__file__).parents[1] / "workloads"
PROGRAMS = sorted(path.stem for path in WORKLOADS.glob("[a-z]*.py"))


QUICK = {"torch_save": "--passthrough"}
"""The kill sweep's sample, the cluster's tests and the one without root resume others on a new store."""


def train(program, action, directory):
    command = [sys.executable, WORKLOADS / f"{program}.py", action, directory]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]


def test_every_program_is_covered():
    assert len(PROGRAMS) == 8


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("program", "flag"),
    [
        pytest.param(program, flag, marks=() if QUICK.get(program) == flag else pytest.mark.slow)
        for program in PROGRAMS
        for flag in ("--passthrough", "--no-passthrough")
    ],
)
def test_resumes_on_a_new_node(new_node, s3, program, flag):
    node = new_node(s3.url)
    node.mount(flag)
    train(program, "save", node / "run")
    saved = tree_of(node.dir)
    assert node.sync().stderr == ""
    assert set(node.states().values()) == {"durable"}

    node.destroy()
    assert node.mount(flag, "--takeover", "--must-exist").stderr == ""
    train(program, "check", node / "run")
    assert tree_of(node.dir) == saved
