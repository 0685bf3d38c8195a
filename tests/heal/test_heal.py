"""What healing does to a run, and that `undelete` takes it back."""

import errno
import json
import os
import shutil

import pytest
from support.mounts import eventually
from support.runs import Run, weights

from ckptfs.catalog.locks import Lock

pytestmark = pytest.mark.slow(on="postgres")
PRETRAINED = json.dumps({"model_type": "llama", "transformers_version": "5.0.0"}).encode()


def test_a_partial_checkpoint_is_set_aside_and_its_pointers_turned(run):
    run.save("step_1")
    run.save("step_2", torn=True)
    run.write("latest", b"step_2")
    (run / "last").symlink_to("step_2")
    run.write("train.log", b"loss 0.5\n")
    run.sync()
    broken = run.files()

    said = run.node("heal", "--dry-run").stdout
    assert f"Would set aside {run.name}/step_2: optimizer.safetensors" in said and "Would point" in said
    assert run.files() == broken

    said = run.node("heal").stdout
    assert (
        f"Set aside {run.name}/step_2" in said and f"Pointed {run.name}/latest to {run.name}/step_1" in said
    )
    assert run.names() == ["last", "latest", "step_1", "train.log"]
    assert (run / "latest").read_text() == os.readlink(run / "last") == "step_1"
    assert run.states() == {"step_1": "durable", "step_2": "quarantined"}
    assert run.heal() == ""

    run.node("undelete", run / "step_2")
    assert run.heal() == ""
    assert run.files() == broken


def test_a_torn_overwrite_gives_way_to_the_version_before(run):
    run.write("last.safetensors", weights(1))
    run.write("last.safetensors", weights(2))
    run.write("last.safetensors", weights(3)[:5000])
    assert "Brought back last.safetensors" in run.heal()
    assert run.files() == {"last.safetensors": weights(2)}
    run.undelete("last.safetensors")
    assert run.files() == {"last.safetensors": weights(3)[:5000]}
    run.undelete("last.safetensors")
    assert run.files() == {"last.safetensors": weights(2)}


def test_a_directory_with_files_of_two_saves_gives_way_to_the_first(run):
    run.save("last")
    whole = run.files()
    run.write("last/model.safetensors", weights("newer"))
    mixed = run.files()
    assert "optimizer.safetensors was not written, as it was in the saves before" in run.heal()
    assert run.files() == whole
    run.undelete("last")
    assert run.files() == mixed


def test_an_older_save_that_was_brought_back_is_not_mixed_with_the_next(run):
    for seed in (1, 2):
        run.save("last", seed)
        run.sync()
    run.undelete("last")
    with run.unchanged():
        run.write("last/model.safetensors", weights(3))
        assert "optimizer.safetensors was not written" in run.heal()


@pytest.mark.parametrize(("held", "more"), [("optimizer", []), ("optimizer", [4]), ("DONE", [4])])
def test_a_file_that_a_child_holds_past_its_save_mixes_no_saves(run, held, more):
    """Its RELEASE comes only when the next save has begun."""

    def files(save):
        states = {f"{part}.safetensors": weights((run.name, save, part)) for part in ("model", "optimizer")}
        return {f"last/{name}": data for name, data in (states | {"DONE": b""}).items()}

    for name, data in files(1).items():
        run.write(name, data)
    run.sync()
    with run.store.catalog.lock(Lock.PUBLISH):
        for name, data in files(2).items():
            with open(run / name, "wb") as file:
                file.write(data)
                if held in name:
                    child = os.dup(file.fileno())
        for name, data in files(3).items():
            run.write(name, data)
            if name.endswith("model.safetensors"):
                os.close(child)
        for save in more:
            for name, data in files(save).items():
                run.write(name, data)
    with run.unchanged():
        assert run.heal() == ""
    assert run.states() == {"last": "durable"}


def test_a_file_that_was_sealed_late_does_not_shift_where_later_saves_begin(run):
    with run.store.catalog.lock(Lock.SURVEY):
        run.save("last", 1)
        run.write("last/model.safetensors", weights("model 2"))
        with open(run / "last/optimizer.safetensors", "wb") as file:
            file.write(weights("optimizer 2"))
            child = os.dup(file.fileno())
        run.write("last/model.safetensors", weights("model 3"))
        os.close(child)
        eventually(lambda: not run.store.catalog.tree.at_work())
        run.write("last/optimizer.safetensors", weights("optimizer 3"))
    run.sync()
    with run.store.catalog.lock(Lock.SURVEY):
        for seed in (4, 5):
            run.save("last", seed)
        whole = run.files()
        run.write("last/model.safetensors", b"")
    assert "Brought back last" in run.heal() and run.files() == whole


