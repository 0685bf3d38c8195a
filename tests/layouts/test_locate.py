import pytest
from support.listings import Node, has_in, link

from ckptfs_lifecycle.layouts import Layouts, Pointer


def locate(path, *others):
    """A path that ends in a slash is a directory."""
    return Layouts().locate(path.rstrip("/"), path.endswith("/"), has_in([path, *others]))


@pytest.mark.parametrize(
    ("path", "others", "root", "step"),
    [
        ("exp-3/checkpoint-50/", [], "exp-3/checkpoint-50", 50),
        ("checkpoint-5/global_step5/mp_rank_00_model_states.pt", ["checkpoint-5/latest"], "checkpoint-5", 5),
        ("checkpoint-5/checkpoint-is-incomplete.txt", [], "checkpoint-5", 5),
        ("4812/step_7/model/__0_0.distcp", [], "4812/step_7", 7),
        ("4812/model.pt", ["4813/model.pt"], "4812/model.pt", None),
        ("out/model.safetensors", ["out/trainer_state.json"], "out/model.safetensors", None),
        ("step_sweep_1/step_20/a.pt", [], "step_sweep_1/step_20", 20),
        ("epoch_3/step_20/a.pt", [], "epoch_3/step_20", 20),
        ("step1/checkpoint-9/config.json", [], "step1/checkpoint-9", 9),
        ("step_2/last.pt", ["step_2/events.out.tfevents.1"], "step_2/last.pt", None),
        ("sft-lr3-epoch3/model.pt", [], "sft-lr3-epoch3/model.pt", None),
        ("step_5/step_5.pt", [], "step_5", 5),
        ("step_5/checkpoint_1.pt", ["step_5/checkpoint_0.pt"], "step_5", 5),
        ("r/epoch_2_step_300/a.pt", [], "r/epoch_2_step_300", 300),
        ("r/anything/__3_0.distcp", [], "r/anything", None),
        ("r/last/model.pt", [], "r/last", None),
        ("r/iter_0001000/mp_rank_00/model_optim_rng.pt", [], "r/iter_0001000", 1000),
        ("r/release/mp_rank_00/", ["r/latest_checkpointed_iteration.txt"], "r/release", None),
        ("r/epoch=1-step=4.ckpt/meta.pt", [], "r/epoch=1-step=4.ckpt", 4),
        ("r/5000/", ["r/4000/_CHECKPOINT_METADATA", "r/6000.orbax-checkpoint-tmp/"], "r/5000", 5000),
        ("r/resnet50.pth", [], "r/resnet50.pth", None),
        ("r/model_rank3_step70.pt", [], "r/model_rank3_step70.pt", 70),
        ("r/weights.07-0.53.h5", [], "r/weights.07-0.53.h5", 7),
    ],
)
def test_the_outermost_checkpoint(path, others, root, step):
    found = locate(path, *others)
    assert (found.path, found.run, found.step, found.staging) == (root, root.rpartition("/")[0], step, False)


@pytest.mark.parametrize(
    "path",
    [
        *("", "exp-3/", "4812/", "4812/slurm.out", "step_sweep_1/", "out/trainer_state.json", "r/latest"),
        *("r/events.out.tfevents.17.host", "r/latest.pt.tmp", "r/.tmpAb3dE9", "r/tmp_step_4.pt"),
        *("r/tmpx8_k2m1q.ckpt", "r/train_0001.npy", "r/train_0001.bin", "r/shard_3.pt", "r/batch_7.npz"),
        *("r/training_args.bin", "r/checkpoints/", "r/latest/train.log", "__0_0.distcp", "r/__pycache__/"),
    ],
)
def test_not_checkpoints(path):
    assert locate(path) is None


@pytest.mark.parametrize(
    ("staged", "final"),
    [
        ("4.orbax-checkpoint-tmp/", "3/_METADATA"),
        ("tmp-checkpoint-4/", "checkpoint-3/"),
        ("step_4.tmp/", "step_3/"),
    ],
)
def test_staging(staged, final):
    assert (locate(staged).staging, locate(staged).step, locate(staged).series) == (
        True,
        4,
        locate(final).series,
    )


def test_series():
    groups = [
        ["model-000004.safetensors", "model-12.safetensors"],
        ["optim-4.pt", "optim-12.pt"],
        ["last.pt"],
        ["epoch=0-step=2-val_loss=0.53.ckpt", "epoch=11-step=24-val_loss=-1.20-v1.ckpt"],
        ["global_step5/", "warm/mp_rank_00_model_states.pt", "final_2/zero_pp_rank_0_x.pt"],
        ["step_4_rank0.pt", "step_8_rank0.pt"],
        ["step_4_rank1.pt"],
        ["ckpt_1000_0.pt", "ckpt_2000_0.pt"],
        ["ckpt_1000_1.pt"],
        ["model-00001-of-00002.safetensors"],
        ["model-00002-of-00002.safetensors"],
        ["consolidated.00.pth"],
        ["consolidated.01.pth"],
        ["resnet50.pt"],
        ["resnet101.pt"],
        ["model_2026-01-02_10-30-00.pt", "model_2026-01-03_09-00-00.pt"],
    ]
    series = [{locate(path).series for path in group} for group in groups]
    assert all(len(one) == 1 for one in series), series
    assert len(set.union(*series)) == len(groups)


def test_pointers():
    run = {
        "step_4": Node(kind="dir"),
        "latest": Node(b"step_9\n"),
        "latest.txt": Node(b"4\r\n"),
        "last_checkpoint": Node(),
        "latest_checkpointed_iteration.txt": Node(b"1000"),
        "best": Node(b"PK\3\4\0\x80"),
        "keep": link("/old/mount/run/step_4/"),
        "model.pt": link("./step_4/model.pt"),
        "last.ckpt": link("gone.ckpt"),
        "data": link("/datasets/c4"),
    }
    assert Layouts.pointers(run) == [
        Pointer("keep", "step_4", "link"),
        Pointer("last.ckpt", "gone.ckpt", "link"),
        Pointer("last_checkpoint", "", "text"),
        Pointer("latest", "step_9", "text"),
        Pointer("latest.txt", "step_4", "text"),
        Pointer("latest_checkpointed_iteration.txt", "iter_0001000", "text"),
        Pointer("model.pt", "step_4", "link"),
    ]


def test_pointer_text():
    tracker = Layouts.expected_pointer("megatron")
    assert Layouts.pointer_text(tracker, "iter_0001000") == b"1000"
    assert Layouts.pointer_text(tracker, "release") == b"release"
    assert Layouts.pointer_text(Layouts.expected_pointer("deepspeed"), "global_step3") == b"global_step3"
    assert Layouts.pointer_text("latest.txt", "step_3", b"4\n") == b"3"
    assert Layouts.pointer_text("latest.txt", "step_3", b"/mnt/r/step_4\n") == b"/mnt/r/step_3"
    assert Layouts.pointer_kind(Layouts.expected_pointer("lightning-last")) == "link"
    assert Layouts.expected_pointer("hf") is None
