"""Rollbacks, the archive and pins from afar, beside real mounts and jobs. The guides are run as written."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import rotating_job
from support.mounts import CKPTFS, ckptfs, eventually
from support.rotating_job import files_at
from support.runs import files_of
from support.saving import hot_bytes

from ckptfs_api import CkptfsError, Held, TimedOut, UsageError, open_volume

TOP = Path(__file__).parents[2]


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def train(node, last):
    return python(rotating_job.__file__, node / "run", last)


@contextmanager
def training(node, last):
    command = [sys.executable, rotating_job.__file__, node / "run", str(last), "stay"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        yield


def states(volume):
    return {c.step: c.state for c in volume.checkpoints()}


def test_the_recipes(new_node, s3, tmp_path):
    node = new_node(f"{s3.url}/run7")
    node.mount("--follow-interval", "0.2s")
    near, far = open_volume(node.dir), open_volume(remote=node.remote)

    def follow(page, heading, number=0):
        text = (TOP / f"docs/guide/{page}.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
        block = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)[number]
        script = block.replace("s3://team", s3.url).replace("/mnt/ckpt", str(node.dir))
        env = os.environ | {"PATH": f"{Path(CKPTFS).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    archiving = "Archive what the trainer rotates away"
    follow("retention", archiving)
    eventually(lambda: "settings have changed" in node.log)
    with training(node, 2000):
        follow("retention", "Keep one checkpoint for good", 1)
        assert [c.step for c in far.checkpoints() if c.pinned] == [1500]
        with pytest.raises(CkptfsError, match="still running"):
            near.rollback("run", to=1500)
        assert "still running" in near.rollback("run", to=1500, dry_run=True).notes[0]
    near.sync()
    assert re.search(r"checkpoint-1000 .* archived +eval_loss 1.5", follow("retention", archiving, 1))
    assert files_of(tmp_path / "step-1000") == files_at(1000)

    assert re.search(r"run7 +run +2000 +eval_loss 1.5", follow("rolling-back", "See how the runs are doing"))
    assert "run/checkpoint-500: eval_loss 2" in (tmp_path / "run7.html").read_text()
    assert follow("rolling-back", "Find the best checkpoint") == f"{node / 'run/checkpoint-1500'}\n"
    with subprocess.Popen(["tee", node / "run/train.log"], stdin=subprocess.PIPE, start_new_session=True):
        eventually((node / "run/train.log").exists)
        with pytest.raises(CkptfsError, match=r"train\.log is open"):
            near.rollback("run", to=1000)
        assert not near.rollback("run", to=2000, force=True).set_aside
    old = files_of(node / "run")
    said = follow("rolling-back", "Go back to a step")
    assert "Would set aside run/checkpoint-2000" in said and "now resumes from step 1000" in said
    assert train(node, 1500) == "resumed from 1000"
    follow("rolling-back", "Undo it")
    assert files_of(node / "run").items() >= old.items() and near.latest("run").step == 2000
    follow("rolling-back", "Free the branch that you gave up")
    assert train(node, 2500) == "resumed from 2000" and states(near)[1000] == "archived"
    follow("retention", archiving, 2)
    node("prune")
    node("gc", "--grace", "0")
    assert states(far) == {2000: "durable", 2500: "durable"}
    assert "shard" in follow("rolling-back", "Plan the next run")


@pytest.mark.slow(on="postgres")
def test_what_is_kept_survives_an_outage_a_small_disk_and_the_loss_of_node_and_primary(
    new_node, new_catalog, replica, tmp_path
):
    ckptfs("key", "generate", key := tmp_path / "key")
    node, url = new_node(env={"CKPTFS_KEY_FILE": str(key)}), new_catalog()
    policy = "--keep-last 2 --keep-every 1000 --archive --hot-size 300kB --grace 0 --follow-interval 0.2s"
    node.mount("--remote", replica, *policy.split(), *(("--catalog", url) if url else ()))
    near, far = open_volume(node.dir), open_volume(remote=node.remote, key_file=key)
    train(node, 500)
    far.pin("run/checkpoint-500/model.safetensors", timeout=60)
    assert not os.listdir(node.remote / "requests")
    with pytest.raises(UsageError, match="not a checkpoint"):
        far.pin("run/checkpoint-7", timeout=60)

    node.remote.rename(away := node.remote.with_name("away"))
    train(node, 1500)
    subprocess.run(["rm", "-r", node / "run/checkpoint-1000"], check=True, timeout=30)
    assert states(near)[1000] == "archived"
    away.rename(node.remote)
    train(node, 4000)
    node.sync()
    node("prune")
    node("gc")
    node("evict")
    assert hot_bytes(node.store) < 40_000
    node.umount()

    node.remote.rename(away)
    later = new_node(replica, env=node.env)
    later.mount("--takeover", "--grace", "0")
    later("gc")
    volume = open_volume(later.dir)
    assert [step for step, state in states(volume).items() if state == "archived"] == [1000, 2000, 3000]
    for step in (500, 1000, 3000):
        assert files_of(volume.restore(f"run/checkpoint-{step}", tmp_path / str(step))) == files_at(step)


def test_a_pin_is_confirmed_only_by_a_snapshot(new_node):
    node = new_node()
    node.mount("--follow-interval", "1h", "--lease-time", "2s")
    train(node, 1000)
    node.sync()
    far, requests = open_volume(remote=node.remote), node.remote / "requests"
    with pytest.raises(TimedOut, match="has not answered"):
        far.pin("run/checkpoint-500", timeout=0.3)
    assert not os.listdir(requests)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(far.pin, "run/checkpoint-500", timeout=100)
        eventually(lambda: os.listdir(requests))
        node.umount()
        asking.result()
    assert [c.pinned for c in far.checkpoints()] == [True, False]

    node.mount("--follow-interval", "0.2s", "--lease-time", "2s")
    far.unpin("run/checkpoint-500", timeout=100)
    assert not any(c.pinned for c in far.checkpoints())
    node.kill()
    with pytest.raises(Held, match="--take-expired"):
        far.pin("run/checkpoint-500", timeout=100)


@pytest.mark.slow
def test_a_pin_waits_for_its_upload_and_is_not_replayed_where_nobody_may_delete(new_node, proxy):
    node, reader = new_node(proxy.url, proxy.env), new_node(proxy.url, proxy.env)
    node.mount("--follow-interval", "0.2s")
    reader.mount("--read-only")
    far = open_volume(remote=proxy.url)
    proxy.inject((403, "AccessDenied"), times=10**6, method="PUT", key="packs/")
    train(node, 500)
    with pytest.raises(TimedOut, match="still uploading"):
        far.pin("run/checkpoint-500", timeout=15)
    proxy.heal()
    proxy.inject((403, "AccessDenied"), times=10**6, method="DELETE")
    assert reader.json("pin", reader / "run/checkpoint-500")["by"]
    assert far.latest().pinned and any(key.startswith("requests/") for key in proxy.bucket.objects())
    node("unpin", "run/checkpoint-500")
    node.umount()
    proxy.heal()
    node.mount("--follow-interval", "0.2s")
    eventually(lambda: not any(key.startswith("requests/") for key in proxy.bucket.objects()))
    node.sync()
    assert not far.latest().pinned


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("program", "runs", "step"),
    [
        ("hf_trainer", ["run/full", "run/lora"], 2),  # The Trainer has rotated this one away.
        ("dcp", ["run"], 2),
        ("deepspeed_zero", ["run"], 1),
    ],
)
def test_a_framework_resumes_bit_for_bit_from_that_step_on_a_new_node(new_node, s3, program, runs, step):
    node, program = new_node(s3.url), TOP / f"tests/workloads/{program}.py"
    node.mount("--keep-last", "3", "--keep-every", "2", "--archive")
    python(program, "save", node / "run")
    saved = files_of(node.dir)
    for run in runs:
        assert node.json("rollback", run, "--to", step)["set_aside"]
    node("gc", "--grace", "0")
    node.sync()
    node.destroy()
    assert node.mount("--takeover").stderr == ""
    assert "bit-identical" in python(program, "check", node / "run", "--step", step)
    for run in runs:
        node("rollback", run, "--undo")
    assert files_of(node.dir).items() >= saved.items()
