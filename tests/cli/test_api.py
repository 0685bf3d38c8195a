"""The Python API."""

import re
from pathlib import Path

import pytest
from support.runs import files_of, weights

import ckptfs_api
from ckptfs_api import Damaged, Held, UsageError, open_volume


def save(run, step, length=None):
    (run / f"step-{step}").mkdir(parents=True)
    (run / f"step-{step}/model.safetensors").write_bytes(weights(step)[:length])


def test_a_launch_script_by_mount_store_and_remote(new_node, tmp_path, monkeypatch):
    node = new_node()
    node.mount("--settle-time", "0")
    volume, run = open_volume(node.dir), node / "run7"
    assert volume.latest("run7") is None and volume.checkpoints() == []
    save(run, 1, 99)
    with pytest.raises(Damaged, match="no good checkpoint"):
        volume.latest("run7")
    assert "Set aside run7/step-1" in volume.heal()[0] and volume.latest("run7") is None

    save(run, 9)
    save(run, 10)
    with (node / "train.log").open("w"):
        assert volume.sync(timeout=100) == ["train.log"]
    with monkeypatch.context() as patch:
        patch.chdir(run)
        newest = volume.latest("run7")
    assert newest == volume.latest(run) == open_volume(store=node.store).latest()
    assert (newest.path, newest.step, newest.state) == ("run7/step-10", 10, "durable")
    assert newest.mounted_path == run / "step-10" and newest.saved_at.tzinfo
    volume.pin(newest)
    volume.sync()
    saved = files_of(newest.mounted_path)

    far = open_volume(remote=node.remote)
    assert [(c.step, c.pinned, c.mounted_path) for c in far.checkpoints()][1:] == [
        (9, False, None),
        (10, True, None),
    ]
    assert files_of(far.restore(newest, tmp_path / "out")) == saved
    with pytest.raises(Held):
        far.unpin(newest)
    for outside in ("../x", tmp_path):
        with pytest.raises(UsageError, match="not in the volume"):
            volume.latest(outside)
    with pytest.raises(TypeError):
        volume.pin(volume.latest("run8"))
    with pytest.raises(UsageError, match="timeout"):
        volume.sync(timeout=-1)
    with pytest.raises(UsageError, match="nothing to sync"):
        far.sync()
    node.umount()
    far.unpin(newest)
    assert not far.latest().pinned


def test_opening_never_makes_a_volume(tmp_path):
    for arguments in ({}, {"mount": tmp_path}, {"store": tmp_path / "store"}, {"remote": tmp_path}):
        with pytest.raises(UsageError):
            open_volume(**arguments)
    assert not any(tmp_path.iterdir())


def test_the_manual_has_every_public_name():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/reference/api.md").read_text()))
    methods = [name for name in vars(ckptfs_api.Volume) if not name.startswith("_")]
    fields = [name for name in ckptfs_api.Checkpoint.__annotations__ if not name.startswith("_")]
    assert {*ckptfs_api.__all__, *methods, *fields} <= words
