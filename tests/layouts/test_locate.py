import pytest
from support.listings import Node, has_in, link

from ckptfs_lifecycle.layouts import Layouts, Pointer, names, pointer_files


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
        ("r/ep1-ba20/", [], "r/ep1-ba20", 20),
        ("r/ep1-ba20-rank3.pt", [], "r/ep1-ba20-rank3.pt", 20),
        ("r/m--val_loss=1.5-step=9/weights/__0_0.distcp", [], "r/m--val_loss=1.5-step=9", 9),
        ("r/llama/weights/common.pt", ["r/llama/context/io.json"], "r/llama", None),
        ("lr=1,epoch=3/weights/last.pt", [], "lr=1,epoch=3/weights/last.pt", None),
        ("r/checkpoint_2026-11-10_10-00-00.123456/a", [], "r/checkpoint_2026-11-10_10-00-00.123456", None),
        ("r/CKPT+2026-11-10+10-30-00+00/", [], "r/CKPT+2026-11-10+10-30-00+00", None),
        ("r/CKPT+mine/model.ckpt", ["r/CKPT+mine/CKPT.yaml"], "r/CKPT+mine", None),
        ("r/1234/model/a/w.safetensors", ["r/1234/optimizer/optimizer_pp-0-of-1.pt"], "r/1234", 1234),
        ("r/1234/model/a/w.safetensors", ["r/1234/checkpoint_metadata.json"], "r/1234", 1234),
        ("r/1/model/epoch_3.pt", ["r/1/optimizer/optimizer_3.pt"], "r/1/model/epoch_3.pt", 3),
        ("r/checkpoint/net.pth", ["r/checkpoint/opt.pth"], "r/checkpoint", None),
        ("r/checkpoint/net.pth", [], "r/checkpoint/net.pth", None),
        ("r/ckpt-3.index", [], "r/ckpt-3.index", 3),
        ("r/w-3.index", ["r/w-3.data-00000-of-00002"], "r/w-3.index", 3),
        ("r/w-3.data-00001-of-00002", [], "r/w-3.data-00001-of-00002", 3),
        ("r/state/model.safetensors", ["r/state/random_states_0.pkl"], "r/state", None),
        ("out/model.safetensors", ["out/random_states_0.pkl", "out/logs/a"], "out/model.safetensors", None),
        ("r/2/config.json", ["r/2/model.safetensors"], "r/2", 2),
        ("r/12000/pytorch_model.bin", [], "r/12000", 12000),
        *(
            ("r/42/model.pt", [f"r/42/{other}"], "r/42/model.pt", None)
            for other in ("last.pt", "slurm-1.out", "log.txt", "events.out.tfevents.1", "step_5/a.pt")
        ),
        ("seeds/42/model.pt", [], "seeds/42/model.pt", None),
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
        *("r/latest_train_state.pt", "r/docs-1.index", "r/checkpoint", "r/2/model.py"),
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


@pytest.mark.parametrize(
    ("directories", "target"),
    [(["global_step_10"], "global_step_10"), (["global_step_20"], "global_step_10"), ([], "iter_0000010")],
)
def test_a_tracker_names_the_kind_of_directory_that_its_run_has(directories, target):
    tracker = Layouts.expected_pointer("verl")
    run = dict.fromkeys(directories, Node(kind="dir")) | {tracker: Node(b"10")}
    assert Layouts.pointers(run) == [Pointer(tracker, target, "text")]
    assert Layouts.pointer_text(tracker, "global_step_30") == b"30"


def test_megatron_bridge_has_a_tracker_and_a_copy():
    assert Layouts.expected_pointer("megatron-bridge") == Layouts.expected_pointer("megatron")
    assert pointer_files.copied_pointers() == {"latest_train_state.pt": "train_state.pt"}


def test_tensorflows_pointer():
    def text(*steps):
        lines = [f'model_checkpoint_path: "/r/ckpt-{steps[-1]}"']
        lines += [f'all_model_checkpoint_paths: "/r/ckpt-{step}"' for step in steps]
        lines += [f"all_model_checkpoint_timestamps: {step}.5" for step in steps]
        return "\n".join([*lines, "last_preserved_timestamp: 0.5", ""]).encode()

    for steps in (range(1, 4), range(1, 400)):
        run = {"checkpoint": Node(text(*steps))}
        assert Layouts.pointers(run) == [Pointer("checkpoint", f"ckpt-{steps[-1]}.index", "text")]
    assert Layouts.pointer_text("checkpoint", "ckpt-2.data-00000-of-00001", text(1, 2, 3)) == text(1, 2)
    assert Layouts.pointer_text("checkpoint", "ckpt-2.index").startswith(b'model_checkpoint_path: "ckpt-2"\n')
    assert Layouts.pointers({"checkpoint": Node(b"ckpt-3")}) == []


def test_families():
    groups = [
        ["model-10.pt", "optimizer-10.pt", "scheduler_10.pt", "model-10.safetensors"],
        ["model-20.pt"],
        ["best-10.pt"],
        ["epoch-04.npz"],
        ["epoch-04.weights.h5"],
        ["ep0-ba10-rank0.pt", "ep0-ba10-rank1.pt"],
        ["ckpt-3.index", "ckpt-3.data-00000-of-00002", "ckpt-3.data-00001-of-00002"],
        ["step5-00001-of-00002.safetensors", "step5-00002-of-00002.safetensors"],
        ["model_2026-01-02.pt", "optimizer_2026-01-02.pt"],
        ["model_2026-01-03.pt"],
        ["model.pt", "optimizer.pt", "model.rank0.safetensors", "old_policy.pt", "_rms.pt", "prev_grads.pt"],
        ["best.pt", "best_optimizer.pt"],
        ["latest.pt"],
        ["_latest.pt"],
        ["latest.bak.pt"],
        ["model_old.pt", "old_optimizer.pt"],
        ["model_prev.pt", "resnet.prev.pt"],
        ["backup_resnet.pt"],
        ["model_fold1.pt"],
        ["model_fold2.pt"],
    ]
    keys = [{(names.family(name).key, names.parse(name).step) for name in group} for group in groups]
    assert all(len(one) == 1 for one in keys), keys
    assert len(set.union(*keys)) == len(groups)
    shards = [names.family(name).shard_of for name in ("model.rank0.pt", "model.rank1.pt", "model.pt")]
    assert shards == ["model.rank#.pt", "model.rank#.pt", None]
