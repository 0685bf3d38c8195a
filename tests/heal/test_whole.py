"""No whole checkpoint is set aside, nor any save in progress."""

import shutil
import time

import pytest
from support.mounts import tree_of
from support.runs import weights
from support.saved import PROGRAMS, saved

from ckptfs.store.store import Store
from ckptfs_lifecycle.heal import healer

pytestmark = pytest.mark.slow(on="postgres")


def test_no_workload_needs_healing_here_or_on_a_new_store(node, new_node):
    for program in PROGRAMS:
        shutil.copytree(saved(program), node / program, symlinks=True)
    before = tree_of(node.dir)
    node.sync()
    assert node("heal", "--nans").stdout == ""
    node.umount()
    other = new_node()
    assert other.mount().stderr == ""
    assert tree_of(other.dir) == before
    states = other.states()
    assert set(states.values()) == {"durable"}
    assert {path.partition("/")[0] for path in states} == set(PROGRAMS)


@pytest.mark.parametrize(
    ("program", "older", "newer", "slow"),
    [
        ("deepspeed_zero", "global_step2", "global_step3", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("dcp", "step-3", "step-4", "__1_0.distcp"),
        ("hf_trainer", "lora/checkpoint-6", "lora/checkpoint-8", "rng_state.pth"),
    ],
)
def test_heal_waits_for_a_rank_that_has_yet_to_begin_and_then_leaves_it(run, program, older, newer, slow):
    source = saved(program)
    shutil.copytree(source / older, run / older)
    shutil.copytree(source / newer, run / newer, ignore=shutil.ignore_patterns(slow))
    data, said, opened = (source / newer / slow).read_bytes(), [], []
    run.sync()

    def slow_rank(line):
        said.append(line)
        if "Waiting" in line and not opened:
            opened.append((run / newer / slow).open("wb", buffering=0))
            opened[0].write(data[:1000])

    with Store(run.node.store, {"settle_time": "1h"}) as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: None)
        assert not healer.heal(store, slow_rank)
    assert "Waiting" in said[0] and said[-1].endswith(f"{newer} is being written, so it was left alone.")
    assert "is being written" in run.heal()  # However long ago it last wrote.
    with opened[0] as file:
        file.write(data[1000:])
    assert "Set aside" not in run.heal()
    assert list(run.states().values()) == ["durable", "durable"]


def test_heal_acts_once_the_stated_time_has_passed(run):
    run.save("step_1")
    run.save("step_2", torn=True)
    run.node("heal", "--settle-time", "2s")
    assert run.names() == ["step_1"]


def test_an_overwrite_in_progress_is_left_alone(run):
    run.write("last.safetensors", weights(1))
    with (run / "last.safetensors").open("wb", buffering=0) as file:
        file.write(weights(2)[:5000])
        assert run.heal() == "last.safetensors is being written, so it was left alone."
        assert run.states() == {"last.safetensors": "writing"}
        file.write(weights(2)[5000:])
    assert run.heal() == ""
    assert run.files() == {"last.safetensors": weights(2)}
