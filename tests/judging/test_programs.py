"""The calls of the programs in support/judging/programs.py, on a mount: to the end, pruned, and killed."""

import pytest
from support.judging.programs import PROGRAMS
from support.judging.replay import calls_of, kill_faults, on_a_disk, resumed
from support.judging.stage import differences, staged, tree

HARD_MOMENTS = {
    # The verb and the path of a call. The kill follows the last such call.
    "timm": ("remove", "last.pth.tar"),
    "fairseq": ("open", "checkpoint_last.pt"),
    "mmengine-keeping-one": ("open", "epoch_4.pth"),
    "nnunet": ("open", "checkpoint_final.pth"),
    "keras-backup": ("open", "backup/_latest.weights.h5"),
    "openclip-sharded": ("rename", "epoch_latest"),
    "speechbrain": ("close", "CKPT+2026-03-01+11-30-00+00/model.ckpt"),
    "nanotron": ("open", "latest.txt"),
}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Each program's tree, and the save that it resumes from, on a disk and after each step on a volume."""
    top, seen = tmp_path_factory.mktemp("programs"), {}
    jobs = {name: calls_of(name) + program.end() for name, program in PROGRAMS.items()}

    def look(after, directory):
        seen[after] = {name: (tree(directory / name), resumed(name, directory / name)) for name in PROGRAMS}

    for name, calls in jobs.items():
        on_a_disk(name, calls, top / "disk" / name)
    look("a disk", top / "disk")
    with staged(top) as stage:
        stage.play_calls({name: [calls] for name, calls in jobs.items()})
        look("a restore", stage.restore())
        stage.remount()
        look("a remount", stage.dir)
        stage.change("prune", stage.dir, "--keep-last", "2")
        look("a prune", stage.dir)
    return seen


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_run_to_the_end_is_left_as_on_a_disk(ended, name):
    for after in ("a restore", "a remount"):
        assert not differences(ended[after][name][0], ended["a disk"][name][0]), f"after {after}"


@pytest.mark.parametrize("name", PROGRAMS)
def test_prune_takes_old_saves_whole_and_spares_the_resume(ended, name):
    (written, save), (left, found) = ended["a disk"][name], ended["a prune"][name]
    assert set(PROGRAMS[name].pruned) <= written.keys()
    kept = {path: each for path, each in written.items() if path.split("/")[0] not in PROGRAMS[name].pruned}
    assert not differences(left, kept)
    assert found == save


def test_a_kill_at_a_hard_moment_leaves_the_newest_whole_save(tmp_path):
    kills = {
        name: [max(count for count, call in enumerate(calls_of(name), 1) if call[1:3] == moment)]
        for name, moment in HARD_MOMENTS.items()
    }
    with staged(tmp_path) as stage:
        assert not kill_faults(stage, kills, synced=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("pace", ["synced", "at-once"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kill_after_any_call_leaves_the_newest_whole_save(tmp_path, name, pace):
    with staged(tmp_path, seconds=880) as stage:
        faults = kill_faults(stage, {name: range(1, len(calls_of(name)) + 1)}, synced=pace == "synced")
    if faults:
        pytest.fail("\n".join(f"{case}: {fault}" for case, fault in faults.items()), pytrace=False)
