"""The recipes of docs/guide/using-checkpoints.md, run as written beside a real Trainer."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.disks import Disk
from support.live import MIB, need_fuse
from support.mounts import CKPTFS, Node, ckptfs
from support.s3 import s3_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GUIDE = (Path(__file__).parents[2] / "docs/guide/using-checkpoints.md").read_text()
RECIPES = {
    section.partition("\n")[0]: re.findall(r"(?ms)^```(\w+)\n(.*?)^```", section)
    for section in GUIDE.split("\n## ")[1:]
}
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}

EVALUATION = """
import hashlib, json, sys

def report(arrays, step):
    digest = hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
    print("WEIGHTS", step, digest.hexdigest(), flush=True)

def evaluate(model, step):
    report({name: tensor.numpy() for name, tensor in model.state_dict().items()}, step)

if __name__ == "__main__":
    from safetensors.numpy import load_file
    with open(f"{sys.argv[1]}/trainer_state.json") as state:
        report(load_file(f"{sys.argv[1]}/model.safetensors"), json.load(state)["global_step"])
"""
MODEL = """
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM
from my_evaluation import evaluate

def llama(words):
    config = LlamaConfig(
        vocab_size=words, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    return LlamaForCausalLM(config)
"""
TRAINING = """
import torch.distributed.checkpoint as dcp
from transformers import Trainer, TrainerCallback, TrainingArguments

class Report(TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        evaluate(model, state.global_step)

rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 4))]
args = TrainingArguments(
    f"{sys.argv[1]}/run7", max_steps=900, save_steps=100, save_total_limit=2, per_device_train_batch_size=1,
    use_cpu=True, report_to="none", disable_tqdm=True,
)
Trainer(model=llama(256), args=args, train_dataset=rows, callbacks=[Report()]).train()
state = {"norm.weight": torch.ones(64), "other": torch.zeros(9)}
dcp.save(state, checkpoint_id=f"{sys.argv[1]}/run8/step-900")
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A working directory, and a server with the guide's buckets."""
    with s3_server(tmp_path / "s3") as server:
        for bucket in ("team", "models"):
            server.client.create_bucket(Bucket=bucket)
        path = f"{Path(CKPTFS).parent}:{os.environ['PATH']}"
        for name, value in (server.env | OFFLINE | {"PATH": path}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        Path("my_evaluation.py").write_text(EVALUATION)
        yield server


def command(language, text):
    return [sys.executable, "-c", text] if language == "python" else ["bash", "-eo", "pipefail", "-c", text]


def output_of(language, text):
    done = subprocess.run(command(language, text), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def reported(output):
    return re.findall(r"(?m)^WEIGHTS (\d+) (\w+)", output)


def download(server, prefix, directory):
    os.mkdir(directory)
    for item in server.client.list_objects_v2(Bucket="models", Prefix=f"{prefix}/")["Contents"]:
        server.client.download_file("models", item["Key"], f"{directory}/{item['Key'].removeprefix(prefix)}")


def test_evaluators_follow_a_trainer_and_the_other_recipes_work(work, tmp_path):
    need_fuse()
    recipes, env = dict(RECIPES), {"CKPTFS_FOLLOW_INTERVAL": "1s"}
    trainer = Node(tmp_path / "trainer/mnt", tmp_path / "trainer/store", "s3://team/run7")
    with ExitStack() as stack:
        stack.callback(trainer.clear)
        stack.callback(Node(tmp_path / "ckpt", tmp_path / "store", trainer.remote).clear)
        evaluators = []
        for title in ("Evaluate every checkpoint", "Evaluate from a mount"):
            started = subprocess.Popen(
                command(*recipes.pop(title)[0]), stdout=subprocess.PIPE, text=True, env=os.environ | env
            )
            evaluators.append(stack.enter_context(started))
            stack.callback(started.kill)
        # Steps take milliseconds here, so a save could else be rotated away before it is uploaded.
        options = ["--remote", trainer.remote, "--durability", "remote"]
        job = [*command("python", MODEL + TRAINING), trainer.dir]
        saved = reported(trainer("run", trainer.dir, *options, "--", *job, timeout=600).stdout)
        assert [int(step) for step, _ in saved] == list(range(100, 901, 100))
        for evaluator in evaluators:
            assert reported(evaluator.communicate(timeout=300)[0]) == saved
            assert evaluator.returncode == 0

    said = {title: [output_of(*block) for block in blocks] for title, blocks in recipes.items()}
    assert '"global_step": 900' in said["Fetch a part"][0]
    assert "model.safetensors" in os.listdir("weights") and "optimizer.pt" not in os.listdir("weights")
    states = {str(path.relative_to("states")) for path in Path("states").glob("*/*")}
    assert states == {
        f"checkpoint-{n}/{name}.json" for n in (800, 900) for name in ("config", "trainer_state")
    }
    assert reported(output_of("sh", "python my_evaluation.py earlier")) == [saved[2]]
    rows = [line.split() for line in said["Look for NaNs"][0].splitlines()]
    assert ["model.safetensors", "lm_head.weight", "float32", "[256,", "64]", "0"] in rows
    assert said["Load through fsspec"] == ["tensor(900.)\n", "tensor(64.)\n"]
    download(work, "run7-final", "served")
    ckptfs("restore", "base", "base", "--remote", "s3://team/run9")
    assert (
        reported(output_of("sh", "for d in served base; do python my_evaluation.py $d; done"))
        == [saved[8]] * 2
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a small disk")
def test_a_model_larger_than_the_disk_goes_out_and_in(work, tmp_path):
    saved = output_of("python", MODEL + "(m := llama(300_000)).save_pretrained('big'); evaluate(m, 0)")
    ckptfs("import", "big", "--remote", "s3://team/run7")
    with Disk(tmp_path / "disk", 48 * MIB) as disk:
        assert os.path.getsize("big/model.safetensors") > 3 * shutil.disk_usage(disk.path).total
        for name, words in {
            "run7": ["restore", "big", "s3://models/big"],
            "run9": ["import", "s3://models/big"],
        }.items():
            places = ["--store", disk.path / name, "--remote", f"s3://team/{name}"]
            assert (
                json.loads(ckptfs(*words, *places, "--json", env={"TMPDIR": str(disk.path)}).stdout)["files"]
                == 3
            )
    download(work, "big", "served")
    ckptfs("restore", "big", "back", "--remote", "s3://team/run9")
    loading = "for d in ('served', 'back'): evaluate(LlamaForCausalLM.from_pretrained(d), 0)"
    assert reported(output_of("python", MODEL + loading)) == reported(saved) * 2 != []
