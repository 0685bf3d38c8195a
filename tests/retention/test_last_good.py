"""A run keeps something to resume from when policy, damage and half-finished saves come together."""

import os

import pytest
from support.saved import saved
from support.stress_models import Model
from support.volumes import flip

from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.retention import pins
from ckptfs_lifecycle.tools.verify.checker import check
from ckptfs_lifecycle.transfer.importer import import_tree

LONG_AGO = 10**8
"""Else the file that a test adds would make its checkpoint the newest by time."""


def save_and_rot(volume, path, *, hot):
    """Save a checkpoint that shares nothing, flip a bit of it in the remote, and let verify find that."""
    before = volume.objects("packs/")
    volume.save(path, Model(99).train())
    if hot:
        prefetcher.prefetch(volume.store, path.encode())
    new = {key: size for key, size in volume.objects("packs/").items() if key not in before}
    flip(volume.remote / max(new, key=new.get))


def verify(volume):
    return check(volume.store, b"", 1, print)


def heal(volume):
    said = []
    healer.heal(volume.store, said.append)
    volume.writer.sync()
    return "\n".join(said)


def test_a_pruned_checkpoint_is_the_last_good_one_once_its_successor_is_lost(volume):
    good = volume.save("run/step-1", Model().train())
    save_and_rot(volume, "run/step-2", hot=False)
    volume.prune(keep_last=1)
    assert verify(volume).lost
    assert volume.gc().expired == []
    assert "Brought back run/step-1" in heal(volume)
    assert volume.restored("run/step-1") == good


def test_a_checkpoint_that_is_good_only_on_this_node_displaces_no_durable_one(volume):
    good = volume.save("run/step-1", Model().train())
    save_and_rot(volume, "run/step-2", hot=True)
    assert (found := verify(volume)).affected and not found.lost
    volume.prune(keep_last=1)
    assert volume.paths() == ["run/step-1", "run/step-2"]
    volume.remove("run/step-1")
    assert volume.gc().expired == []
    volume.undelete("run/step-1")
    assert volume.restored("run/step-1") == good


def test_every_start_is_told_that_its_only_checkpoint_was_set_aside(volume):
    save_and_rot(volume, "run/step-1", hot=False)
    healer.set_aside_damaged(volume.store, min(verify(volume).lost), lambda _: None)
    assert "A job will start from the beginning" in heal(volume)
    volume.prune(quarantined=True)
    assert heal(volume) == ""


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (("model-{}", "optimizer-{}"), ["model-20", "model-30", "optimizer-20"]),
        (("step_{}_rank0", "step_{}_rank1"), ["step_20_rank0", "step_20_rank1", "step_30_rank0"]),
    ],
)
def test_a_save_of_several_files_stays_until_all_of_the_next_is_there(volume, names, kept):
    model = Model()

    def save(step, names):
        data = model.train().values()
        volume.save("run", {f"{n.format(step)}.safetensors": d for n, d in zip(names, data, strict=False)})

    def left():
        volume.prune(keep_last=1)
        return sorted(os.path.basename(path).removesuffix(".safetensors") for path in volume.paths())

    for step, written in ((0, names), (10, names), (20, names), (30, names[:1])):
        save(step, written)
    assert left() == kept
    save(30, names[1:])
    assert left() == [name.format(30) for name in names]


def test_a_thinned_checkpoint_is_still_whole_after_an_evaluation(volume):
    import_tree(volume.writer, saved("hf_trainer") / "lora", b"run")
    volume.set(settle_time=0)
    volume.prune(weights_only_after=0.001)
    volume.save("run/weights-only/checkpoint-4", {"eval_results.json": b"{}"}, age=LONG_AGO)
    volume.prune(keep_every=4)
    volume.gc()
    assert volume.paths() == ["run/checkpoint-8", "run/weights-only/checkpoint-4"]
    assert "eval_results.json" in volume.restored("run/weights-only/checkpoint-4")


def overwrite(volume, path, name, data):
    volume.remove(f"{path}/{name}")
    volume.save(path, {name: data}, age=LONG_AGO)


def test_a_pin_still_protects_after_a_note_is_rewritten(volume):
    model = Model()
    volume.save("run/step-1", model.train() | {"README.md": b"draft"})
    volume.save("run/step-2", model.train())
    pins.pin(volume.store, b"run/step-1")
    overwrite(volume, "run/step-1", "README.md", b"final")
    volume.prune(keep_last=1)
    assert volume.paths() == ["run/step-1", "run/step-2"]
    pins.unpin(volume.store, b"run/step-1")
    volume.prune(keep_last=1)
    assert volume.paths() == ["run/step-2"]


def test_a_pinned_save_can_be_reached_behind_later_ones(volume):
    model, name = Model(), "model.safetensors"
    pinned = volume.save("run", {name: model.train()[name]})
    pins.pin(volume.store, f"run/{name}".encode())
    for _ in range(2):
        overwrite(volume, "run", name, model.train()[name])
    healer.undelete(volume.store, f"run/{name}".encode(), pinned=True)
    volume.writer.sync()
    assert volume.restored("run") == pinned
