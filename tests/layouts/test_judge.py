"""Layouts that the workloads do not write, built from real parts."""

from argparse import Namespace

import pytest
from support.listings import Node, as_json, as_torch, has_in, judge, listing_of, rewritten, under, without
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


def assert_needs_each(path, listing, names, earlier=None):
    assert judge(path, listing, earlier).fault is None
    for name in names:
        assert judge(path, without(listing, name), earlier).fault, name


def test_hf_waits_for_a_slow_rank_unless_the_job_shrank(trainer):
    assert_needs_each(HF, on_ranks(trainer, 3), [f"rng_state_{rank}.pth" for rank in range(3)])
    assert judge(HF, on_ranks(trainer, 2), on_ranks(trainer, 4)).fault is None


def test_hf_expects_the_earlier_ranks_where_nothing_counts_them(trainer):
    four, two = on_ranks(trainer, 4, told=False), on_ranks(trainer, 2, told=False)
    assert judge(HF, two, four).by_comparison
    slower = as_json({"global_step": 16, "epoch": 0.75, "train_batch_size": 4})
    assert judge(HF, two | {"trainer_state.json": slower}, four).fault is None


def test_hf_a_late_rank_and_leftovers_are_not_a_mix(trainer):
    old = on_ranks(trainer, 4)
    assert judge(HF, old, None, without(old, "rng_state_3.pth")).fault is None
    new = rewritten(on_ranks(trainer, 2))
    assert judge(HF, old | new, None, old).fault is None
    assert judge(HF, old | without(new, "rng_state_1.pth"), None, old).mixed


@pytest.mark.parametrize("told", [True, False])
def test_hf_save_only_model_is_whole(trainer, told):
    listing = without(on_ranks(trainer, 0, told, only_model=True), "optimizer.pt", "scheduler.pt")
    assert judge(HF, listing, trainer).fault is None


def test_hf_sharded(trainer):
    shards = {f"model-0000{n}-of-00002.safetensors": trainer["model.safetensors"] for n in (1, 2)}
    index = {"model.safetensors.index.json": as_json({"weight_map": dict(enumerate(shards))})}
    assert_needs_each(HF, without(trainer, "model.safetensors") | shards | index, shards, trainer)


def test_hf_with_fsdp_or_deepspeed_inside(trainer, dcp):
    outer = without(trainer, "optimizer.pt", "model.safetensors")
    fsdp = under("pytorch_model_fsdp_0", dcp) | under("optimizer_0", dcp)
    zero = under("global_step8", listing_of(saved("deepspeed_zero") / "global_step3"))
    for inner, layout in ((fsdp, "hf-fsdp"), (zero, "hf-deepspeed")):
        assert_needs_each(HF, outer | inner, inner)
        assert judge(HF, outer | inner).layout == layout


def test_hf_marked_incomplete(trainer):
    assert judge(HF, trainer | {"checkpoint-is-incomplete.txt": Node()}).fault


@pytest.mark.parametrize(("listed", "best"), [(10, 10), (11, 1)])
def test_lightning_that_keeps_everything_has_one_best(listed, best):
    scores = {f"/r/epoch={epoch}.ckpt": 1.0 for epoch in range(listed)}
    callback = {"monitor": "loss", "best_model_path": "/r/epoch=0.ckpt", "best_k_models": scores}
    saved = as_torch({"pytorch-lightning_version": "2", "callbacks": {"ModelCheckpoint": callback}})
    assert len(judge("r/last.ckpt", {"": saved}).best) == best


def test_checkpoint_n_without_the_trainer_is_whole_given_a_sign_that_it_is_meant(trainer):
    listing = {name: trainer[name] for name in ("config.json", "model.safetensors")}
    assert judge(HF, listing).by_comparison
    assert judge(HF, listing | {"DONE": Node()}).fault is None
    assert judge(HF, listing | {"optimizer.pt": trainer["optimizer.pt"]}).fault is None
    assert judge(HF, listing, listing).fault is None


def test_dcp_saved_again_by_another_number_of_ranks(dcp):
    more = dcp | {"__2_0.distcp": Node(dcp["__1_0.distcp"].data)}
    assert judge("r/ckpt", more, None, dcp).mixed
    assert judge("r/ckpt", more | rewritten(dcp), None, more).fault is None


def test_lightning_sharded(dcp):
    listing = dcp | {"meta.pt": as_torch({})}
    assert_needs_each("r/epoch=1-step=4.ckpt", listing, listing)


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
    assert_needs_each("r/tag", listing, listing, zero3(4))
    found = Layouts().locate("r/tag", True, has_in(under("r/tag", listing)))
    assert Layouts().optimizer_files(found, listing) == []  # the weights are in them


