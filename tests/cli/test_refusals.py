"""Bad input gets one clear message and loses nothing."""

import json
import os
import stat
import subprocess

import pytest
from support.mounts import CKPTFS, ckptfs

from ckptfs.errors import UsageError
from ckptfs.linux import mounttable
from ckptfs.store import store
from ckptfs_lifecycle.session.store_paths import default_store


def refused(done, *words):
    lines = done.stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("ckptfs: "), done.stderr
    assert all(word in lines[0] for word in words), done.stderr


def test_a_mount_point_that_is_not_empty(new_node):
    node = new_node()
    node.dir.mkdir(parents=True)
    (node / "mine").write_text("x")
    refused(node.mount(code=2), str(node.dir), "not an empty directory")
    assert (node / "mine").read_text() == "x" and not node.store.exists() and not node.remote.exists()


def test_a_store_or_directory_in_use(node, tmp_path):
    refused(node("mount", tmp_path / "other", code=2), "in use", str(node.dir))
    refused(ckptfs("mount", node.dir, "--store", tmp_path / "second", code=2), "already mounted")
    refused(
        ckptfs("mount", tmp_path / "other", "--store", node / "store", code=2), "fuse.ckptfs", "local disk"
    )
    assert os.listdir(node.dir) == []


def test_a_store_on_nfs(monkeypatch, tmp_path):
    table = [*mounttable.mounts(), mounttable.Mount(tmp_path, "nfs4", "filer:/home", "0:99")]
    monkeypatch.setattr(mounttable, "mounts", lambda: table)
    with pytest.raises(UsageError, match=r"is on nfs4.*local disk"):
        store.Store(tmp_path / "store", create=True)
    assert not (tmp_path / "store").exists()


def test_a_store_that_is_somebodys_directory(new_node):
    node = new_node()
    node.store.mkdir(parents=True, mode=0o755)
    (node.store / "thesis.tex").touch()
    refused(node.mount(code=2), "not a store")
    assert os.listdir(node.store) == ["thesis.tex"] and stat.S_IMODE(node.store.stat().st_mode) == 0o755


def test_a_store_of_another_volume(new_node, tmp_path):
    first, second = new_node(tmp_path / "one"), new_node(tmp_path / "two")
    for node in (first, second):
        node.mount()
        (node / "name").write_text(str(node.remote))
        node.umount()
    refused(first("mount", first.dir, "--remote", second.remote, code=2), "belongs to the volume in")
    first("mount", first.dir)
    assert (first / "name").read_text() == str(first.remote)


def test_foreign_files_a_newer_format_and_must_exist(new_node):
    node = new_node()
    node.remote.mkdir()
    refused(node.mount("--must-exist", code=2), "no ckptfs volume")
    refused(ckptfs("gc", "--remote", node.remote, code=2), "no ckptfs volume")
    (node.remote / "photo.jpg").touch()
    refused(node.mount(code=2), "other files", "photo.jpg")
    (node.remote / "ckptfs.json").write_text(json.dumps({"format": 99, "volume": "v"}))
    refused(node.mount(code=2), "format 99", "Upgrade")
    assert sorted(os.listdir(node.remote)) == ["ckptfs.json", "photo.jpg"]


def test_a_missing_bucket(new_node, s3):
    refused(new_node("s3://no-such-bucket/run").mount(code=2), "no-such-bucket")


def test_credentials_reach_no_message_log_or_catalog(new_node, s3):
    if s3.server.is_minio:
        wrong = new_node(s3.url, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}).mount(code=2)
        refused(wrong, "credentials")
        assert "wrong-secret" not in wrong.stderr
    in_url = new_node("s3://key:hunter2@bucket/run").mount(code=2)
    assert "hunter2" not in in_url.stderr
    node = new_node(s3.url)
    node.mount()
    (node / "f").write_text("x")
    node.umount()
    assert stat.S_IMODE(node.store.stat().st_mode) == 0o700
    secret = s3.env["AWS_SECRET_ACCESS_KEY"].encode()
    assert not [path for path in node.store.rglob("*") if path.is_file() and secret in path.read_bytes()]


@pytest.mark.skipif(os.geteuid() != 0, reason="hides /dev in a mount namespace")
def test_no_fuse_device(tmp_path):
    script = 'mount -t tmpfs tmpfs /dev && exec "$@"'
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        CKPTFS,
        "mount",
        tmp_path / "m",
        "--store",
        tmp_path / "s",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    refused(done, "/dev/fuse does not exist")


def test_a_broken_config_is_refused_at_mount_and_ignored_by_a_live_one(node):
    node.configure("hot_sise = 5")
    refused(node("status", code=2), "hot_size")
    os.kill(node.pids()["worker"], 9)
    (node / "f").write_text("still serving")
    assert (node / "f").read_text() == "still serving"


def test_the_default_store_and_remote(new_node, tmp_path, monkeypatch):
    node, env = new_node(), {"XDG_DATA_HOME": str(tmp_path / "data, home")}
    assert "will not survive the node" in ckptfs("mount", node.dir, env=env).stderr
    try:
        (node / "kept").write_text("kept")
        assert "will not survive the node" in ckptfs("status", env=env, cwd=node.dir).stdout
        refused(ckptfs("ls", node / "absent", env=env, code=2), "no absent")
    finally:
        ckptfs("umount", node.dir, env=env)
    monkeypatch.setenv(
        "XDG_DATA_HOME", env["XDG_DATA_HOME"]
    )  # The command would prefer another test's mount.
    assert "not mounted" in ckptfs("status", "--store", default_store()).stdout
    assert ckptfs("restore", node / "kept", "-").stdout == "kept"
    refused(ckptfs("sync", tmp_path / "not mounted", code=2), "not in a ckptfs mount", "--store")
