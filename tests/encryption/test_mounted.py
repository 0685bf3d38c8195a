"""Mounts and clusters on an encrypted volume, and where their keys go."""

import base64
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.dataplane import MIB, noise
from support.mounts import CKPTFS, ckptfs, eventually
from support.postgres import find_programs
from support.volumes import Volume, objects

from ckptfs.errors import KeyRefused
from ckptfs.store.store import Store
from ckptfs_api import open_volume
from ckptfs_lifecycle.session.join import joined


def spellings(store, key_file):
    with Store(store) as opened:
        secrets = [opened.keyring.volume_key().secret, bytes.fromhex(key_file.read_text().strip()[-64:])]
    return [each for secret in secrets for each in (secret, secret.hex().encode(), base64.b64encode(secret))]


def test_a_mount_asks_for_the_key_once_lends_it_and_leaves_it_nowhere(new_node, key_file, tmp_path):
    node, data, calls = new_node(), noise(3 * MIB), tmp_path / "calls"
    vault = f"sh -c 'echo >>{calls}; echo {key_file.read_text().strip()}'"
    assert "It is encrypted" in node.mount("--key-command", vault).stderr
    for role in ("worker", "mover"):
        os.kill(node.pids()[role], signal.SIGKILL)
    (node / "file").write_bytes(data)
    open_volume(node.dir, key_command=vault).sync(timeout=60)
    node("evict")
    assert not node.hot_file(data)
    with (node / "file").open("rb") as file:
        assert os.pread(file.fileno(), 100, 2 * MIB) == data[2 * MIB :][:100]
    assert open_volume(node.dir).restore("file", tmp_path / "out").read_bytes() == data
    assert calls.read_text() == "\n"

    places = [path for path in node.store.rglob("*") if path.is_file()]
    places += [Path(f"/proc/{pid}/{name}") for pid in node.pids().values() for name in ("cmdline", "environ")]
    secrets = spellings(node.store, key_file)
    assert not [path for path in places if any(secret in path.read_bytes() for secret in secrets)]
    assert not any(data[:16] in each for each in objects(node.remote).values())


@pytest.mark.slow
def test_a_job_gets_no_key_and_its_commands_work(new_node, key_file):
    node = new_node(env={"CKPTFS_KEY": key_file.read_text()})
    script = (
        f"echo x >{node.dir}/x && {CKPTFS} sync {node.dir} && {CKPTFS} verify --read-data {node.dir} && env"
    )
    done = node("run", node.dir, "--remote", node.remote, "--", "sh", "-c", script)
    assert "PATH=" in done.stdout
    assert key_file.read_text().strip() not in done.stdout + done.stderr
    assert "no key was given" in ckptfs("mount", node.dir, "--store", node.store, code=2).stderr


@pytest.mark.slow
def test_a_foreground_mount_takes_its_key_from_a_pipe_in_an_outage(new_node, key_file, new_key):
    node = new_node()
    node.mount("--key-file", key_file)
    node.umount()
    away = node.remote.rename(node.remote.with_name("away"))
    command = [CKPTFS, "mount", node.dir, "--store", node.store, "--foreground", "--key-file", "/dev/stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as mount:
        try:
            mount.stdin.write(key_file.read_bytes())
            mount.stdin.close()
            eventually(lambda: os.path.ismount(node.dir))
            (node / "file").write_bytes(noise(999))
            away.rename(node.remote)
            node.sync()
            assert "does not open" in node("ls", "--key-file", new_key("other"), code=2).stderr
            assert "would upload the key" in ckptfs("key", "generate", node / "k", code=2).stderr
            assert node.json("status")["encrypted"]
            node.umount()
            assert mount.wait(60) == 0
        finally:
            node.clear()
    standby = new_node()
    standby.mount("--read-only", "--key-file", key_file)
    assert (standby / "file").read_bytes() == noise(999)
    ckptfs("import", key_file, "later", "--remote", node.remote, "--key-file", key_file)
    eventually((standby / "later").exists)


@pytest.mark.slow
def test_each_node_of_a_cluster_needs_a_key_and_the_catalog_has_none(
    catalog_url, key_file, new_key, tmp_path
):
    with Cluster(tmp_path, catalog_url) as cluster:
        first, second, other = cluster.new(), cluster.new(), new_key("other")
        first.mount("--key-file", key_file)
        assert "no key was given" in second.mount(code=2).stderr
        assert "does not open" in second.mount("--key-file", other, code=2).stderr
        ckptfs("key", "add", other, "--store", first.store)
        second.mount("--key-file", other)
        (second / "file").write_bytes(data := noise(5000))
        second.sync()
        assert (first / "file").read_bytes() == data
        assert not any(data[:16] in each for each in objects(cluster.remote).values())
        dump = subprocess.run(
            [find_programs() / "pg_dump", catalog_url], capture_output=True, check=True
        ).stdout
        assert b"encrypted" in dump
        assert not any(secret in dump for key in (key_file, other) for secret in spellings(first.store, key))
        second.umount()
        ckptfs("key", "remove", "other", "--store", first.store, "--key-file", key_file)
        assert "was removed" in second.mount("--key-file", other, code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("first_has_key", [True, False])
def test_a_node_that_began_before_the_volume_existed_is_refused_too(
    first_has_key, catalog_url, key_file, tmp_path
):
    """Nodes start together, and whichever creates the volume decides whether it is encrypted."""
    keys = [{"key_file": key_file}, {}][:: 1 if first_has_key else -1]
    first, second = (
        Volume(tmp_path / f"node{n}", tmp_path / "remote", catalog=catalog_url, **key)
        for n, key in enumerate(keys)
    )
    with second.store() as early:
        early.keyring.check()
        with first.writing(), pytest.raises(KeyRefused), joined(early, print, pytest.fail):
            pytest.fail("it joined")
