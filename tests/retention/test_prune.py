import json

import pytest
from support.saved import saved
from support.stress_models import Model

from ckptfs.config.retention import make_policy
from ckptfs.errors import UsageError
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import State
from ckptfs.repository.judgement import Verdict
from ckptfs_lifecycle.checkpoints import moving, reports
from ckptfs_lifecycle.checkpoints.pointing import reached_by
from ckptfs_lifecycle.checkpoints.policy import Candidate, plan_run
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.retention import pins, planner, pruner
from ckptfs_lifecycle.transfer.importer import import_tree

pytestmark = pytest.mark.slow(on="postgres")
DAY = 86400


def save_steps(volume, steps, run="run", age=0):
    model = Model(len(run))
    return {step: volume.save(f"{run}/step-{step}", model.train(), age) for step in steps}


def kept_by(done):
    return {each.generation.path.decode(): each.kept_by for each in done.decisions}


def test_steps_are_compared_as_numbers(volume):
    """transformers#27138"""
    save_steps(volume, [9800, 9900, 10000])
    volume.prune(keep_last=2)
    assert volume.paths() == ["run/step-9900", "run/step-10000"]


def test_what_is_no_checkpoint_is_untouched(volume):
    """orbax#394"""
    others = {"run/tensorboard": "events.out.tfevents.1", "run/step-0": "sample.png", "run/5": "notes.txt"}
    for directory, name in others.items():
        volume.save(directory, {name: b"precious"}, age=DAY)
    save_steps(volume, [1, 2])
    volume.prune(keep_last=1)
    volume.gc()
    assert volume.paths() == ["run/step-2"]
    for directory, name in others.items():
        assert volume.restored(directory) == {name: b"precious"}


def test_a_pruned_checkpoint_can_be_undeleted_in_the_grace_time(volume):
    saves = save_steps(volume, [1, 2])
    volume.prune(keep_last=1)
    assert volume.gc(grace=3600).expired == []
    assert volume.paths(deleted=True) == ["run/step-1"]
    volume.undelete("run/step-1")
    assert volume.restored("run/step-1") == saves[1]


def test_each_series_and_run_has_its_own_count_but_max_size_is_the_runs(volume):
    model = Model()
    for step in (1, 2, 3):
        files = model.train()
        volume.save(
            "run", {f"{name}-step{step}.safetensors": files["model.safetensors"] for name in ("ema", "model")}
        )
    save_steps(volume, [1, 2, 3], "other")
    volume.prune("run", keep_last=2)
    assert [path for path in volume.paths() if "1" in path] == ["other/step-1"]
    volume.prune("run", max_size=int(2.5 * len(files["model.safetensors"])))
    assert {path for path in volume.paths() if path.startswith("run")} == {
        "run/ema-step3.safetensors",
        "run/model-step3.safetensors",
    }


def test_pins_pointers_and_links_protect(volume):
    save_steps(volume, range(1, 9))
    pins.pin(volume.store, b"run/step-1/model.safetensors")
    volume.save("run", {"best": b"step-2\n"})
    volume.link("exports/final.safetensors", "../run/step-3/model.safetensors")
    volume.link("absolute", "/mounted/elsewhere/run/step-4")
    volume.link("current", "run")
    volume.link("twice", "current/step-5")
    volume.save("run", {"trainer_state.json": b'{"best_model_checkpoint": "/ckpt/run/step-6"}'})
    reasons = kept_by(volume.prune(keep_last=1))
    assert [reasons[f"run/step-{step}"] for step in range(1, 8)] == [
        ("pinned",),
        ("named by run/best",),
        ("named by exports/final.safetensors",),
        ("named by absolute",),
        ("named by twice",),
        ("best model",),
        (),
    ]
    pins.unpin(volume.store, b"run/step-1")
    volume.prune(keep_last=1)
    assert volume.paths(deleted=True) == ["run/step-1", "run/step-7"]


def test_links_that_loop_or_stay_inside_protect_nothing():
    reached = reached_by({b"a": b"b", b"b": b"a", b"run/step-1/w": b"../step-1/model.pt"})
    assert b"run/step-1" not in reached


