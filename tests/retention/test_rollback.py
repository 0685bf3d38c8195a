"""Rolling a run back, and undoing that. tests/service/test_rolling_back.py has live jobs and frameworks."""

import itertools
import json
import shutil

import pytest
from support.runs import files_of, weights

from ckptfs.errors import CkptfsError, UsageError
from ckptfs_api import open_volume
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.heal.rollback.rollback import roll_back, undo
from ckptfs_lifecycle.transfer.restorer import restore

on_sqlite = pytest.mark.parametrize("new_catalog", ["sqlite"], indirect=True)
seeds = itertools.count()


def small(nans=0):
    return weights(next(seeds), nans, count=500)


def save(volume, *steps, name="step-{}", nans=0, **pointers):
    for step in steps:
        files = {"model.safetensors": small(nans), "optimizer.safetensors": small()}
        volume.save(f"run/{name.format(step)}", files, age=1000 - next(seeds) / 10)
        if pointers:
            volume.save("run", {file: form.format(step).encode() for file, form in pointers.items()})


def shown(volume):
    restore(volume.store, b"run", copy := volume.directory / "shown", print)
    found = files_of(copy)
    shutil.rmtree(copy)
    return found


def names(volume):
    return sorted({path.partition("/")[0] for path in shown(volume)})


def resumes_from(volume):
    return reports.latest(volume.store, b"run").path.removeprefix("run/")


def test_a_rollback_lasts_and_can_be_undone(volume):
    save(volume, 100, 200, 300, 400, latest="step-{}")
    volume.link("run/best", "step-300")
    volume.link("run/current", "/mnt/ckpt/run/step-400")
    volume.link("run/last.safetensors", "step-400/model.safetensors")
    before = shown(volume)
    planned = roll_back(volume.store, b"run", 200, dry_run=True)
    assert shown(volume) == before

    done = roll_back(volume.store, b"run", 200)
    assert (done.set_aside, done.pointers) == (planned.set_aside, planned.pointers)
    assert done.set_aside == ["run/step-300", "run/step-400"] and not done.notes
    earlier = {path: data for path, data in before.items() if path.startswith(("step-1", "step-2"))}
    turned = {"latest": b"step-200", "current": "step-200", "last.safetensors": "step-200/model.safetensors"}
    assert shown(volume) == earlier | turned
    assert not roll_back(volume.store, b"run", 200).set_aside

    assert not healer.heal(volume.store, print)
    volume.writer.sync()
    volume.gc()
    far = open_volume(remote=volume.remote)
    assert far.latest("run").step == 200
    assert [(c.step, c.state) for c in far.checkpoints() if c.rolled_back] == [
        (300, "quarantined"),
        (400, "quarantined"),
    ]
    assert far.undo_rollback("run", dry_run=True).step == 400

    undo(volume.store, b"run")
    volume.writer.sync()
    assert files_of(far.restore("run", volume.directory / "out")) == before
    assert {(c.state, c.rolled_back) for c in far.checkpoints()} == {("durable", False)}
    with pytest.raises(UsageError, match="none can be undone"):
        undo(volume.store, b"run")


@on_sqlite
def test_undoing_after_new_saves_swaps_the_branches(volume):
    save(volume, 100, 200, 300, latest="step-{}")
    old = shown(volume)
    roll_back(volume.store, b"run", 100)
    save(volume, 200, 500, latest="step-{}")
    new = shown(volume)
    for expected, step in (old, 300), (new, 500), (old, 300):
        assert undo(volume.store, b"run").step == step
        assert shown(volume) == expected and resumes_from(volume) == f"step-{step}"


def move(volume, old, new):
    tree = volume.store.catalog.tree
    with volume.store.catalog.write():
        run, inode = tree.resolve(b"run").id, tree.resolve(f"run/{old}".encode()).id
        tree.link(run, new.encode(), inode, 0)
        tree.unlink(run, old.encode(), inode, 0)


@on_sqlite
def test_undoing_keeps_an_older_checkpoint_that_was_moved_into_the_way(volume):
    save(volume, 100, 200, 300)
    before = shown(volume)
    roll_back(volume.store, b"run", 200)
    move(volume, "step-100", "step-300")
    moved = shown(volume)
    assert undo(volume.store, b"run").set_aside == ["run/step-300"]
    assert shown(volume) == {path: data for path, data in before.items() if "100" not in path}
    volume.gc()
    undo(volume.store, b"run")
    assert shown(volume) == moved