def test_a_save_by_renames_into_one_directory_is_kept_before_anybody_has_looked(run):
    def save(seed, names):
        for name in names:
            run.write(f"last/{name}.tmp", weights((seed, name)))
            (run / f"last/{name}.tmp").rename(run / f"last/{name}.safetensors")

    with run.store.catalog.lock(Lock.SURVEY):
        save(1, ["model", "optimizer"])
        save(2, ["model", "optimizer"])
        whole = run.files()
        save(3, ["model"])
    assert "Brought back last" in run.heal()
    assert run.files() == whole


def test_a_first_last_file_that_is_torn_becomes_a_copy_of_the_newest(run):
    run.write("model-1.safetensors", weights(1))
    run.write("last.safetensors", weights(1)[:5000])
    assert "a copy of model-1.safetensors" in run.heal()
    assert run.files() == {"model-1.safetensors": weights(1), "last.safetensors": weights(1)}


def test_what_rotation_deleted_for_an_unfinished_save_comes_back(run):
    run.save("step_1")
    whole, saved_at = run.files(), (run / "step_1").stat().st_mtime_ns
    shutil.rmtree(run / "step_1")
    run.save("step_2", torn=True)
    torn = run.files()
    assert "Brought back step_1" in run.heal()
    assert run.files() == whole and (run / "step_1").stat().st_mtime_ns == saved_at
    run.undelete("step_2")
    assert run.files() == whole | torn


def test_an_emptied_run_stays_empty(run):
    run.save("step_1")
    run.save("step_2")
    shutil.rmtree(run / "step_1")
    last = run.files()
    shutil.rmtree(run / "step_2")
    assert "has no checkpoint. Its last good one, step_2, can be undeleted" in run.heal()
    assert run.names() == []
    run.undelete("step_2")
    assert run.files() == last


def test_a_rollback_by_hand_stands(run):
    for step in (1, 2, 3):
        run.save(f"step_{step}")
    shutil.rmtree(run / "step_3")
    run.write("latest", b"step_1")
    with run.unchanged():
        assert run.heal() == ""


def test_a_broken_checkpoint_that_no_resume_picks_stays(run):
    run.save("step_1", torn=True)
    run.save("step_2")
    assert run.heal() == ""
    assert run.states() == {"step_1": "damaged", "step_2": "durable"}


def test_half_of_a_first_save_is_not_brought_back_as_a_checkpoint(run):
    run.write("step_1/model.safetensors", weights(1))
    run.sync()
    run.write("step_1/optimizer.safetensors", weights(2)[:5000])
    assert "A job will start from the beginning" in run.heal()
    assert run.names() == []


@pytest.mark.parametrize(("saves", "temporary"), [(1, "model.safetensors.tmp"), (2, ".tmpAb3dE9")])
def test_the_only_checkpoint_outlives_a_kill_in_the_next_saves_temporary_file(run, saves, temporary):
    for seed in range(saves):
        run.save("last", seed + 1)
        run.sync()
    whole = run.files()
    for earlier in run.store.catalog.generations.in_run(run.name.encode()):
        if not earlier.visible:  # As gc does after the grace time.
            run.store.catalog.generations.remove(earlier.id)
    run.write(f"last/{temporary}", weights("next")[:5000])
    run.heal()
    assert run.files().items() >= whole.items() and run.latest() == "last"


def export(run, step):
    run.write(f"checkpoint-{step}/config.json", PRETRAINED)
    run.write(f"checkpoint-{step}/model.safetensors", weights(step))


def test_a_first_trainer_checkpoint_with_only_weights_is_set_aside(run):
    for step in (2, 3):  # The second attempt is killed at the same point.
        export(run, step)
        assert f"Set aside checkpoint-{step}: trainer_state.json is missing" in run.heal()
        assert run.names() == []


@pytest.mark.parametrize("rotate", [False, True])
def test_a_series_of_exports_is_whole(run, rotate):
    export(run, 1)
    if rotate:
        shutil.rmtree(run / "checkpoint-1")
    export(run, 2)
    run.sync()
    for name in run.names():
        run.write(f"{name}/eval_results.json", b"{}")
    assert run.heal() == ""
    assert set(run.states().values()) == {"durable"}


@pytest.mark.parametrize("seen_halfway", [False, True])
def test_a_smaller_save_is_finished_once_its_job_goes_on(run, seen_halfway):
    run.save("step_1")
    run.write("step_2/model.safetensors", weights(2))
    assert run.states()["step_2"] == "writing" and run.latest() == "step_1"
    run.write("step_3/model.safetensors", weights(3))
    if seen_halfway:
        run.sync()
    run.write("step_3/optimizer.safetensors", weights(4)[:999])
    run.heal()
    assert run.names() == ["step_1", "step_2"]


