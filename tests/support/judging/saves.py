"""Ways in which people really save, edit and lose checkpoints, and what must be left of them.

The files are small stand-ins under the names that each framework uses.
"""

import json
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

from support.judging import stand_ins
from support.judging.player import pause

STEPS = (10, 20, 30)
TRACKER = "latest_checkpointed_iteration.txt"
TRAINER = (
    "config.json",
    "model.safetensors",
    "training_args.bin",
    "optimizer.pt",
    "scheduler.pt",
    "rng_state.pth",
)
RANKS = ("model.rank0.safetensors", "model.rank1.safetensors", "model.rank2.safetensors")
SIZE = int(os.environ.get("STAND_IN_SIZE", 100_000))


def contents(name, tag):
    return stand_ins.contents(name, tag, SIZE, rng=random)


def save(directory, tag, *names):
    for name in names or ("model.safetensors", "optimizer.pt"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(contents(name, tag))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_writing(path, tag):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.write(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC), contents(path.name, tag)[: SIZE // 20])
    die()


def tags(run, pattern):
    """Return the tags of the files that match, as a set."""
    found = set()
    for path in run.glob(pattern):
        data = path.read_bytes()
        start = data.index(b"<t:")
        found.add(data[start + 3 : data.index(b">", start)].decode())
    return found


def steps(run, tag="t:old"):
    for step in STEPS:
        save(run / f"step_{step}", tag, "model.safetensors", "optimizer.pt", "config.json", "state.json")


def trainer(run, after=lambda directory: None, names=TRAINER):
    for step in STEPS:
        save(directory := run / f"checkpoint-{step}", f"t:{step}", *names)
        (directory / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
        after(directory)


def verl(run, last=True):
    for step in STEPS:
        kinds = ("model", "optim", "extra_state")
        save(
            run / f"global_step_{step}/actor",
            f"t:{step}",
            *(f"{k}_world_size_2_rank_{r}.pt" for k in kinds for r in (0, 1)),
        )
        if step == STEPS[-1] and not last:
            die()
        save(run / f"global_step_{step}", f"t:{step}", "data.pt")
        (run / TRACKER).write_text(str(step))


def renamed_from(scratch):
    def job(run):
        for step in STEPS:
            (directory := run / f"step_{step}").mkdir(parents=True)
            for name in ("model.safetensors", "optimizer.pt", "meta.json"):
                (directory / scratch.format(name)).write_bytes(contents(name, step))
                (directory / scratch.format(name)).rename(directory / name)
            (directory / "DONE").touch()

    return job


def under_a_lock_file(run):
    for step in STEPS:
        (directory := run / f"step_{step}").mkdir(parents=True)
        (directory / ".lock").touch()
        save(directory, step)
        (directory / ".lock").unlink()


def split_off_a_head(directory):
    (directory / "model.safetensors").unlink()
    save(directory, "split", "model.safetensors", "value_head.safetensors")


def frozen_backbone(run):
    save(run / "last", 0, "backbone.safetensors")
    for epoch in range(6):
        save(run / "last", epoch, "head.safetensors", "optimizer.pt")


def accelerate(ranks, *numbers):
    def job(run):
        for step in numbers:
            states = (f"random_states_{rank}.pkl" for rank in range(ranks))
            save(run / f"checkpoint-{step}", step, "model.safetensors", "optimizer.bin", *states)

    return job


def megatron_with_a_loader(run):
    for step in STEPS:
        save(run / f"dataloader/iter_{step:07}/mp_rank_00", step, "train_dataloader_dprank000.pt")
        save(run / f"iter_{step:07}/mp_rank_00", step, "model_optim_rng.pt")
        (run / TRACKER).write_text(str(step))


def hdf5(path, trailer=b""):
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["w"] = [random.gauss() for _ in range(20_000)]
    with path.open("ab") as file:
        file.write(trailer)


def shell(line):
    return lambda run: subprocess.run(line, shell=True, cwd=run, check=True)


FINISHED = {
    "rsync-names": [renamed_from(".{}.4qsbXR")],
    "dot-new-names": [renamed_from("{}.new")],
    "lock-file": [under_a_lock_file],
    "callback-rewrites-weights": [lambda run: trainer(run, split_off_a_head)],
    "frozen-backbone": [frozen_backbone],
    "sed-edits": [
        steps,
        shell("sed -i s/old/new/ step_30/config.json; sed -i s/old/new/ step_30/state.json"),
    ],
    "old-optimizers-deleted": [trainer, shell("rm checkpoint-[12]0/optimizer.pt")],
    "all-optimizers-deleted": [trainer, shell("rm */optimizer.pt")],
    "weights-replaced": [steps, lambda run: save(run / "step_30", "new", "model.safetensors")],
    "last-save-weights-only": [lambda run: (steps(run), save(run / "step_40", 40, "model.safetensors"))],
    "lone-export": [
        lambda run: save(run / "checkpoint-8", 8, "config.json", "model.safetensors", "training_args.bin")
    ],
    "one-node-of-two": [lambda run: trainer(run, names=(*TRAINER[:-1], "rng_state_1.pth"))],
    "fewer-ranks": [accelerate(2, 100, 200), accelerate(1, 300)],
    "megatron-loader-state": [megatron_with_a_loader],
    "verl-rolled-back": [verl, shell(f"printf 10 > {TRACKER}")],
    "verl-rotates-actor": [verl, shell("rm -r global_step_10/actor")],
    "deleted-beside-a-download": [steps, shell("rm -r step_30; echo x > dataset.zip.part")],
    "last-ckpt-removed": [
        lambda run: save(run, 4, "epoch=1-step=4.ckpt", "last.ckpt"),
        shell("rm last.ckpt"),
    ],
    "name-reused": [steps, shutil.rmtree, lambda run: save(run / "step_10", "new", "model.safetensors")],
    "hdf5-trailing-bytes": [lambda run: hdf5(run / "model.h5", b"\n" * 6)],
}


def bare_numbers(run):
    for epoch in range(2):
        save(run / str(epoch), f"t:{epoch}", "config.json", "model.safetensors", "optimizer_state_dict.pt")
    save(run / "2", "t:2", "config.json")
    die_writing(run / "2/model.safetensors", "t:2")


def loose_ranks(end):
    return [
        lambda run: (save(run, "t:10", *RANKS), save(run, "t:20", *RANKS)),
        lambda run: (save(run, "t:30", RANKS[0]), end(run)),
    ]


KILLED = {
    "trainer-between-files": (
        [lambda run: (trainer(run), save(run / "checkpoint-40", "t:40", *TRAINER[:4]), die())],
        lambda run: tags(run, "*/model.safetensors") == {"10", "20", "30"},
    ),
    "long-after-a-save": (
        [lambda run: (trainer(run, split_off_a_head), die())],
        lambda run: len(list(run.glob("*/value_head.safetensors"))) == 3,
    ),
    "verl-before-its-tracker": (
        [lambda run: verl(run, last=False)],
        lambda run: (run / TRACKER).read_text() == "20" and (run / "global_step_20/data.pt").exists(),
    ),
    "bare-numbers": ([bare_numbers], lambda run: sorted(os.listdir(run)) == ["0", "1"]),
    "loose-ranks-torn": (
        loose_ranks(lambda run: die_writing(run / RANKS[1], "t:30")),
        lambda run: tags(run, "*.safetensors") == {"20"},
    ),
    "loose-ranks-between-files": (
        loose_ranks(lambda run: die()),
        lambda run: tags(run, "*.safetensors") == {"20"},
    ),
    "two-torn-overwrites": (
        [
            lambda run: save(run / "last", "t:10", *RANKS),
            lambda run: (save(run / "last", "t:20", RANKS[0]), die()),
            lambda run: (save(run / "last", "t:30", *RANKS[1:]), die()),
        ],
        lambda run: tags(run, "last/*") == {"10"},
    ),
    "crashed-run-renamed": (
        [
            lambda run: save(run / "exp/last", "t:good"),
            lambda run: die_writing(run / "exp/last/model.safetensors", "t:torn"),
            shell("mv exp exp-crashed"),
        ],
        lambda run: tags(run, "exp-crashed/last/*") == {"good"},
    ),
    "name-reused-then-killed": (
        [steps, shutil.rmtree, lambda run: die_writing(run / "step_30/model.safetensors", "t:new")],
        lambda run: "old" not in tags(run, "*/model.safetensors"),
    ),
}


def each_step(*names):
    return lambda run: [save(run, step, *(name.format(step) for name in names)) for step in STEPS]


def torchtune(run):
    for epoch in range(3):
        save(run, epoch, *(f"hf_model_{shard:04}_{epoch}.pt" for shard in range(1, 5)), "recipe_state.pt")


def keras_shards(run):
    for shard in range(4):
        hdf5(run / f"model_{shard:05}.weights.h5")
    (run / "model.weights.json").write_text(
        json.dumps({"weight_map": {f"/l{i}": f"model_{i:05}.weights.h5" for i in range(4)}})
    )


def tensorflow(run):
    for step in STEPS:
        save(run, step, f"ckpt-{step}.data-00000-of-00001", f"ckpt-{step}.index")
        (run / "checkpoint").write_text(f'model_checkpoint_path: "ckpt-{step}"\n')


def packed_nf4(run):
    """Four-bit weights kept in a bfloat16 tensor read as NaNs, and are healthy."""
    run.mkdir()
    packed = random.randbytes(1 << 17)
    head = {
        "q.lora_A.weight": {"dtype": "F32", "shape": [64, 128], "data_offsets": [0, 1 << 15]},
        "q.weight": {"dtype": "BF16", "shape": [1 << 16], "data_offsets": [1 << 15, 5 << 15]},
    }
    for step in STEPS:
        adapter = struct.pack("<8192f", *(random.gauss() for _ in range(8192)))
        data = struct.pack("<Q", 248) + json.dumps(head).ljust(248).encode() + adapter + packed
        (run / f"model-step{step}.safetensors").write_bytes(data)


PRUNED = {
    "torchtune-shards": (torchtune, ["*_1.pt", "*_2.pt", "recipe_state.pt"], []),
    "keras-shards": (keras_shards, ["*"], []),
    "verl-pointer": (lambda run: (verl(run), (run / TRACKER).write_text("10")), ["global_step_*"], []),
    "composer": (each_step("ep0-ba{}-rank0.pt"), ["*ba[23]0*"], ["*ba10*"]),
    "nemo2": (
        each_step("m--val_loss=1.5-step={}/weights/model.pt", "m--val_loss=1.5-step={}/context/io.json"),
        ["*=[23]0/*/*"],
        ["*=10"],
    ),
    "ray-train": (
        each_step("checkpoint_2026-11-{}_10-00-00.123456/model.pt"),
        ["*-11-[23]0_*/*"],
        ["*-11-10_*"],
    ),
    "tensorflow": (tensorflow, ["ckpt-[23]0*", "checkpoint"], ["ckpt-10*"]),
    "packed-nf4": (packed_nf4, ["*step[23]0*"], ["*step10*"]),
}

JOBS = (
    FINISHED
    | {name: case[0] for name, case in KILLED.items()}
    | {name: case[:1] for name, case in PRUNED.items()}
)


def command(name, number, top):
    """Return the command of a case's job. It writes the same bytes each time, in `top/NAME/run`."""
    (top / name).mkdir(parents=True, exist_ok=True)
    tests = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.insert(0, {tests!r}); from {__name__} import main; main()"
    return [sys.executable, "-c", start, name, str(number), top / name / "run"]


def rounds(names, top):
    """Yield the commands of each case's first job, then those of the second jobs, and so on."""
    for number in range(max(len(JOBS[name]) for name in names)):
        yield [command(name, number, top) for name in names if JOBS[name][number:]]


def main():
    name, number, run = sys.argv[1:]
    random.seed(f"{name} {number}")
    pause()
    JOBS[name][int(number)](Path(run))
