"""Saves that Ctrl-C stops between two tensors. Their writers close the file, which is then valid."""

import sys

import pytest
from support.judging.stage import staged

JOB = """
import os, sys, h5py, numpy as np
directory, kind, ending, saves = sys.argv[1:]
print("paused", flush=True)
input()

class Tensor:
    def __init__(self, is_fatal, length):
        self.is_fatal, self.length = is_fatal, length

    def __array__(self, dtype=None, copy=None):
        if self.is_fatal:
            raise KeyboardInterrupt
        return np.random.default_rng(step).random(self.length)

def save(path, **tensors):
    if kind.endswith("h5"):
        with h5py.File(path + ".h5", "w") as file:
            for name, tensor in tensors.items():
                file[name] = np.asarray(tensor)
    else:
        (np.savez_compressed if kind == "compressed" else np.savez)(path + ".npz", **tensors)

try:
    for step in range(1, int(saves) + 1):
        is_last, path = step == int(saves), f"{directory}/step_{step}"
        if kind == "directory":
            os.mkdir(path)
            path += "/model"
        is_fatal = is_last and ending != "whole"
        length = 100 if is_last and kind == "smaller" else 5000
        save(path, w=Tensor(False, length), m=Tensor(False, 5000), step=Tensor(is_fatal, 1))
except KeyboardInterrupt:
    pass
sys.exit(0 if ending == "caught" else 3)
"""
KEPT = {
    ("npz", "interrupted"): ["step_3.npz", "step_4.npz"],
    ("npz", "caught"): ["step_3.npz", "step_4.npz"],
    ("compressed", "interrupted"): ["step_3.npz", "step_4.npz"],
    ("h5", "interrupted"): ["step_3.h5", "step_4.h5"],
    ("directory", "interrupted"): ["step_3", "step_4"],
    ("smaller", "whole"): ["step_3.npz", "step_4.npz"],
    ("npz", "whole"): ["step_4.npz"],
    ("h5", "whole"): ["step_4.h5"],
}


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("interrupted")) as stage:
        runs = {stage.dir / "-".join(case): case for case in KEPT}
        for run in runs:
            run.mkdir()
        stage.play([[sys.executable, "-c", JOB, run, *case, "4"] for run, case in runs.items()])
        stage.remount()
        stage.change("prune", "--keep-last", "1")
        yield stage


@pytest.mark.parametrize("case", KEPT, ids="-".join)
def test_a_save_that_shrank_is_not_hidden_and_takes_no_place(pruned, case):
    assert sorted(path.name for path in (pruned.dir / "-".join(case)).iterdir()) == KEPT[case]


def test_the_reason_names_the_smaller_save(pruned):
    said = pruned.node("prune", "h5-interrupted", "--keep-last", "1", "--dry-run").stdout
    assert "larger than h5-interrupted/step_4.h5" in said