def test_an_export_that_comes_and_goes_harms_no_checkpoint(run):
    run.save("step_1")
    run.write("step_1/ema.safetensors", weights(1))
    run.save("step_2")
    run.save("step_3")
    run.sync()
    run.write("step_3/model_fp16.safetensors", weights(3))
    run.sync()
    assert set(run.states().values()) == {"durable"}
    (run / "step_3/model_fp16.safetensors").unlink()
    assert run.heal() == "" and set(run.states().values()) == {"durable"}


def test_an_unconfirmed_save_that_is_deleted_can_be_undeleted(run):
    run.save("step_1")
    run.write("step_2/model.safetensors", weights(2))
    run.sync()
    shutil.rmtree(run / "step_2")
    run.sync()
    run.undelete("step_2")
    assert (run / "step_2/model.safetensors").read_bytes() == weights(2)


@pytest.mark.parametrize(
    ("name", "comes_back"), [("model.safetensors", True), ("optimizer.safetensors", False)]
)
def test_to_delete_the_optimizer_is_an_edit_and_the_weights_half_a_rotation(run, name, comes_back):
    run.save("step_1")
    run.save("step_2")
    run.sync()
    (run / "step_2" / name).unlink()
    run.heal()
    assert (run / "step_2" / name).exists() == comes_back and run.latest() == "step_2"


def test_a_layout_of_the_users_own(run):
    for name in ("save-9/shard-0.dat", "save-9/COMMIT", "save-10/shard-0.dat", "notes-11/shard-0.dat"):
        run.write(name, name.encode())
    assert "Set aside save-10: COMMIT was not written" in run.heal()
    assert run.names() == ["notes-11", "save-9"] and run.latest() == "save-9"


def test_nans_are_shown_and_passed_over_but_moved_only_when_asked(run):
    run.save("step_1")
    run.save("step_2", nans=3)
    run.save("step_3", nans=70)
    run.write("latest", b"step_3")
    diverged = run.files()
    assert run.heal() == "" and run.files() == diverged
    assert [c["nans"] for c in run.node.json("ls", run.dir)] == [0, 3, 70]
    assert "70 NaNs" in run.node("ls", run.dir).stdout
    assert run.latest() == "step_1"

    assert f"Set aside {run.name}/step_3: it holds NaNs" in run.node("heal", "--nans").stdout
    assert run.names() == ["latest", "step_1"] and (run / "latest").read_text() == "step_1"
    run.undelete("step_2")
    run.undelete("step_3")
    assert run.files() == diverged


def test_a_read_that_finds_no_good_copy_fails_and_sets_the_checkpoint_aside(node, new_node):
    with Run(node, "run") as first:
        first.save("step_1")
        first.sync()
        good, older = first.files(), set(node.remote.glob("packs/*"))
        first.save("step_2")
        first.write("latest", b"step_2")
        first.sync()
        pack = max(set(node.remote.glob("packs/*")) - older, key=lambda path: path.stat().st_size)
        shutil.copytree(node.remote, copy := node.remote.with_name("copy"))
    data = bytearray(pack.read_bytes())
    data[len(data) // 3] ^= 1
    (copy / "packs" / pack.name).write_bytes(data)

    other = new_node(copy)
    other.mount("--takeover")
    with pytest.raises(OSError) as failure:
        for name in ("model", "optimizer"):
            (other / f"run/step_2/{name}.safetensors").read_bytes()
    assert failure.value.errno == errno.EIO
    assert Run(other, "run").files() == good | {"latest": b"step_1"}
    assert other.states()["run/step_2"] == "quarantined"
    assert "Set aside run/step_2: a file in it is damaged" in other.log


def test_a_pin_follows_a_rename(run):
    run.save("step_1")
    run.sync()
    run.node("pin", run / "step_1")
    (run / "step_1").rename(run / "best")
    assert [(c["path"], c["pinned"]) for c in run.node.json("ls", run.dir)] == [(f"{run.name}/best", True)]


def test_checkpoints_that_lost_their_optimizer_to_pruning_are_not_for_resuming(run):
    run.save("step_2")
    run.save("weights-only/step_1")
    run.sync()
    (run / "weights-only/step_1").rename(run / "weights-only/step_3")
    assert run.latest() == "step_2"
    run.save("weights-only/step_4", torn=True)
    assert run.heal() == ""


def test_undelete_with_nothing_to_bring_back(run):
    run.save("step_1")
    for name in ("step_1", "step_7"):
        assert "No deleted checkpoint" in run.node("undelete", run / name, code=2).stderr
