"""Layouts that the workloads do not write, built from real parts."""

from argparse import Namespace

import pytest
from support.listings import (
    Node,
    as_json,
    as_torch,
    has_in,
    inspect,
    listing_of,
    node_of,
    rewritten,
    under,
    without,
)
from support.saved import saved

from ckptfs.config.settings import CustomLayout
from ckptfs.errors import Unreachable
from ckptfs_lifecycle.layouts import Layouts

HF = "r/checkpoint-8"
MEGATRON = "r/iter_0001000"


@pytest.fixture
def trainer():
    return listing_of(saved("hf_trainer") / "full/checkpoint-8")


@pytest.fixture
def dcp():
    return listing_of(saved("dcp") / "step-4")


def on_ranks(trainer, count, told=True, only_model=False):
    arguments = Namespace(save_only_model=only_model, distributed_state=Namespace(num_processes=count))
    return (
        without(trainer, "rng_state.pth")
        | {f"rng_state_{rank}.pth": trainer["rng_state.pth"] for rank in range(count)}
        | {"training_args.bin": as_torch(arguments if told else None)}
    )


def assert_sound(path, listing, layout=None):
    found = inspect(path, listing)
    assert (found.fault, found.lacks, found.layout) == (None, None, layout or found.layout)


def assert_needs_each(path, listing, names):
    assert_sound(path, listing)
    for name in names:
        assert inspect(path, without(listing, name), recognised_by=listing).fault, name


def assert_expects_each(path, listing, names, commit=None):
    """The absence of each is noticed, and is no fault."""
    assert_sound(path, listing)
    for name in names:
        found = inspect(path, without(listing, name), recognised_by=listing)
        assert (found.fault, bool(found.lacks), found.lacks_commit) == (None, True, name == commit), name


def test_hf_expects_each_rank_and_its_state(trainer):
    names = [*(f"rng_state_{rank}.pth" for rank in range(3)), "optimizer.pt", "trainer_state.json"]
    assert_expects_each(HF, on_ranks(trainer, 3), names, commit="trainer_state.json")


def test_hf_does_not_read_the_files_of_ranks_that_it_no_longer_has(trainer):
    assert_sound(HF, on_ranks(trainer, 2) | {"rng_state_3.pth": Node(b"PK\3\4")})


@pytest.mark.parametrize("told", [True, False])
def test_hf_save_only_model_lacks_nothing(trainer, told):
    assert_sound(HF, without(on_ranks(trainer, 0, told, only_model=True), "optimizer.pt", "scheduler.pt"))


def test_hf_sharded(trainer):
    shards = {f"model-0000{n}-of-00002.safetensors": trainer["model.safetensors"] for n in (1, 2)}
    index = {"model.safetensors.index.json": as_json({"weight_map": dict(enumerate(shards))})}
    rest = without(trainer, "model.safetensors")
    assert_needs_each(HF, rest | shards | index, shards)
    assert_expects_each(HF, rest | shards, shards)
    assert_sound(HF, trainer | index)  # The shards were merged, and a loader prefers the one file.


