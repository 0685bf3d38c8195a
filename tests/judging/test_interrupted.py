"""Saves that Ctrl-C stops between two tensors. Their writers close the file, which is then valid."""

import pickle
import sys

import numpy as np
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


def savez(path, tensors):
    np.savez(path.with_suffix(".npz"), *np.ones((tensors, 5000)))


def pickle_then_arrays(path, tensors):
    with path.with_suffix(".pkl").open("wb") as file:
        pickle.dump({"step": 1}, file)
        for array in np.ones((tensors, 5000)):
            np.save(file, array)


def settings_beside_weights(path, length):
    path.mkdir()
    (path / "args.pkl").write_bytes(pickle.dumps("x" * length))
    np.savez(path / "model.npz", np.ones(5000))


def weights_after_a_pickle(path, tensors):
    path.mkdir()
    (path / "opt.pkl").write_bytes(pickle.dumps(np.ones((8, 5000))))
    savez(path / "model", tensors)


@pytest.mark.parametrize(
    ("save", "sizes", "kept"),
    [
        (savez, [4, 4, 2, 2], [2, 4]),
        (savez, [4, 4, 1, 3], [2, 4]),
        (savez, [4, 4, 3, 1], [2, 3, 4]),
        (savez, [8, 4, 4, 2, 1], [1, 3, 4, 5]),
        (savez, [4, 2, 2, 4], [4]),
        (savez, [201, 200, 200], [3]),
        (pickle_then_arrays, [4, 4, 2], [2, 3]),
        (pickle_then_arrays, [4, 4, 4], [3]),
        (settings_beside_weights, [90, 50, 10], [3]),
        (weights_after_a_pickle, [10, 10, 3], [2, 3]),
    ],
)
def test_a_save_of_full_size_outlasts_any_number_of_smaller_ones(pruned, tmp_path, save, sizes, kept):
    (run := pruned.dir / tmp_path.name).mkdir()
    for step, size in enumerate(sizes, 1):
        save(run / f"step_{step}", size)
    pruned.node.sync()
    pruned.node("prune", run.name, "--keep-last", "1")
    assert sorted(path.stem for path in run.iterdir()) == [f"step_{step}" for step in kept]


def test_the_reason_names_the_smaller_save(pruned):
    said = pruned.node("prune", "h5-interrupted", "--keep-last", "1", "--dry-run").stdout
    assert "larger than h5-interrupted/step_4.h5" in said