def test_deepspeed_without_zero_and_with_pipeline_layers():
    layers = {f"layer_0{n}-model_states.pt": as_torch({}) for n in range(2)}
    listing = layers | {"mp_rank_00_model_states.pt": as_torch({"dp_world_size": 8, "mp_world_size": 1})}
    assert_needs_each("r/global_step1", listing, listing, listing)


def test_megatron_distributed(dcp):
    listing = dcp | {"metadata.json": as_json({"sharded_backend": "torch_dist"})}
    assert_needs_each(MEGATRON, listing, listing, listing)
    assert judge(MEGATRON, listing).layout == "megatron"
    assert judge(MEGATRON, dcp).layout == "dcp"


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
    assert_needs_each(MEGATRON, listing, listing, megatron_ranks(4))
    assert judge(MEGATRON, {name: node for name, node in listing.items() if "01_001" not in name}).fault


def plain():
    return {"model.pt": as_torch(1), "optimizer.pt": as_torch(2), "meta.json": as_json({})}


def test_plain_expects_what_the_one_before_had():
    assert_needs_each("r/step_2", plain(), plain(), plain())
    assert judge("r/step_2", without(plain(), "optimizer.pt"), plain()).by_comparison
    assert judge("r/step_2", plain() | {"meta.json": Node()}, plain()).fault


def test_plain_whole_but_different():
    assert judge("r/step_2", {"adapter.pt": as_torch(1)}, plain()).fault is None
    assert judge("r/step_2", {"model.pt": as_torch(1), "DONE": Node()}, plain()).fault is None
    later = Node(b"q" * 99, mtime=3600 * 10**9)
    assert judge("r/step_2", plain(), plain() | {"int4.gguf": later}).fault is None


def test_plain_ranks():
    def shards(count, size):
        return {f"rank{rank}.bin": Node(b"x" * size) for rank in range(count)}

    assert judge("r/step_2", shards(2, 100), shards(4, 100)).fault
    assert judge("r/step_2", shards(2, 200), shards(4, 100)).fault is None


def test_plain_temporary_files():
    leftover = {".tmpAb3dE9": Node(b"x")}
    assert judge("r/step_2", leftover).fault
    assert judge("r/step_2", leftover | plain()).fault is None
    assert judge("r/step_2", plain() | rewritten(leftover)).fault


@pytest.mark.parametrize("form", ["{}.tmp", "{}.tmp.41", ".{}.tmp", "tmp_{}", "{}.part"])
def test_plain_the_next_saves_temporary_file_takes_nothing_away(form):
    old = plain()
    for name, whole in (("model.pt", True), ("new.pt", False)):
        assert (judge("r/step_2", old | {form.format(name): Node(b"x")}).fault is None) == whole
    second = rewritten(old) | {"meta.json": old["meta.json"], form.format("meta.json"): Node(b"{")}
    assert judge("r/step_2", second, replaced=old).fault


def test_samples_under_a_step_name_are_foreign():
    verdict = judge("samples/step_2", {"0.png": Node(b"x"), "scores.json": Node(b"{}")})
    assert verdict.foreign and verdict.fault is None


def test_custom():
    custom = [CustomLayout("mine", r"v2-save(?P<step>\d+)", ("shard-*.dat", "extra"), "COMMIT")]
    listing = {"shard-0.dat": Node(bytes(1 << 17)), "extra/a.txt": Node(b"x"), "COMMIT": Node()}
    verdict = judge("r/v2-save30", listing, custom=custom)
    assert (verdict.fault, verdict.layout, verdict.step) == (None, "mine", 30)
    assert Layouts(custom).locate("r/v2-save30/a", False, has_in([])).series == "v2-save*"
    for name in listing:
        assert judge("r/v2-save30", without(listing, name), custom=custom).fault
    again = listing | rewritten(without(listing, "COMMIT"))
    assert judge("r/v2-save30", again, None, listing, custom).mixed


def test_custom_file():
    custom = [CustomLayout("dump", r"dump\.(?P<step>\d+)")]
    assert judge("r/dump.7", {"": Node(b"x")}, custom=custom).step == 7
    assert judge("r/dump.7", {"": Node()}, custom=custom).fault


def test_metrics_in_names():
    assert judge("r/epoch=1-val_loss=0.25.ckpt", {"": as_torch({})}).metrics == {"val_loss": 0.25}
    assert judge("r/step_3_val_acc_0.5.pt", {"": as_torch({"loss": 2.0})}).metrics == {
        "val_acc": 0.5,
        "loss": 2,
    }


def test_a_failed_read_is_not_a_verdict(trainer):
    class Cold(Node):
        def read(self, offset, length):
            raise Unreachable("no answer")

    with pytest.raises(Unreachable):
        judge(HF, trainer | {"optimizer.pt": Cold(b"x" * 99)})
