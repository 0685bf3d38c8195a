"""A store on a small disk that fills up while the remote takes nothing (rclone#4442)."""

import errno
import os
import subprocess

import pytest
from support.live import MIB, MODES, live, noise, opened, refused
from support.mounts import eventually

from ckptfs.catalog.sqlite import BALLAST_BYTES

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make a small disk")


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "small", path], timeout=30).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield path
    subprocess.run(["umount", "-l", path], check=True, timeout=30)


def free(disk):
    found = os.statvfs(disk)
    return found.f_bavail * found.f_frsize


def released_ballast(disk):
    """What the catalog has freed for itself. It does so in steps, as often as it finds the disk full."""
    return BALLAST_BYTES - (disk / "store/catalog.ballast").stat().st_size


def fill(path):
    with opened(path, os.O_WRONLY | os.O_CREAT) as fd, refused(errno.ENOSPC):
        for _ in range(200):
            os.write(fd, noise(MIB))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow(on="relay")
def test_a_full_disk_refuses_writes_mounts_again_and_is_freed_by_deleting(disk, tmp_path, proxy, mode):
    flags = (*MODES[mode], "--space-wait", "0")
    with live(tmp_path, *flags, remote=proxy.url, env=proxy.env, store=disk / "store") as mount:
        top, node = mount.dir, mount.node
        proxy.inject(503, times=10**9, method="PUT", key="packs/")
        (top / "kept").write_bytes(kept := noise(3 * MIB, 1))
        fill(top / "big")
        assert free(disk) - released_ballast(disk) < MIB
        node.kill()
        node.mount(*flags)
        assert (top / "kept").read_bytes() == kept
        (top / "big").unlink()
        proxy.heal()
        eventually(lambda: free(disk) > 48 * MIB, 100)
        (top / "after").write_bytes(after := noise(8 * MIB, 2))
        mount.cool(top / "kept", top / "after")
        assert (top / "kept").read_bytes() == kept and (top / "after").read_bytes() == after


def test_a_write_in_place_with_no_room_for_the_old_version_changes_nothing(disk, tmp_path, proxy):
    with live(tmp_path, "--space-wait", "0", remote=proxy.url, env=proxy.env, store=disk / "store") as mount:
        proxy.inject(503, times=10**9, method="PUT", key="packs/")
        (mount.dir / "file").write_bytes(data := noise(56 * MIB))
        with refused(errno.ENOSPC), opened(mount.dir / "file", os.O_WRONLY) as fd:
            os.write(fd, b"new")
        assert (mount.dir / "file").read_bytes() == data
