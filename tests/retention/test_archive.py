"""`archive = true`: what a job rotates away stays in the remote, if a rule selects it."""

import json
import time

import pytest
from support.runs import files_of, weights

from ckptfs.config.retention import make_policy
from ckptfs.errors import UsageError
from ckptfs_api import open_volume
from ckptfs_cli.fstab import flags_from
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.checkpoints.guard import freeze_before_losing
from ckptfs_lifecycle.checkpoints.policy import Candidate, plan_archive
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.heal.rollback.rollback import roll_back
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.retention import pins, pruner

on_sqlite = pytest.mark.parametrize("new_catalog", ["sqlite"], indirect=True)


def checkpoint(step, loss=1.0):
    state = {"global_step": step, "log_history": [{"step": step, "eval_loss": loss, "epoch": 0.5}]}
    tensors = {f"{name}.safetensors": weights((name, step), count=500) for name in ("model", "optimizer")}
    return tensors | {"trainer_state.json": json.dumps(state).encode()}


def train(volume, steps, losses=None, **rules):
    """Save as a trainer does that keeps two."""
    volume.set(retention=(make_policy(rules),) if rules else ())
    for index, step in enumerate(steps):
        volume.save(f"run/checkpoint-{step}", checkpoint(step, losses[index] if losses else 1.0))
        if index >= 2:
            volume.remove(f"run/checkpoint-{steps[index - 2]}")


def archived(volume):
    return [c.step for c in reports.list_checkpoints(volume.store) if c.state == "archived"]


def test_the_archive_outlasts_gc_and_other_policies(volume):
    train(volume, range(5, 35, 5), keep_last=2, keep_every=10, archive=True)
    assert archived(volume) == [10, 20]
    volume.set(retention=())
    volume.prune(keep_last=1)
    volume.gc()
    assert volume.paths(deleted=True) == ["run/checkpoint-10", "run/checkpoint-20"]
    volume.remove("run")
    volume.gc()
    far = open_volume(remote=volume.remote)
    assert [(c.step, c.state) for c in far.checkpoints()] == [(10, "archived"), (20, "archived")]
    assert far.latest("run") is None
    assert volume.restored("run/checkpoint-10") == checkpoint(10)


@on_sqlite
def test_only_a_policy_with_archive_or_a_command_lets_one_go(volume):
    train(volume, range(10, 70, 10), keep_last=2, keep_every=10, archive=True)
    pins.pin(volume.store, b"run/checkpoint-10")
    for dry_run in (True, False):
        assert archived(volume) == [10, 20, 30, 40]
        done = volume.prune(keep_last=2, keep_every=20, archive=True, dry_run=dry_run)
        assert [d.generation.info.step for d in done.decisions if d.action == "delete"] == [30]
    assert volume.prune(keep_best=1, metric="typo", mode="min", archive=True).problems
    pruner.prune(volume.store, b"run/checkpoint-40", (), drop_archived=True)
    volume.save("run/checkpoint-70", checkpoint(70))
    volume.remove("run/checkpoint-50")
    assert archived(volume) == [10, 20, 50]
    assert not volume.gc(grace=3600).expired
    assert volume.gc().expired == ["run/checkpoint-30", "run/checkpoint-40"]


@on_sqlite
def test_prune_archives_what_was_deleted_before_there_was_a_policy(volume):
    train(volume, range(5, 25, 5))
    volume.prune(keep_last=2, keep_every=10, archive=True)
    assert volume.gc().expired == ["run/checkpoint-5"] and archived(volume) == [10]


@on_sqlite
def test_the_best_is_archived_and_can_be_found_and_gone_back_to(volume, tmp_path):
    losses = [3.0, 1.0, 2.0, 4.0, 2.5]
    train(
        volume, [1, 2, 3, 4, 5], losses, keep_last=2, keep_best=1, metric="eval_loss", mode="min", archive=1
    )
    volume.prune(keep_last=2, keep_best=1, metric="eval_loss", mode="min", archive=True)
    volume.gc()
    far = open_volume(remote=volume.remote)
    assert [(s.step, s.metrics) for s in far.history("run")] == [
        (step, {"eval_loss": loss}) for step, loss in enumerate(losses, 1)
    ]
    assert [far.best("run", metric="eval_loss", mode=mode).step for mode in ("min", "max")] == [5, 4]
    best = far.best("run", metric="eval_loss", mode="min", archived=True)
    assert files_of(far.restore(best, tmp_path / "best")) == checkpoint(2, 1.0)
    with pytest.raises(UsageError, match="Choose one of epoch, eval_loss"):
        far.best("run", metric="accuracy", mode="max")
    roll_back(volume.store, b"run", 2)
    assert reports.latest(volume.store, b"run").step == 2 and not archived(volume)


@on_sqlite
def test_a_save_that_was_seen_half_deleted_is_archived_whole(volume):
    train(volume, [10, 20], keep_every=10, archive=True)
    tree, path = volume.store.catalog.tree, b"run/checkpoint-10/optimizer.safetensors"
    with volume.store.catalog.write():
        freeze_before_losing(volume.store, Layouts(), tree.resolve(path), path)
        tree.remove(tree.resolve(b"run/checkpoint-10").id, b"optimizer.safetensors", time.time_ns())
    survey(volume.store)
    volume.remove("run/checkpoint-10")
    volume.gc()
    assert archived(volume) == [10] and volume.restored("run/checkpoint-10") == checkpoint(10)


@on_sqlite
def test_saves_under_one_name_are_told_apart_by_step(volume, tmp_path):
    volume.set(retention=(make_policy({"keep_every": 20, "archive": True}),))
    for step in range(10, 60, 10):
        volume.save("run/last", checkpoint(step))
    volume.gc()
    far = open_volume(remote=volume.remote)
    assert [c.step for c in far.checkpoints()] == [20, 40, 50]
    for each in far.checkpoints():
        assert files_of(far.restore(each, tmp_path / str(each.step))) == checkpoint(each.step)
    assert files_of(far.restore("run/last", tmp_path / "by-step", step=20)) == checkpoint(20)
    with pytest.raises(UsageError, match="step 30"):
        far.restore("run/last", tmp_path / "none", step=30)


def test_a_rule_that_cannot_match_hinders_no_other_and_max_size_counts_the_tree_first():
    run = [Candidate(str(n), n, n, 1000, protected=("in the tree",) * (n > 8)) for n in range(1, 11)]
    rules = {"keep_every": 2, "keep_best": 1, "metric": "absent", "mode": "min", "archive": True}
    assert [*plan_archive([run], make_policy(rules), 20)] == ["2", "4", "6", "8", "10"]
    assert [*plan_archive([run], make_policy(rules | {"max_size": 4000}), 20)] == ["6", "8", "10"]


def test_archive_needs_a_rule_and_is_a_mount_option():
    with pytest.raises(UsageError, match="needs a rule"):
        make_policy({"archive": "true", "max_size": "1GB"})
    assert make_policy(flags_from("keep_every=5,archive")["retention"]).archive