def test_a_pointer_that_moves_during_the_prune_stops_it(volume, monkeypatch):
    save_steps(volume, [1, 2])
    plan = planner.plan_run

    def plan_and_point(*arguments):
        moving.write_pointer(volume.store, b"run/best", "link", b"step-1")
        return plan(*arguments)

    monkeypatch.setattr(planner, "plan_run", plan_and_point)
    assert kept_by(volume.prune(keep_last=1))["run/step-1"] == ("changed meanwhile",)
    assert volume.paths() == ["run/step-1", "run/step-2"]


def save_trainer(volume, losses, run="run", age=0):
    model, saves = Model(), {}
    for step, loss in enumerate(losses, 1):
        best = losses.index(min(losses[:step])) + 1
        state = {
            "global_step": step,
            "best_model_checkpoint": f"/ckpt/{run}/checkpoint-{best}",
            "log_history": [{"step": step, "eval_loss": loss}],
        }
        files = model.train() | {"trainer_state.json": json.dumps(state).encode()}
        saves[step] = volume.save(f"{run}/checkpoint-{step}", files, age)
    return saves


def test_only_the_newest_save_says_which_is_best(volume):
    save_trainer(volume, [0.9, 0.5, 0.2, 0.7, 0.8])
    done = volume.prune(keep_best=2, metric="eval_loss", mode="min", dry_run=True)
    assert kept_by(done)["run/checkpoint-2"] == ("keep-best",)
    volume.prune(keep_last=1)
    assert volume.paths() == ["run/checkpoint-3", "run/checkpoint-5"]


def test_a_run_that_a_policy_cannot_fit_is_left_alone(volume):
    save_trainer(volume, [0.9, 0.5, 0.2], "scored")
    save_steps(volume, [1, 2], "unscored")
    done = volume.prune(keep_best=1, metric="eval_loss", mode="min")
    assert ["eval_loss" in str(problem) for problem in done.problems] == [True]
    assert volume.paths() == ["scored/checkpoint-3", "unscored/step-1", "unscored/step-2"]


def test_the_first_policy_that_matches_applies(volume):
    for run in ("sweeps/a", "main", "untouched"):
        save_steps(volume, [1, 2, 3], run)
    policies = [
        make_policy({"path": "sweeps/*", "keep_last": 1}),
        make_policy({"path": "*a*", "keep_last": 2}),
    ]
    pruner.prune(volume.store, b"", policies)
    assert volume.paths(deleted=True) == ["main/step-1", "sweeps/a/step-1", "sweeps/a/step-2"]
    for top, message in (b"untouched", "No policy"), (b"main/step-2", "part of a run"), (b"typo", "no typo"):
        with pytest.raises(UsageError, match=message):
            pruner.prune(volume.store, top, policies)


def test_a_dry_run_changes_nothing_and_counts_what_is_shared(volume):
    shared, own = Model(1).train(), Model(2).train()
    for step, files in enumerate([shared, own, shared], 1):
        volume.save(f"run/step-{step}", files)
    pins.pin(volume.store, b"run/step-2")
    assert volume.prune(keep_last=1, dry_run=True).freed_bytes == 0
    pins.unpin(volume.store, b"run/step-2")
    before, promised = volume.packed(), volume.prune(keep_last=1, dry_run=True).freed_bytes
    assert len(volume.paths()) == 3
    volume.prune(keep_last=1)
    volume.gc()
    assert before - volume.packed() == pytest.approx(promised, rel=0.01)
    assert promised > 300_000


def test_thinning_keeps_weights_where_no_resume_looks(volume):
    saves = save_steps(volume, [1, 2, 3, 4], age=3 * DAY)
    before, done = volume.packed(), volume.prune(weights_only_after="1d")
    assert volume.paths() == [
        "run/step-3",
        "run/step-4",
        "run/weights-only/step-1",
        "run/weights-only/step-2",
    ]
    assert not healer.heal(volume.store, print)
    assert not volume.prune(weights_only_after="1d").changed
    volume.undelete("run/step-2")
    assert volume.restored("run/step-2") == saves[2]
    volume.remove("run/step-2")
    volume.gc()
    assert before - volume.packed() == pytest.approx(done.freed_bytes, rel=0.02)
    assert volume.restored("run/weights-only/step-1") == {"model.safetensors": saves[1]["model.safetensors"]}
    assert reports.latest(volume.store, b"run").path == "run/step-4"


