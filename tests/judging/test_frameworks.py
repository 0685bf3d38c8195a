"""Habits of the real frameworks that look like damage, and damage that looks like none."""

import os
import shutil
import subprocess

import pytest
from support.judging import frameworks as jobs
from support.judging.answers import require_answer
from support.judging.stage import differences, lines_about, staged, tree

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run_job():
    with jobs.frameworks() as run:
        yield run


@pytest.fixture
def stage(tmp_path):
    with staged(tmp_path) as mounted:
        yield mounted


def shell(*command):
    subprocess.run(command, check=True, start_new_session=True, timeout=100)


def require_left_alone(stage):
    written = tree(stage.dir)
    for new_store in (False, True):
        said = stage.remount(new_store)
        assert not differences(tree(stage.dir), written), said
        assert set(stage.node.states().values()) == {"durable"}


@pytest.mark.parametrize(
    ("job", "newest"),
    [(jobs.trainer_on_each_node, "checkpoint-4"), (jobs.deepspeed_on_each_node, "global_step3")],
    ids=["trainer", "deepspeed"],
)
def test_a_node_with_its_own_volume_keeps_its_part_of_each_save(tmp_path, run_job, job, newest):
    with staged(tmp_path / "a") as first, staged(tmp_path / "b") as second:
        run_job(job, first.dir / "run", second.dir / "run")
        assert tree(first.dir / "run" / newest).keys() != tree(second.dir / "run" / newest).keys()
        for stage in (first, second):
            require_left_alone(stage)
            assert stage.node.json("latest", "run")["path"] == f"run/{newest}"


def test_deepspeed_resumes_from_what_ds_to_universal_wrote(stage, run_job):
    run_job(jobs.deepspeed, stage.dir / "run")
    run_job(jobs.ds_to_universal, stage.dir / "run/global_step3")
    require_left_alone(stage)
    run_job(jobs.deepspeed_from_universal, stage.dir / "run", 3)


def test_lightning_does_not_write_through_a_link_in_place_of_a_deleted_last_ckpt(stage, run_job):
    run_job(jobs.lightning, run := stage.dir / "run", 4)
    shell("rm", run / "last.ckpt")
    before = tree(run)
    stage.change("heal", "--settle-time", "0")
    assert tree(run) == before
    run_job(jobs.lightning, run, 8, run / "epoch=1-step=4.ckpt")
    assert tree(run).items() >= before.items()
    assert not (run / "last.ckpt").is_symlink()


def test_the_final_model_of_dcps_hugging_face_writer_stays(stage, run_job):
    run_job(jobs.dcp_with_a_final_export, run := stage.dir / "run")
    assert len(list(run.glob("step-30/model-*.safetensors"))) == 2
    require_left_alone(stage)


@pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")
def test_checkpoints_that_rsync_brought_in_are_whole(stage, run_job, tmp_path):
    run_job(jobs.trainer, tmp_path / "elsewhere", 6)
    shell("rsync", "-a", f"{tmp_path}/elsewhere/", run := stage.dir / "run")
    run_job(jobs.trainer, run, 8, resume=True)
    stage.node.sync()
    assert stage.node.states() == {f"run/checkpoint-{step}": "durable" for step in (2, 4, 6, 8)}
    written = tree(run)
    stage.change("prune", run, "--keep-last", "10")
    assert not differences(tree(run), written)
    require_left_alone(stage)


def test_the_trainer_resumes_from_latest_after_save_model(stage, run_job):
    run_job(jobs.trainer, run := stage.dir / "run", 4, export=True)
    assert (run / "model.safetensors").exists()
    stage.node.sync()
    require_answer(stage.node, "run", "checkpoint-4")
    run_job(jobs.trainer, run, 5, resume=stage.node("latest", run).stdout.rstrip("\n"))


def test_after_going_back_the_branch_that_was_saved_last_counts(stage, run_job):
    run_job(jobs.trainer, run := stage.dir / "run", 8)
    run_job(jobs.trainer, run, 3, resume=run / "checkpoint-2")
    stage.node.sync()
    require_answer(stage.node, "run", "checkpoint-3")
    stage.change("prune", run, "--keep-last", "2")
    assert {"checkpoint-2", "checkpoint-3"} <= set(os.listdir(run))


def test_both_of_megatron_bridges_pointers_are_turned(stage, run_job, tmp_path):
    """It is damaged before it arrives, or else healing would bring back the shard as it was."""
    run_job(jobs.megatron_bridge, source := tmp_path / "elsewhere")
    os.truncate(source / "iter_0000300/__0_0.distcp", 5000)
    shell("cp", "-a", source, stage.dir / "run")
    stage.node.umount()
    for node in (stage.twin(), stage.node):
        node.mount()
        assert not (node / "run/iter_0000300").exists()
        assert (node / "run/latest_checkpointed_iteration.txt").read_text() == "200"
        assert not (state := node / "run/latest_train_state.pt").is_symlink()
        assert state.read_bytes() == (node / "run/iter_0000200/train_state.pt").read_bytes()


def test_a_first_accelerate_save_that_was_killed_is_warned_of(stage, run_job):
    run_job(jobs.accelerate_killed_after_its_weights, stage.dir / "run/checkpoint-5", code=-9)
    assert os.listdir(stage.dir / "run/checkpoint-5") == ["model.safetensors"]
    stage.node.sync()
    assert "killed" in stage.node("ls").stdout
    for new_store in (False, True):
        assert lines_about("run/checkpoint-5", stage.remount(new_store))
