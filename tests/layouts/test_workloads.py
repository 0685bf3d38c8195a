"""Layouts against what the real frameworks wrote."""

import json
import random

import pytest
import torch
from support.listings import Node, has_in, inspect, listing_of, node_of, without
from support.saved import saved

from ckptfs_lifecycle.layouts import Layouts, Pointer

# The program, a pattern for one series, its layout and its steps.
SERIES = [
    ("dcp", "step-*", "dcp", [1, 2, 3, 4]),
    ("deepspeed_zero", "global_step*", "deepspeed", [1, 2, 3]),
    ("hf_trainer", "full/checkpoint-*", "hf", [4, 6, 8]),
    ("hf_trainer", "lora/checkpoint-*", "hf-lora", [4, 6, 8]),
    ("orbax_manager", "[0-9]", "orbax", [2, 3, 4]),
    ("lightning_fit", "copy/epoch*", "lightning-last", [4, 6, 8]),
    ("lightning_fit", "link/epoch*", "lightning-last", [4, 6, 8]),
    ("lightning_fit", "copy/last.ckpt", "lightning-last", [8]),
    ("torch_save", "step_*", "file", [1, 2, 3, 4]),
    ("torch_save", "latest.pt", "file", [4]),
    ("safetensors_io", "model-*", "file", [1, 2, 3, 4]),
    ("h5_npz", "epoch*.h5", "file", [1, 2, 3, 4]),
    ("h5_npz", "epoch*.npz", "file", [1, 2, 3, 4]),
    ("h5_npz", "latest*", "file", [None]),
]
DIRECTORIES = [row[:2] for row in SERIES[:5]]


def series(program, pattern):
    root = saved(program)
    return [(str(path.relative_to(root)), listing_of(path)) for path in sorted(root.glob(pattern))]


@pytest.mark.parametrize("program", sorted({row[0] for row in SERIES}))
def test_exactly_the_checkpoints_are_found(program):
    root = saved(program)
    paths = {str(path.relative_to(root)): path for path in root.rglob("*") if not path.is_symlink()}
    groups = {}
    for name, path in paths.items():
        if found := Layouts().locate(name, path.is_dir(), has_in(paths)):
            groups.setdefault((found.run, found.series), set()).add(found.path)
    expected = [{name for name, _ in series(*row[:2])} for row in SERIES if row[0] == program]
    assert sorted(map(sorted, groups.values())) == sorted(map(sorted, expected))


@pytest.mark.parametrize(("program", "pattern", "layout", "steps"), SERIES)
def test_no_checkpoint_has_a_fault_or_lacks_anything(program, pattern, layout, steps):
    for (path, listing), step in zip(series(program, pattern), steps, strict=True):
        found = inspect(path, listing)
        assert (found.fault, found.lacks, found.foreign, found.layout, found.step) == (
            None,
            None,
            False,
            layout,
            step,
        )


