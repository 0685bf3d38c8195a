"""The main job: real training code saves, the node is lost, and a new node resumes from the bucket."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.mounts import ckptfs, eventually, tree_of
from support.plain import PlainNode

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


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("program", PROGRAMS)
def test_resumes_on_a_new_node_without_fuse(tmp_path, s3, program):
    """The node is lost, with `ckptfs run` itself, once the saves have become durable unasked."""
    node, script = PlainNode(tmp_path / "dir", tmp_path / "store", s3.url), WORKLOADS / f"{program}.py"
    job = ["sh", "-c", '"$@" >&2 && echo && cat', "-", sys.executable, script, "save", node / "run"]
    with subprocess.Popen([*node.command(), *job], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline()
            saved = _without_logs(tree_of(node.dir))
            eventually(lambda: _is_uploaded(node) and _in_the_bucket(tmp_path, s3.url) == saved, 120)
        finally:
            run.kill()
            node.destroy()
    flags = ["--takeover", "--must-exist"]
    node.run(sys.executable, script, "check", node / "run", flags=flags, timeout=400)
    assert _without_logs(tree_of(node.dir)).items() <= saved.items()
    node.run("true", flags=["--fetch", "all"])
    assert _without_logs(tree_of(node.dir)) == saved


def _without_logs(tree):
    """A log is copied only once a minute."""
    return {path: each for path, each in tree.items() if "tfevents" not in path and "/runs" not in path}


def _is_uploaded(node):
    """The oldest save goes up last. If the job has just deleted it, the bucket matches only until then."""
    listed = json.loads(ckptfs("ls", "--store", node.store, "--json").stdout)
    return all(checkpoint["state"] == "durable" for checkpoint in listed)


def _in_the_bucket(scratch, url):
    with tempfile.TemporaryDirectory(dir=scratch) as copy:
        ckptfs("restore", ".", copy, "--remote", url, code=None)
        return _without_logs(tree_of(copy))
