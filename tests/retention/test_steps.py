"""Retention takes whole saves, and only those whose number it knows to be a step."""

import json
import tomllib

import numpy as np
import pytest
import safetensors.numpy
from support.listings import as_torch
from support.mounts import ckptfs

from ckptfs.config.settings import CustomLayout
from ckptfs_lifecycle.checkpoints import moving, ranking
from ckptfs_lifecycle.checkpoints.nans import has_new_nans
from ckptfs_lifecycle.retention import pins, pruner
from ckptfs_lifecycle.retention.steps import Saved, counts_steps

pytestmark = pytest.mark.slow(on="postgres")


def weights(seed=0, nans=0):
    values = np.random.default_rng(seed).random(300, dtype="f4")
    values[:nans] = np.nan
    return safetensors.numpy.save({"w": values})


def save_each(volume, names, run="run"):
    with volume.importing() as source:
        for seed, name in enumerate(names):
            (source / run / name).parent.mkdir(parents=True, exist_ok=True)
            (source / run / name).write_bytes(weights(seed))


@pytest.mark.parametrize(
    ("form", "numbers", "pause", "expected"),
    [
        ("step{}.pt", (0, 1), 0, True),
        ("ckpt-{}.pt", (1, 2), 0, False),
        ("ckpt-{}.pt", (2, 3), 0, True),
        ("ckpt-{}.pt", (0, 1, 2), 0, False),
        ("ckpt-{}", (0, 1, 2), 0, True),
        ("ckpt-{}.pt", (0, 1, 2), 600, True),
        ("model_{}.pt", (1, 2, 3), 0, False),
        ("model_{}.pt", (1, 2), 600, False),
        ("model_{}.pt", (3, 2, 1), 600, False),
        ("model_{}.pt", (10, 20, 30, 35), 0, True),
        ("model_{}.pt", (10, 20, 40), 0, False),
        ("seeds_model_{}.pt", (10, 20, 30), 600, False),
        ("model_2026-01-{}.pt", (10, 11), 0, True),
        ("model_loss0.{}.pt", (5, 4), 0, True),
        ("model_alpha=0.{}.pt", (1, 2, 3), 600, False),
    ],
)
def test_evidence_of_a_step(form, numbers, pause, expected):
    series = [Saved(form.format(n), ".pt" in form, index * pause, 1000) for index, n in enumerate(numbers)]
    assert counts_steps(series, lambda _: False) == expected


@pytest.mark.parametrize(("size", "jobs"), [(10**10, (1, 1, 1)), (1, (1, 2, 3))])
def test_time_spent_writing_or_between_separate_jobs_is_no_evidence(size, jobs):
    series = [Saved(f"{n}", False, n * 600, size, frozenset([job])) for n, job in enumerate(jobs)]
    assert not counts_steps(series, lambda _: False)


@pytest.mark.parametrize(("recorded", "left"), [((1, 2, 3), 1), ((3, 3, 3), 3)])
def test_the_step_inside_the_file_is_evidence(volume, recorded, left):
    volume.save("run", {f"model_{n}.pt": as_torch({"epoch": e}).data for n, e in enumerate(recorded, 1)})
    volume.prune(keep_last=1)
    assert len(volume.paths()) == left


@pytest.mark.parametrize(("tensor", "left"), [("w", 1), ("layer{}.w", 4)])
def test_files_numbered_from_one_are_steps_only_if_they_hold_the_same_tensors(volume, tensor, left):
    shards = {n: {tensor.format(n): np.full(300, n, "f4")} for n in (1, 2, 3, 4)}
    volume.save("run", {f"checkpoint_{n}.safetensors": safetensors.numpy.save(s) for n, s in shards.items()})
    volume.prune(keep_last=1)
    assert len(volume.paths()) == left


@pytest.mark.parametrize(("pids", "expected"), [((7, 7, 7), True), ((7, 8, 9), False)])
def test_files_numbered_from_one_may_be_ranks_if_each_has_its_own_process(pids, expected):
    series = [Saved(f"ckpt_{n}.pt", True, 0, 9, pids=frozenset([pid])) for n, pid in enumerate(pids, 1)]
    assert counts_steps(series, lambda _: False, lambda _: ["w"]) == expected


def test_deleted_checkpoints_are_evidence(volume):
    save_each(volume, [f"model_{n}.safetensors" for n in (10, 20, 30)])
    volume.prune(keep_last=2)
    volume.prune(keep_last=1)
    assert volume.paths() == ["run/model_30.safetensors"]