def stages(listing):
    """Yield what a kill leaves at each file event and in the middle of each write."""
    names = sorted(listing, key=lambda name: name in (".metadata", "trainer_state.json"))
    for done, name in enumerate(names):
        before = {one: listing[one] for one in names[:done]}
        if name:
            yield before
        for size in (0, listing[name].size // 2, listing[name].size - 2):
            yield before | {name: Node(listing[name].data[:size])}


@pytest.mark.parametrize(("program", "pattern"), [row[:2] for row in SERIES])
def test_every_prefix_of_a_save_has_a_fault_or_lacks_something(program, pattern):
    path, listing = series(program, pattern)[-1]
    if program == "orbax_manager":
        path += ".orbax-checkpoint-tmp"
        assert inspect(path, listing).fault
    for stage in stages(listing):
        found = inspect(path, stage, recognised_by=listing)
        assert found.fault or found.lacks, list(stage)
        if program != "deepspeed_zero":  # Its commit is the run's `latest`.
            assert found.fault or found.lacks_commit, list(stage)


@pytest.mark.parametrize(("program", "pattern"), DIRECTORIES)
def test_a_short_payload_is_a_fault_and_a_missing_one_only_if_an_index_names_it(program, pattern):
    path, listing = series(program, pattern)[-1]
    for name in (name for name, node in listing.items() if node.size > 10_000):
        assert inspect(path, listing | {name: Node(listing[name].data[:9000])}).fault, name
        found = inspect(path, without(listing, name))
        assert found.fault if program in ("dcp", "orbax_manager") else found.lacks and not found.fault, name


@pytest.mark.parametrize(("program", "pattern"), DIRECTORIES)
def test_additions_are_no_fault(program, pattern):
    path, listing = series(program, pattern)[-1]
    added = {"eval_results.json": Node(b"{"), "eval/preds.pt": Node(), "notes.md": Node(b"good")}
    added |= {
        "empty.bin": Node(),
        "empty.json": Node(),
        ".tmpAb3dE9": Node(b"x"),
        "model.pt.tmp": Node(b"PK"),
    }
    assert inspect(path, listing | added).fault is None


def test_an_orbax_item_may_be_deleted():
    path, listing = series("orbax_manager", "4")[0]
    found = inspect(path, {name: node for name, node in listing.items() if not name.startswith("default/")})
    assert (found.fault, found.lacks) == (None, "the item default is missing")


@pytest.mark.parametrize(("program", "pattern"), [row[:2] for row in (*SERIES[1:4], SERIES[7])])
def test_the_optimizer_is_seen(program, pattern):
    path, listing = series(program, pattern)[-1]
    assert inspect(path, listing).has_optimizer
    if rest := {name: node for name, node in listing.items() if name and "optim" not in name}:
        assert not inspect(path, rest).has_optimizer


def test_metrics_and_best():
    path, listing = series("hf_trainer", "full/checkpoint-8")[0]
    state, found = json.loads(listing["trainer_state.json"].data), inspect(path, listing)
    assert found.metrics["eval_loss"] == state["log_history"][-1]["eval_loss"]
    assert found.best == (f"checkpoint-{state['best_global_step']}",)

    path, listing = series("orbax_manager", "4")[0]
    assert inspect(path, listing).metrics == json.loads(listing["metrics/metrics"].data)

    [callback] = torch.load(saved("lightning_fit") / "copy/last.ckpt")["callbacks"].values()
    found = inspect(*series("lightning_fit", "copy/last.ckpt")[0])
    assert found.metrics == {"loss": callback["current_score"].item()}
    assert found.best == ("epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt", "epoch=3-step=8.ckpt")


@pytest.mark.parametrize(
    ("program", "run", "expected"),
    [
        ("deepspeed_zero", "", [Pointer("latest", "global_step3", "text")]),
        ("lightning_fit", "link", [Pointer("last.ckpt", "epoch=3-step=8.ckpt", "link")]),
        ("torch_save", "", []),
    ],
)
def test_pointers(program, run, expected):
    assert (
        Layouts.pointers({path.name: node_of(path) for path in (saved(program) / run).iterdir()}) == expected
    )


@pytest.mark.parametrize(
    ("program", "pattern", "expected"),
    [
        ("hf_trainer", "lora/checkpoint-8", ["optimizer.pt"]),
        ("deepspeed_zero", "global_step3", [f"zero_pp_rank_{r}_mp_rank_00_optim_states.pt" for r in (0, 1)]),
        ("dcp", "step-4", []),
        ("orbax_manager", "4", []),
        ("torch_save", "step_4.pt", []),
    ],
)
def test_optimizer_files(program, pattern, expected):
    [(path, listing)] = series(program, pattern)
    found = Layouts().locate(path, "" not in listing, has_in([f"{path}/{name}" for name in listing]))
    assert Layouts().optimizer_files(found, listing) == expected


@pytest.mark.parametrize(("program", "pattern"), [*DIRECTORIES, SERIES[7][:2]])
def test_garbled_metadata_never_raises(program, pattern):
    path, listing = series(program, pattern)[-1]
    rng, faults = random.Random(0), 0
    for _ in range(150):
        name = rng.choice(sorted(listing))
        data = bytearray(listing[name].data)
        data[rng.randrange(min(len(data), 6000))] = rng.randrange(256)
        faults += bool(inspect(path, listing | {name: Node(bytes(data))}).fault)
    assert faults