def test_dcps_hugging_face_writer_leaves_other_files_on_each_rank(trainer):
    names = (f"shard-0000{n}-model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert_sound("r/step-9", dict.fromkeys(names, trainer["model.safetensors"]))


def test_hf_with_fsdp_or_deepspeed_inside(trainer, dcp):
    outer = without(trainer, "optimizer.pt", "model.safetensors")
    fsdp = under("pytorch_model_fsdp_0", dcp) | under("optimizer_0", dcp)
    assert_sound(HF, outer | fsdp, "hf-fsdp")
    assert_needs_each(HF, outer | fsdp, fsdp)
    assert not inspect(
        HF, outer | without(fsdp, "optimizer_0/__0_0.distcp", "optimizer_0/__1_0.distcp")
    ).fault
    zero = under("global_step8", listing_of(saved("deepspeed_zero") / "global_step3"))
    assert_sound(HF, outer | zero, "hf-deepspeed")
    assert_expects_each(HF, outer | zero, zero)


def test_hf_marked_incomplete(trainer):
    assert inspect(HF, trainer | {"checkpoint-is-incomplete.txt": Node()}).lacks_commit


@pytest.mark.parametrize(("listed", "best"), [(10, 10), (11, 1)])
def test_lightning_that_keeps_everything_has_one_best(listed, best):
    scores = {f"/r/epoch={epoch}.ckpt": 1.0 for epoch in range(listed)}
    callback = {"monitor": "loss", "best_model_path": "/r/epoch=0.ckpt", "best_k_models": scores}
    saved = as_torch({"pytorch-lightning_version": "2", "callbacks": {"ModelCheckpoint": callback}})
    assert len(inspect("r/last.ckpt", {"": saved}).best) == best


def test_checkpoint_n_with_only_an_export_may_be_the_start_of_a_trainers_save(trainer):
    listing = {name: trainer[name] for name in ("config.json", "model.safetensors")}
    assert (inspect(HF, listing).fault, inspect(HF, listing).lacks_commit) == (None, True)
    assert_sound(HF, listing | {"DONE": Node()})
    assert_sound(HF, listing | {"optimizer.pt": trainer["optimizer.pt"]})


def test_dcp_does_not_read_the_shards_of_an_earlier_save(dcp):
    assert_sound("r/ckpt", dcp | {"__2_0.distcp": Node(b"PK\3\4")})


def test_lightning_sharded(dcp):
    path, listing = "r/epoch=1-step=4.ckpt", dcp | {"meta.pt": as_torch({})}
    assert_needs_each(path, listing, dcp)
    assert_expects_each(path, listing, ["meta.pt"], commit="meta.pt")


def zero3(ranks):
    state = {"dp_world_size": ranks, "mp_world_size": 2, "ds_config": {"zero_optimization": {"stage": 3}}}
    return {
        f"{prefix}zero_pp_rank_{rank}_mp_rank_0{row}_{kind}_states.pt": as_torch(state)
        for rank in range(ranks)
        for row in range(2)
        for prefix, kind in (("", "model"), ("bf16_", "optim"))
    }


def test_zero3():
    listing = zero3(2)
    assert_expects_each("r/tag", listing, listing)
    found = Layouts().locate("r/tag", True, has_in(under("r/tag", listing)))
    assert Layouts().optimizer_files(found, listing) == []  # the weights are in them


def test_deepspeeds_universal_checkpoint_is_a_series_of_its_own():
    listing = {
        "mp_rank_00_model_states.pt": node_of(
            saved("deepspeed_zero") / "global_step3/mp_rank_00_model_states.pt"
        ),
        "zero/weight/fp32.pt": as_torch(1),
    }
    for path in ("r/global_step3_universal", "r/converted"):
        assert_sound(path, listing, "deepspeed-universal")
        assert Layouts().locate(path, True, has_in(under(path, listing))).series != "global_step*"


def test_megatron_distributed(dcp):
    listing = dcp | {"metadata.json": as_json({"sharded_backend": "torch_dist"})}
    assert_sound(MEGATRON, listing, "megatron")
    assert_needs_each(MEGATRON, listing, dcp)
    assert_expects_each(MEGATRON, listing, ["metadata.json"], commit="metadata.json")
    assert inspect(MEGATRON, dcp).layout == "dcp"
    added = {"train_state.pt": as_torch({}), "run_config.yaml": Node(b"a: 1")}
    assert_sound(MEGATRON, listing | added, "megatron-bridge")
    assert_expects_each(MEGATRON, listing | added, added)


def test_nemo(dcp):
    path = "r/m--val_loss=1.50-step=9-consumed_samples=80.0-last"
    listing = under("weights", dcp | {"metadata.json": as_json({})}) | {"context/io.json": as_json({})}
    assert_sound(path, listing, "nemo")
    assert_needs_each(path, listing, under("weights", dcp))
    assert_expects_each(path, listing, ["weights/metadata.json"], commit="weights/metadata.json")


def test_verl():
    shards = [f"actor/{kind}_world_size_2_rank_{rank}.pt" for kind in ("model", "optim") for rank in (0, 1)]
    listing = dict.fromkeys([*shards, "data.pt"], as_torch(1))
    assert_sound("r/global_step_4", listing, "verl")
    assert_expects_each("r/global_step_4", listing, listing, commit="data.pt")


def test_accelerate():
    listing = dict.fromkeys(["pytorch_model.bin", "optimizer.bin", "random_states_0.pkl"], as_torch(1))
    for path in ("r/anything", "r/checkpoints/checkpoint_0", HF):
        assert_sound(path, listing, "accelerate")
        assert_expects_each(path, listing, ["random_states_0.pkl"], commit="random_states_0.pkl")
    begun = {"pytorch_model.bin": as_torch(1)}
    assert inspect("r/checkpoints/checkpoint_0", begun).lacks_commit
    assert_sound("r/step_0", begun, "directory")


def test_composer():
    state = {"run_name": "a", "timestamp": {}, "model": {}, "optimizers": {"AdamW": {}}}
    found = inspect("r/ep0-ba10-rank0.pt", {"": as_torch({"state": state, "rng": []})})
    assert (found.layout, found.step, found.has_optimizer) == ("composer", 10, True)


def megatron_ranks(tensor):
    args = Namespace(
        tensor_model_parallel_size=tensor, pipeline_model_parallel_size=2, use_distributed_optimizer=True
    )
    return {
        f"mp_rank_0{t}_00{p}/{name}": as_torch({"args": args})
        for t in range(tensor)
        for p in range(2)
        for name in ("model_optim_rng.pt", "distrib_optim.pt")
    }


def test_megatron_legacy():
    listing = megatron_ranks(2)
    assert_expects_each(MEGATRON, listing, [name for name in listing if "model" in name])
    assert inspect(MEGATRON, {name: node for name, node in listing.items() if "01_001" not in name}).lacks


def plain():
    return {"model.pt": as_torch(1), "optimizer.pt": as_torch(2), "meta.json": as_json({})}


def test_an_empty_file_is_a_fault_only_if_its_name_says_that_it_is_needed():
    assert inspect("r/step_2", plain() | {"optimizer.pt": Node()}).fault == "optimizer.pt is empty"
    for name in ("meta.json", "rank3.pt"):
        found = inspect("r/step_2", plain() | {name: Node()})
        assert (found.fault, found.lacks) == (None, f"{name} is empty")


def test_plain_temporary_files():
    leftover = {".tmpAb3dE9": Node(b"x")}
    assert inspect("r/step_2", leftover).lacks_commit
    assert_sound("r/step_2", leftover | plain())
    found = inspect("r/step_2", plain() | rewritten(leftover))
    assert (found.fault, found.lacks) == (None, ".tmpAb3dE9 never got its final name")


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("samples/step_2", ["0.png", "scores.json"]),
        ("dataloader/iter_0000010", ["mp_rank_00/train_dataloader_dprank000.pt"]),
    ],
)
def test_what_holds_no_model_is_foreign(path, names):
    found = inspect(path, dict.fromkeys(names, Node(b"{}")))
    assert found.foreign and found.fault is None