@on_sqlite
@pytest.mark.parametrize("name", ["best/notes.txt", "best"])
def test_no_pointer_comes_back_over_what_has_taken_its_name(volume, name):
    save(volume, 100, 200)
    volume.link("run/best", "step-200")
    roll_back(volume.store, b"run", 100)
    volume.save("run", {name: b"mine"})
    with pytest.raises(UsageError, match="run/best is where a pointer belongs"):
        undo(volume.store, b"run")
    volume.undelete("run/step-200")
    assert shown(volume)[name] == b"mine" and resumes_from(volume) == "step-200"


@on_sqlite
def test_a_deleted_step_comes_back_and_so_does_one_that_was_set_aside(volume):
    save(volume, 100, 200, 300, 400)
    before = shown(volume)
    volume.remove("run/step-100")
    volume.remove("run/step-200")
    assert roll_back(volume.store, b"run", 100).brought_back == {"run/step-100": "run/step-100"}
    assert shown(volume) == {path: data for path, data in before.items() if "100" in path}
    roll_back(volume.store, b"run", 300)
    assert names(volume) == ["step-100", "step-300"] and resumes_from(volume) == "step-300"


@on_sqlite
def test_the_branch_that_was_left_is_neither_healed_back_nor_taken_for_the_last_good(volume):
    save(volume, 100, 200, 300)
    volume.remove("run/step-200")
    roll_back(volume.store, b"run", 100)
    volume.save("run/step-200", {"model.safetensors": small()[:999]})
    healer.heal(volume.store, print)
    assert names(volume) == ["step-100"]
    volume.remove("run/step-100")
    volume.gc()
    assert volume.paths(deleted=True) == ["run/step-100"]


@on_sqlite
def test_a_lower_step_that_was_saved_later_goes_too(volume):
    save(volume, 100, 200, 300, 150)
    assert roll_back(volume.store, b"run", 200).set_aside == ["run/step-150", "run/step-300"]
    assert resumes_from(volume) == "step-200"


@on_sqlite
def test_loose_files_move_as_a_save_and_last_becomes_a_copy(volume):
    for step in (10, 20, 30):
        files = {f"{role}-step{step}.safetensors": small() for role in ("model", "optimizer")}
        files[f"model-step{step}.safetensors"] = last = weights(step, count=2000)
        volume.save("run", files)
        volume.save("run", {"last.safetensors": last, "notes.txt": b"mine"})
    before = shown(volume)
    volume.remove("run/optimizer-step10.safetensors")
    done = roll_back(volume.store, b"run", 10)
    assert done.brought_back["run/last.safetensors"] == "run/model-step10.safetensors"
    kept = {path: data for path, data in before.items() if "step10" in path or path == "notes.txt"}
    assert shown(volume) == kept | {"last.safetensors": weights(10, count=2000)}
    undo(volume.store, b"run")
    assert shown(volume) == before


@on_sqlite
def test_a_fixed_name_gets_its_earlier_version(volume):
    saves = {}
    for step in (10, 20, 30):
        state = json.dumps({"global_step": step}).encode()
        saves[step] = volume.save("run/last", {"model.safetensors": small(), "trainer_state.json": state})
    roll_back(volume.store, b"run", 20)
    volume.writer.sync()
    assert volume.restored("run/last") == saves[20]
    undo(volume.store, b"run")
    volume.writer.sync()
    assert volume.restored("run/last") == saves[30]


@on_sqlite
@pytest.mark.parametrize(
    ("name", "pointer", "form"),
    [
        ("iter_{:07d}", "latest_checkpointed_iteration.txt", "{}"),
        ("global_step{}", "latest", "global_step{}"),
        ("step-{}", "latest.txt", "/scratch/run/step-{}"),
    ],
)
def test_a_pointer_keeps_its_form_even_if_it_was_behind(volume, name, pointer, form):
    save(volume, 10, 20, 30, name=name, **{pointer: form})
    volume.save("run", {pointer: form.format(10).encode()})
    roll_back(volume.store, b"run", 20)
    assert shown(volume)[pointer] == form.format(20).encode()


@on_sqlite
def test_what_cannot_be_resumed_from_is_refused(volume):
    save(volume, 10, 20)
    save(volume, 30, nans=5)
    volume.save("run/step-40", {"model.safetensors": small()[:999]})
    volume.save("run/last", {"model.safetensors": weights(0, count=9000)})
    before = shown(volume)
    for run, step, code, words in [
        (b"run", 25, 2, "such as 10, 20"),
        (b"run", 30, 1, "NaNs"),
        (b"run", 40, 1, "No job could resume from run/step-40"),
        (b"run", 20, 1, "may resume from run/last"),
        (b"", 20, 2, "such as run"),
        (b"run/step-20", 20, 2, "such as run"),
        (b"nothing", 20, 2, "not a directory with checkpoints"),
    ]:
        with pytest.raises(CkptfsError, match=words) as raised:
            roll_back(volume.store, run, step)
        assert raised.value.exit_code == code
    assert shown(volume) == before
