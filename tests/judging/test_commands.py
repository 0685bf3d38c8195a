"""The commands agree on what a job would resume from, and `heal RUN` keeps to that run."""

import pytest
from support.judging.answers import require_answer
from support.judging.calls import put, saving
from support.judging.habits import TRAINER
from support.judging.stage import differences, staged, tree
from support.judging.stand_ins import files_of_save

DIE = (0, "die")


def trainer(*steps, run="run"):
    names = (*TRAINER, "rng_state.pth", "trainer_state.json")
    saves = (saving(f"{run}/checkpoint-{step}", files_of_save(names, f"t:{step}", step)) for step in steps)
    return [call for calls in saves for call in calls]


def export(folder):
    return saving(folder, files_of_save(TRAINER[:3], "t:export"))


def pointing_at(step):
    return put("run/latest", f"checkpoint-{step}".encode())


RESUMES = {
    "an-export-beside": ([trainer(10, 20) + export("run")], "checkpoint-20"),
    "an-export-in-a-folder": ([trainer(10, 20) + export("run/final")], "checkpoint-20"),
    "gone-back": ([trainer(100, 200, 300, 400), trainer(150)], "checkpoint-150"),
    "an-old-one-edited": ([trainer(10, 20), put("run/checkpoint-10/config.json", b"{}")], "checkpoint-20"),
    "pointer-turned-back": ([trainer(10, 20) + pointing_at(20), pointing_at(10)], "checkpoint-10"),
    "killed-between-files": ([[*trainer(10, 20), *trainer(30)[:13], DIE]], "checkpoint-20"),
}
QUICK = ("an-export-beside", "gone-back")


@pytest.fixture(scope="module")
def resumes(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("resumes")) as stage:
        stage.play_calls({name: jobs for name, (jobs, _) in RESUMES.items()})
        yield stage


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in RESUMES]
)
def test_latest_status_drill_and_the_api_agree(resumes, name):
    require_answer(resumes.node, f"{name}/run", RESUMES[name][1])


def test_heal_keeps_to_the_run_that_it_is_given(tmp_path):
    with staged(tmp_path) as stage:
        killed = [*trainer(10, 20, run="."), *trainer(30, run=".")[:7], DIE]
        stage.play_calls({name: [killed] for name in ("run", "run2", "other")})
        left = tree(stage.dir)
        for given, name in ((stage.dir / "run", "run"), ("other", "other")):
            stage.change("heal", given, "--settle-time", "0")
            assert f"{name}/checkpoint-30" in left
            left = {path: each for path, each in left.items() if not path.startswith(f"{name}/checkpoint-30")}
            assert not differences(tree(stage.dir), left)
