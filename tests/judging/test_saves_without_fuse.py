"""The cases of support/judging/saves.py, with each job as the command of its own `ckptfs run --no-fuse`."""

import shutil
import subprocess

import pytest
from support.judging.saves import FINISHED, KILLED, PRUNED, rounds
from support.judging.stage import differences, tree
from support.mounts import ckptfs
from support.plain import PlainNode

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ALL = ["--fetch", "all"]


def new_node(top, name="first", remote=None):
    return PlainNode(top / name / "dir", top / name / "store", remote or top / "remote")


def play(node, cases):
    for commands in rounds(cases, node.dir):
        for command in commands:
            done = node.run(*command, code=None, stdin=subprocess.DEVNULL)
            assert done.returncode in (0, 137), done.stderr


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Each case's tree as its jobs would leave a disk, and after each thing that must not change it."""
    top, seen = tmp_path_factory.mktemp("finished"), {}

    def look(after, directory):
        seen[after] = {name: tree(directory / name) for name in FINISHED}

    for commands in rounds(FINISHED, top / "bare"):
        for command in commands:
            subprocess.run(command, input=b"", capture_output=True, check=True, timeout=100)
    look("nothing", top / "bare")
    play(node := new_node(top), FINISHED)
    look("the jobs", node.dir)
    ckptfs("restore", ".", top / "copy", "--remote", node.remote)
    look("a restore", top / "copy")
    node.run("true")
    look("another run", node.dir)
    node("prune", node.dir, "--keep-last", "10")
    node.run("true")
    look("prune --keep-last 10", node.dir)
    (other := new_node(top, "second")).run("true", flags=ALL)
    look("a run on a new store", other.dir)
    return seen


@pytest.mark.parametrize("name", FINISHED)
def test_nothing_changes_if_no_job_was_killed(finished, name):
    for after, trees in finished.items():
        assert not differences(trees[name], finished["nothing"][name]), f"after {after}"


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_job_is_left_a_finished_save(tmp_path, name):
    play(node := new_node(tmp_path), [name])
    shutil.copytree(node.remote, tmp_path / "copy")
    for each in (node, new_node(tmp_path, "second", tmp_path / "copy")):
        said = each.run("true", flags=ALL).stderr
        assert KILLED[name][1](each / name / "run"), (each.store, said, sorted(tree(each.dir)))


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    """For each case, whether each path that must stay, and each that must go, is there after the prune."""
    play(node := new_node(tmp_path_factory.mktemp("pruned")), PRUNED)
    paths = {
        name: [[path for glob in globs for path in (node / name / "run").glob(glob)] for globs in case]
        for name, (_, *case) in PRUNED.items()
    }
    node.run(node.command()[0], "prune", node.dir, "--keep-last", "2")
    return {name: [{path: path.exists() for path in each} for each in case] for name, case in paths.items()}


@pytest.mark.parametrize("name", PRUNED)
def test_prune_takes_old_saves_and_nothing_else(pruned, name):
    stay, go = pruned[name]
    assert stay and bool(go) == bool(PRUNED[name][2])
    assert not [path.name for path, there in stay.items() if not there], "prune deleted these"
    assert not [path.name for path, there in go.items() if there], "prune left these"