def test_custom():
    custom = [CustomLayout("mine", r"v2-save(?P<step>\d+)", ("shard-*.dat", "extra"), "COMMIT")]
    listing = {"shard-0.dat": Node(bytes(1 << 17)), "extra/a.txt": Node(b"x"), "COMMIT": Node()}
    found = inspect("r/v2-save30", listing, custom)
    assert (found.fault, found.lacks, found.layout, found.step) == (None, None, "mine", 30)
    assert Layouts(custom).locate("r/v2-save30/a", False, has_in([])).series == "v2-save*"
    for name in listing:
        found = inspect("r/v2-save30", without(listing, name), custom)
        assert (found.fault, bool(found.lacks), found.lacks_commit) == (None, True, name == "COMMIT")


def test_custom_file_in_some_runs():
    custom = [CustomLayout("dump", r"dump\.(?P<step>\d+)", path="r*")]
    assert inspect("r/dump.7", {"": Node(b"x")}, custom).step == 7
    assert inspect("r/dump.7", {"": Node()}, custom).fault
    assert Layouts(custom).locate("other/dump.7", False, has_in([])) is None


def test_metrics_in_names():
    assert inspect("r/epoch=1-val_loss=0.25.ckpt", {"": as_torch({})}).metrics == {"val_loss": 0.25}
    assert inspect("r/step_3_val_acc_0.5.pt", {"": as_torch({"loss": 2.0})}).metrics == {
        "val_acc": 0.5,
        "loss": 2,
    }


def test_a_failed_read_is_not_a_verdict(trainer):
    class Cold(Node):
        def read(self, offset, length):
            raise Unreachable("no answer")

    with pytest.raises(Unreachable):
        inspect(HF, trainer | {"optimizer.pt": Cold(b"x" * 99)})
