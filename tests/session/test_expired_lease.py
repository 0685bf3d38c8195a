"""Taking only a lease that has run out."""

import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from support.mounts import ckptfs, eventually

from ckptfs.remote import RemoteSpec
from ckptfs.repository import lease, schema
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.service import control

TAKE = {"CKPTFS_TAKE_EXPIRED": "1"}


def holder(remote):
    return lease.current_holder(Repository.open(RemoteSpec(str(remote))))


@pytest.fixture
def volume(tmp_path):
    ckptfs("import", __file__, "--remote", tmp_path / "remote")
    return Repository.open(RemoteSpec(str(tmp_path / "remote")))


@contextmanager
def clock_off_by(seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lease, "time", SimpleNamespace(time=lambda: time.time() + seconds))
        yield


def test_prune_goes_on_after_the_writer_died_whose_files_are_then_set_aside(new_node):
    node = new_node()
    node.mount("--lease-time", "1s")
    for step in (1, 2):
        np.savez(node / f"step_{step}.npz", weights=np.arange(step))
    node.sync()
    node.pause("mover")
    (node / "late").write_text("only here")
    node.clear()
    prune = ("prune", "--remote", node.remote, "--keep-last", "1")
    ckptfs(*prune, env=TAKE)
    assert holder(node.remote).released and ckptfs(*prune, "--take-expired").stderr == ""
    assert "1 unpublished files" in node.mount().stderr
    assert [path.name for path in node.dir.iterdir()] == ["step_2.npz"]
    assert [path.read_text() for path in node.store.glob("set-aside/*/late")] == ["only here"]


def test_a_live_writer_whose_clock_is_behind_is_not_fenced(volume):
    with clock_off_by(-3600), lease.renewed(live := lease.claim(volume, "another store", 6)):
        assert "is being renewed" in ckptfs("gc", "--remote", volume.url, env=TAKE, code=3).stderr
    live.check()


def test_a_dead_writer_whose_clock_was_ahead_does_not_keep_it(volume):
    with clock_off_by(3600):
        lease.claim(volume, "another store", 0.5)
    assert "--take-expired" in ckptfs("gc", "--remote", volume.url, code=3).stderr
    ckptfs("gc", "--remote", volume.url, env=TAKE)


@pytest.mark.parametrize("seconds", [0, float("nan"), float("inf")])
def test_a_lease_with_a_senseless_length_gets_the_usual_one(volume, seconds):
    body = volume.read_epoch(1, schema.Lease)
    volume.write_epoch(1, replace(body, seconds=seconds), exclusive=False)
    assert holder(volume.url).seconds == 30


def test_a_mount_renews_while_it_heals_and_follows_a_new_lease_time(new_node, monkeypatch):
    def slow_heal(*_, **__):
        claimed = holder(node.remote)
        eventually(lambda: holder(node.remote) != claimed, 10)

    node = new_node()
    node.configure('lease_time = "0.3s"')
    node.dir.mkdir()
    monkeypatch.setattr(control, "heal", slow_heal)
    with Store(node.store, {"remote": [str(node.remote)]}, create=True) as store:
        control.mount(store, node.dir, print)
    node.sync()
    node.configure('lease_time = "3s"')
    eventually(lambda: holder(node.remote).seconds == 3)


def test_the_scheduled_examples_use_it():
    for name in ("ckptfs-retention.cron", "ckptfs-retention.service"):
        lines = (Path(__file__).parents[2] / "deploy" / name).read_text().splitlines()
        assert "".join(line for line in lines if not line.startswith("#")).count("--take-expired") == 2
