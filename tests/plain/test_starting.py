"""What a job finds in a plain directory, and what becomes of the files that were there."""

import json
import os
import shutil

import pytest
from support.mounts import tree_of
from support.plain import PAIR, pair, save, steps, tags
from support.volumes import restored

from ckptfs_lifecycle.plain import start


def test_a_new_node_gets_the_ordinary_files_and_what_a_resume_may_ask_for(machine):
    def job(top):
        for step in (10, 20, 30, 40, 50):
            save(place := top / f"run/checkpoint-{step}", step, "model.safetensors", "optimizer.pt")
            state = {"global_step": step, "best_model_checkpoint": "/elsewhere/checkpoint-10"}
            (place / "trainer_state.json").write_text(json.dumps(state))
        (top / "run/current").symlink_to("checkpoint-30")
        (top / "run/notes.txt").write_text("lr 3e-4")
        steps(1, 2, run="other")(top)

    saved = tree_of(machine.run(job))
    found = tree_of((other := machine.twin("other")).run())
    left_out = ("run/checkpoint-20", "run/checkpoint-40", "other/step_1")
    assert found == {path: each for path, each in saved.items() if not path.startswith(left_out)}
    assert tree_of(other.run(fetch="all")) == saved


def test_what_was_never_fetched_is_not_deleted_and_is_replaced_whole(machine):
    def job(top):
        shutil.rmtree(top / "run")
        save(top / "run/step_1", "new", PAIR[0])

    machine.run(steps(1, 2, 3))
    (other := machine.twin("other")).run(job)
    assert tags(restored(other.remote)) == pair("run/step_2", 2) | {"run/step_1/model.pt": "new"}


def test_files_that_were_there_first_stay_and_become_durable(machine):
    steps(1, 2)(machine.dir)
    before = tree_of(machine.dir)
    assert tree_of(machine.run()) == before
    assert tags(restored(machine.remote)) == pair("run/step_1", 1) | pair("run/step_2", 2)


def test_a_torn_checkpoint_that_was_there_first_is_kept_out_of_the_way(machine):
    steps(1, 2)(machine.dir)
    os.truncate(machine.dir / "run/step_2/optimizer.pt", 500)
    assert tags(machine.run()) == pair("run/step_1", 1)
    assert machine.set_aside().keys() == pair("run/step_2", 2).keys()


def test_what_differs_from_the_volume_and_is_not_known_to_be_newer_is_set_aside(machine):
    machine.run(lambda top: (steps(1, 2)(top), (top / "notes.txt").write_text("theirs")))
    other = machine.twin("other")
    shutil.copytree(machine.dir / "run/step_1", other.dir / "run/step_1")
    save(other.dir / "run/step_2", "stale")
    save(other.dir / "run/step_9", "stale")
    save(other.dir / "mine/step_1", "mine")
    (other.dir / "notes.txt").write_text("ours")
    assert tags(other.run()) == pair("run/step_1", 1) | pair("run/step_2", 2) | pair("mine/step_1", "mine")
    assert not (other.dir / "run/step_9").exists()
    assert (other.dir / "notes.txt").read_text() == "theirs" and other.set_aside()["notes.txt"] == b"ours"
    assert tags(other.set_aside()) == pair("run/step_2", "stale") | pair("run/step_9", "stale")


def test_changes_between_two_runs_are_taken_in_but_deletions_are_not(machine):
    machine.run(steps(1, 2))
    steps(3)(machine.dir)
    shutil.rmtree(machine.dir / "run/step_1")
    assert tags(machine.run()) == pair("run/step_2", 2) | pair("run/step_3", 3)
    assert len(restored(machine.remote)) == 6 and not machine.set_aside()


def test_a_returning_node_gives_way_to_what_another_has_saved(machine):
    machine.run(lambda top: save(top / "run/last", 1))
    other = machine.twin("other")
    other.run(lambda top: save(top / "run/last", 2))
    shutil.rmtree(machine.remote)
    shutil.copytree(other.remote, machine.remote)
    save(machine.dir / "run/last", "stale", PAIR[0])
    assert tags(machine.run()) == pair("run/last", 2)
    assert tags(machine.set_aside()) == {"run/last/model.pt": "stale"}


@pytest.mark.parametrize("rebooted", [False, True])
def test_after_a_crash_an_uncopied_save_counts_only_if_it_cannot_be_a_mix(machine, monkeypatch, rebooted):
    machine.run(lambda top: (steps(1)(top), save(top / "fixed/last", 1)))
    with machine.session():
        steps(2)(machine.dir)
        save(machine.dir / "fixed/last", 2)
        save(machine.dir / "fixed/last", 3, PAIR[0])
    if rebooted:
        monkeypatch.setattr(start, "boot_id", lambda: "another")
    expected = pair("run/step_1", 1) | pair("fixed/last", 1) | ({} if rebooted else pair("run/step_2", 2))
    assert tags(machine.run()) == expected
    assert len(machine.set_aside()) == (4 if rebooted else 2)


def test_a_checkpoint_that_proves_damaged_gives_way_to_the_one_before(machine):
    machine.run(steps(1, 2))
    machine.volume.damage(machine.remote, "run/step_2/model.pt")
    other = machine.twin("other")
    assert tags(other.run()) == pair("run/step_1", 1)
    assert any(line.startswith("Set aside run/step_2") for line in other.said)
