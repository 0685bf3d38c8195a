"""One node cannot upload. Runs that it did not write in go on, and its own are judged without its shards."""

import io
import shutil

import pytest
import torch
from support.cluster import outlive, save
from support.mounts import eventually
from support.proxy import Gate
from support.runs import files_of, weights

from ckptfs.errors import Damaged
from ckptfs_lifecycle.cluster.uploader import SMALL_BYTES
from ckptfs_lifecycle.publish.scope import Scope
from ckptfs_lifecycle.publish.sync import check_losses
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.transfer.restorer import restore


@pytest.fixture
def stalled(new_cluster, s3, proxy):
    """A cluster, its leader, and a node whose requests go through the proxy."""
    cluster = new_cluster(s3.url, s3.env)
    (leader,), slow = cluster.mount(1), cluster.new(proxy.env)
    slow.mount()
    return cluster, leader, slow


@pytest.fixture
def in_remote(s3, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)

    def read():
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        with stores.reading(None, {"remote": [s3.url]}, print) as store:
            restore(store, b"", copy, print)
        return files_of(copy)

    return read


def below(top, files):
    return {name.removeprefix(f"{top}/"): data for name, data in files.items() if name.startswith(f"{top}/")}


@pytest.mark.slow
def test_a_slow_node_holds_up_and_fails_only_its_own_runs(stalled, postgres, proxy, in_remote):
    cluster, leader, slow = stalled
    save([leader], 1, run="mover")
    save([slow], 1, run="theirs/saves")
    leader.quick_sync()
    before = in_remote()

    proxy.inject(Gate(), method="PUT", key="packs/", times=99)
    for step in (2, 3):  # The leader cannot read their pointer either.
        save([slow], step, run="theirs/saves")
    for step in (1, 2):
        save([leader], step, run="ours/saves")
        (leader / "ours/train.log").write_text(f"step {step}")
        shutil.rmtree(leader / f"ours/saves/step_{step - 1}", ignore_errors=True)
        leader.quick_sync(own_runs=True)
        assert below("ours", in_remote()) == files_of(leader / "ours")
    assert "not yet durable" in leader("sync", "--timeout", "1s", code=1).stderr
    assert "not yet durable" in slow("sync", "--own-runs", "--timeout", "1s", code=1).stderr
    leader("run", leader.dir, "--", "cp", "-r", leader / "ours/saves/step_2", leader / "ours/saves/step_3")
    assert leader.states("ours")["ours/saves/step_3"] == "durable"

    (leader / "mover/step_1").rename(leader / "theirs/moved_1")  # It must not leave before it can arrive.
    save([leader], 4, run="ours/saves")
    eventually(lambda: leader.states("ours")["ours/saves/step_4"] == "durable")
    assert {name: data for name, data in in_remote().items() if not name.startswith("ours/")} == before

    (leader / "theirs/moved_1").rename(leader / "mover/step_1")
    since = leader.opened.catalog.tick()
    slow.kill()
    outlive(postgres, cluster, slow)
    leader.await_burial(slow)
    check_losses(leader.opened, since, Scope(leader.opened.catalog, own_runs=True))
    with pytest.raises(Damaged, match="had not uploaded theirs/saves"):
        check_losses(leader.opened, since, Scope(leader.opened.catalog))
    leader.umount()
    assert below("ours", in_remote())["saves/latest"] == b"step_4"


def test_the_leader_reads_no_shard(stalled, proxy):
    _, leader, slow = stalled
    proxy.inject(gate := Gate(), method="PUT", key="packs/", times=99)
    for step in (1, 2):
        (slow / f"run/step_{step}").mkdir(parents=True)
        (slow / f"run/step_{step}/model.safetensors").write_bytes(weights(step, count=SMALL_BYTES))
    torch.save({"step": 7, "val_loss": 0.5, "w": torch.ones(9)}, buffer := io.BytesIO())
    (slow / "loose").mkdir()
    (slow / "loose/last.pt").write_bytes(buffer.getvalue())

    def judged():
        shown = leader.json("ls")
        return [each["state"] for each in shown] == ["local"] * 3 and shown

    loose = eventually(judged)[0]
    assert (loose["step"], loose["metrics"]) == (7, {"val_loss": 0.5})
    proxy.heal()
    gate.opened.set()
    leader.quick_sync()
    assert set(leader.states().values()) == {"durable"}
