"""A fusermount3 that AppArmor confines to a few places, as from Ubuntu 25.04."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.mounts import CKPTFS
from support.privileges import UNPRIVILEGED

from ckptfs.linux import mounttable
from ckptfs.mount.relay import device
from ckptfs_cli.main import cli
from ckptfs_lifecycle.tools.doctor import machine

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
CONFINED = """#!/bin/sh
case "$*" in *"-- {refused}"*) echo "fusermount3: mount failed: Permission denied" >&2; exit 1 ;; esac
exec {real} "$@"
"""


@pytest.fixture
def confined(new_node, tmp_path):
    """A node on whose mount point fusermount3 refuses to work."""
    node = new_node()
    (program := tmp_path / "bin/fusermount3").parent.mkdir()
    program.write_text(CONFINED.format(refused=node.dir, real=shutil.which("fusermount3")))
    program.chmod(0o755)
    node.env = {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    return node


def mount_line(directory):
    """The options, the type, the source and the file system's options, as the kernel lists them."""
    lines = Path("/proc/self/mountinfo").read_text().splitlines()
    (fields,) = (line.split() for line in lines if f" {directory} " in line)
    return fields[5], *fields[-3:]


@as_root
def test_root_mounts_and_unmounts_anywhere(confined):
    confined.mount()
    (confined / "file").write_text("kept")
    confined.kill()
    confined("run", confined.dir, "--", "grep", "kept", confined / "file")
    assert not mounttable.ckptfs_at(confined.dir)


@as_root
@pytest.mark.parametrize("wanted", [False, True])
def test_root_gets_the_mount_that_fusermount_makes(tmp_path, monkeypatch, wanted):
    lines = []
    for privileged in (True, False):
        monkeypatch.setattr(device, "_is_privileged", lambda privileged=privileged: privileged)
        os.close(device.mount(tmp_path, Path("/a, b\\c"), allow_other=wanted, read_only=wanted))
        try:
            lines.append(mount_line(tmp_path))
        finally:
            device.unmount(tmp_path)
    assert lines[0] == lines[1]


@as_root
def test_root_of_a_user_namespace_mounts_too(confined):
    command = [CKPTFS, "run", confined.dir, "--store", confined.store, "--", "touch", confined / "file"]
    subprocess.run(["unshare", "-Urm", *command], env=os.environ | confined.env, check=True, timeout=100)


def test_a_user_is_told_of_apparmor(confined):
    command = [*UNPRIVILEGED, CKPTFS, "mount", confined.dir, "--store", confined.store]
    done = subprocess.run(command, env=os.environ | confined.env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 2 and "AppArmor" in done.stderr and "/mnt," in done.stderr


def test_doctor_tries_the_real_path_and_leaves_nothing(confined, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_is_privileged", lambda: False, raising=False)
    monkeypatch.setattr(machine, "_MAX_BLOCKS", 1)

    def fuse(place):
        words = ["doctor", str(place), "--store", str(confined.store), "--json"]
        return json.loads(CliRunner().invoke(cli, words, env=confined.env).stdout)["checks"][0]

    assert fuse(tmp_path / "allowed/here")["state"] == "ok"
    refused = fuse(confined.dir)
    assert refused["state"] == "fail" and "AppArmor" in refused["found"]
    assert "not an empty directory" in fuse(tmp_path)["found"]
    assert os.listdir(tmp_path) == ["bin"]