@pytest.mark.parametrize(
    ("names", "left"),
    [
        ([f"it's (a) model_{n:05}.safetensors" for n in range(3)], ["it's (a) model_00002.safetensors"]),
        ([f"{n}/model.safetensors" for n in range(3)], ["2"]),
        ([f"model_a=0.{n}.safetensors" for n in range(3)], ["model_a=0.2.safetensors"]),
        (
            [f"hf_model_{shard:04}_{epoch}.safetensors" for epoch in range(3) for shard in (1, 2)],
            ["hf_model_0001_2.safetensors", "hf_model_0002_2.safetensors"],
        ),
    ],
)
def test_an_unsure_series_is_kept_until_the_printed_layout_settles_it(volume, names, left):
    for name in names:
        save_each(volume, [name])
    save_each(volume, names, "other")
    before = volume.paths()
    assert volume.prune(keep_last=10).unsure == []
    for rules in ({"max_size": "1kB"}, {"keep_last": 1}):
        [unsure] = volume.prune("run", **rules).unsure
        assert volume.paths() == before and len(unsure.paths) == len(names)
    volume.set(layouts=[CustomLayout(**table) for table in tomllib.loads(unsure.layout)["layout"]])
    assert [each.run for each in volume.prune(keep_last=1).unsure] == [b"other"]
    assert sorted(path for path in volume.paths() if path.startswith("run")) == [f"run/{n}" for n in left]


def test_prune_prints_a_layout_that_config_toml_takes(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(3):
        (tmp_path / f"in/model_{number}.safetensors").write_bytes(weights(number))
    store = ("--store", tmp_path / "store")
    ckptfs("import", tmp_path / "in", "run", "--remote", tmp_path / "remote", *store)
    said = ckptfs("prune", "--keep-last", "1", *store).stderr
    assert "All 3 of run/model_*.safetensors are kept" in said
    [unsure] = json.loads(ckptfs("prune", "--keep-last", "1", "--json", *store).stdout)["unsure"]
    assert said.endswith(unsure["layout"])
    with open(tmp_path / "store/config.toml", "a") as config:
        config.write(unsure["layout"])
    done = json.loads(ckptfs("prune", "--keep-last", "1", "--json", *store).stdout)
    assert ([each["action"] for each in done["checkpoints"]], done["unsure"]) == (
        ["delete", "delete", "keep"],
        [],
    )


@pytest.mark.parametrize("form", ["ep0-ba{}-rank{}.safetensors", "ckpt_{}_{}.safetensors"])
def test_a_pin_on_one_rank_keeps_the_others(volume, form):
    save_each(volume, [form.format(step, rank) for step in (10, 20, 30) for rank in (0, 1)])
    pins.pin(volume.store, f"run/{form.format(10, 1)}".encode())
    volume.prune(keep_last=1)
    assert sorted(volume.paths(deleted=True)) == [f"run/{form.format(20, rank)}" for rank in (0, 1)]


def test_no_file_of_a_save_goes_if_one_changes_meanwhile(volume, monkeypatch):
    save_each(volume, [f"step{step}-rank{rank}.safetensors" for step in (1, 2) for rank in (0, 1)])
    take_out = moving.take_out

    def refuse_rank_1(store, generation, *arguments, **facts):
        if b"rank1" in generation.path:
            raise moving.Changed("It is being written.")
        return take_out(store, generation, *arguments, **facts)

    monkeypatch.setattr(pruner.moving, "take_out", refuse_rank_1)
    assert not volume.prune(keep_last=1).changed
    assert len(volume.paths()) == 4


def test_what_ray_lists_in_its_snapshot_stays(volume):
    names = [f"checkpoint_2026-11-{day}_10-00-00.123456" for day in (10, 11, 12)]
    for name in names:
        save_each(volume, [f"{name}/model.safetensors"])
    snapshot = {"checkpoint_results": [{"checkpoint_dir_name": names[0], "metrics": {}}]}
    volume.save("run", {"checkpoint_manager_snapshot.json": json.dumps(snapshot).encode()})
    volume.prune(keep_last=1)
    assert volume.paths(deleted=True) == [f"run/{names[1]}"]


@pytest.mark.parametrize("always", [0, 5])
def test_only_nans_that_the_first_save_did_not_have_are_new(volume, always):
    catalog = volume.store.catalog
    for step, nans in enumerate([always, always, 9, 9], 1):
        volume.save("run", {f"step{step}.safetensors": weights(step, nans)})
        volume.writer.sync()
        volume.prune(keep_last=1)
        volume.gc()
    found = {g.info.step: has_new_nans(catalog, g) for g in ranking.checkpoints(catalog.generations.under())}
    assert found == {2: False, 3: True, 4: True}