def test_thinned_checkpoints_stay_under_the_runs_policy(volume):
    saves = save_steps(volume, [1, 2, 3, 4], age=3 * DAY)
    volume.prune(weights_only_after="1d")
    volume.prune("run", keep_last=3)
    assert volume.paths() == ["run/step-3", "run/step-4", "run/weights-only/step-2"]
    volume.undelete("run/weights-only/step-1")
    assert volume.restored("run/weights-only/step-1") == {"model.safetensors": saves[1]["model.safetensors"]}
    volume.prune("run", keep_last=1)
    volume.gc()
    assert volume.paths() + volume.paths(deleted=True) == ["run/step-4"]


@pytest.mark.parametrize("how", ["named", "run removed"])
def test_a_quarantined_checkpoint_stays_until_it_is_given_up(volume, how):
    save_steps(volume, [1])
    volume.save("run/step-2", {name: data[:-100] for name, data in Model(9).train().items()})
    healer.heal(volume.store, print)
    volume.prune(keep_last=1)
    volume.gc()
    generations = volume.store.catalog.generations
    assert [g.path for g in generations.in_state(State.QUARANTINED)] == [b"run/step-2"]
    volume.prune("run/step-2", quarantined=True) if how == "named" else volume.remove("run")
    assert volume.gc(grace=3600).expired == []
    assert "run/step-2" in volume.gc().expired
    assert generations.in_state(State.QUARANTINED) == []


def test_a_series_without_the_metric_is_kept_whole():
    scored = [Candidate(f"step-{n}", n, n, 1, {"loss": loss}) for n, loss in enumerate([0.1, 0.5, 0.9])]
    unscored = [Candidate(f"ema-{n}", n, n, 1) for n in range(2)]
    verdicts = plan_run([scored, unscored], make_policy({"keep_best": 1, "metric": "loss", "mode": "min"}), 9)
    assert [each.candidate.path for each in verdicts if not each.kept_by] == ["step-1"]


def test_thinning_real_trainer_output(volume):
    output = saved("hf_trainer") / "lora"
    import_tree(volume.writer, output, b"run")
    volume.prune(weights_only_after=0.001)
    volume.gc()
    assert volume.paths() == ["run/checkpoint-6", "run/checkpoint-8", "run/weights-only/checkpoint-4"]
    whole = {file.name: file.read_bytes() for file in (output / "checkpoint-4").iterdir()}
    del whole["optimizer.pt"]
    assert volume.restored("run/weights-only/checkpoint-4") == whole


def test_an_edit_does_not_make_an_old_checkpoint_new(volume):
    save_steps(volume, [1, 2, 3], age=DAY)
    volume.save("run/step-1", {"config.json": b"{}"})
    volume.remove("run/step-3/optimizer.safetensors")
    volume.prune(keep_last=1)
    assert volume.paths() == ["run/step-3"]


@pytest.mark.parametrize(
    ("verdict", "ending", "stays"),
    [("unconfirmed", "failed", True), ("broken", "well", True), ("broken", "failed", False)],
)
def test_one_that_is_not_whole_is_kept_beside_the_others_if_it_may_load(volume, verdict, ending, stays):
    save_steps(volume, [1, 2, 3, 4], age=DAY)
    volume.set(settle_time=0)
    generations = volume.store.catalog.generations
    [g] = generations.at(b"run/step-3")
    g.state, g.info.fault = State.PARTIAL, "it looks odd"
    g.evidence.verdict, g.evidence.ending, g.evidence.final = Verdict(verdict), Ending(ending), True
    generations.save(g)
    reasons = kept_by(volume.prune(keep_last=2))
    assert [reasons[f"run/step-{step}"] for step in (1, 2, 3)] == [(), ("keep-last",), ("keep-last",) * stays]
