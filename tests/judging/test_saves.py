"""The cases of support/judging/saves.py. Those of one kind share a volume, and each has a test of its own."""

import subprocess

import pytest
from support.judging.saves import FINISHED, KILLED, PRUNED, rounds
from support.judging.stage import differences, staged, tree


@pytest.fixture(scope="module")
def on_a_plain_disk(tmp_path_factory):
    top = tmp_path_factory.mktemp("plain")
    for commands in rounds(FINISHED, top):
        for command in commands:
            subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True, timeout=100
            )
    return {name: tree(top / name) for name in FINISHED}


@pytest.fixture(scope="module", params=["mount", pytest.param("run", marks=pytest.mark.slow)])
def mode(request):
    return request.param


def play(stage, cases):
    for commands in rounds(cases, stage.dir):
        stage.play(commands)


@pytest.fixture(scope="module")
def finished(mode, tmp_path_factory):
    """Each case's tree, after each thing that must not change it."""
    seen = {}

    def look(after, top):
        seen[after] = {name: tree(top / name) for name in FINISHED}

    with staged(tmp_path_factory.mktemp("finished"), mode) as stage:
        play(stage, FINISHED)
        look("the jobs", stage.dir)
        look("a restore", stage.restore())
        stage.remount()
        look("a remount", stage.dir)
        stage.change("prune", stage.dir, "--keep-last", "10")
        look("prune --keep-last 10", stage.dir)
        stage.remount(new_store=True)
        look("a mount on a new store", stage.dir)
    return seen


@pytest.mark.parametrize("name", FINISHED)
def test_nothing_changes_if_no_job_was_killed(finished, on_a_plain_disk, name):
    for after, trees in finished.items():
        assert not differences(trees[name], on_a_plain_disk[name]), f"after {after}"


@pytest.fixture(scope="module")
def killed(mode, tmp_path_factory):
    """For the same store and a new one, what is there of each case whose condition does not hold."""
    with staged(tmp_path_factory.mktemp("killed"), mode) as stage:
        play(stage, KILLED)
        stage.node.umount()
        wrong = {}
        for store, node in {"same": stage.node, "new": stage.twin()}.items():
            node.mount()
            runs = {name: node / name / "run" for name in KILLED}
            wrong[store] = {name: sorted(tree(run)) for name, run in runs.items() if not KILLED[name][1](run)}
    return wrong


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_job_is_left_a_finished_save(killed, name):
    for store, wrong in killed.items():
        assert name not in wrong, f"the {store} store has {wrong[name]}"


@pytest.fixture(scope="module")
def pruned(mode, tmp_path_factory):
    """For each case, whether each path that must stay, and each that must go, is there after the prune."""
    with staged(tmp_path_factory.mktemp("pruned"), mode) as stage:
        play(stage, PRUNED)
        paths = {
            name: [
                [path for glob in globs for path in (stage.dir / name / "run").glob(glob)] for globs in case
            ]
            for name, (_, *case) in PRUNED.items()
        }
        stage.change("prune", stage.dir, "--keep-last", "2")
        return {
            name: [{path: path.exists() for path in each} for each in case] for name, case in paths.items()
        }


@pytest.mark.parametrize("name", PRUNED)
def test_prune_takes_old_saves_and_nothing_else(pruned, name):
    stay, go = pruned[name]
    assert stay and bool(go) == bool(PRUNED[name][2])
    assert not [path.name for path, there in stay.items() if not there], "prune deleted these"
    assert not [path.name for path, there in go.items() if there], "prune left these"
