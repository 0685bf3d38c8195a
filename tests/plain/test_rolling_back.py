"""`rollback` of a run that is saved without FUSE, and whose older checkpoints are rounded."""

import os
import shutil
import subprocess

import pytest
from support.adam import Training, require_rounded
from support.mounts import ckptfs
from support.plain import PlainNode
from support.runs import files_of
from support.stress_models import write

pytestmark = pytest.mark.slow


def new_node(top, name):
    return PlainNode(top / name / "dir", top / name / "store", top / "remote")


def train(node, training, *steps, flags=()):
    """Return the files of each step."""
    shutil.rmtree(source := node.store.with_name("source"), ignore_errors=True)
    saves = {step: write(source / f"step-{step}", training.files()) for step in steps}
    script = "mkdir -p $1; for each in $2; do cp -r $0/$each $1; printf $each >$1/latest; done"
    node.run("sh", "-c", script, source, node / "run", " ".join(f"step-{n}" for n in steps), flags=flags)
    return saves


def shown(node):
    return sorted(set(os.listdir(node / "run")) - {"latest"}), (node / "run/latest").read_text()


@pytest.mark.parametrize("where", ["store", "remote", "beside a new node's job"])
def test_a_job_resumes_from_the_rounded_step_and_undo_brings_the_branch_back(tmp_path, where):
    node, training = new_node(tmp_path, "first"), Training()
    saves = train(node, training, 1, 2, 3, 4)
    node("prune", node / "run", "--round-optimizer-after", "0")
    if where == "store":
        said = node("rollback", node / "run", "--to", "2")
    elif where == "remote":
        said = ckptfs("rollback", "run", "--to", "2", "--remote", node.remote)
    else:
        command = [*(node := new_node(tmp_path, "second")).command(), "sh", "-c", "echo; cat"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
            job.stdout.readline()
            said = node("rollback", node / "run", "--to", "2")
            assert shown(node) == (["step-2"], "step-2")
        assert job.returncode == 0
    assert "rounded" in said.stdout + said.stderr

    node.run("true", flags=["--fetch", "all"])
    assert shown(node) == (["step-1", "step-2"], "step-2")
    require_rounded(files_of(node / "run/step-2"), saves[2])

    branch = train(node, training, 3)
    (other := new_node(tmp_path, "other")).run("true")
    assert shown(other) == (["step-3"], "step-3") and files_of(other / "run/step-3") == branch[3]

    other("rollback", other / "run", "--undo")
    other("gc", "--grace", "0", "--max-unused", "0")
    for each in (other, node):
        each.run("true", flags=["--fetch", "all"])
        assert shown(each) == ([f"step-{n}" for n in saves], "step-4")
        assert [files_of(each / f"run/step-{n}") for n in (3, 4)] == [saves[3], saves[4]]
        require_rounded(files_of(each / "run/step-2"), saves[2])
    ckptfs("verify", "--read-data", "--remote", node.remote)
