import errno
import math
import os
import shutil
import stat
import subprocess
import threading

import pytest

from ckptfs.errors import Unreachable, UsageError
from ckptfs.remote import AlreadyExists, Denied, RemoteSpec, open_remote


@pytest.fixture
def root(tmp_path):
    return tmp_path / "disk" / "remote"


@pytest.fixture
def remote(root):
    return open_remote(RemoteSpec(str(root)), create=True, retry_timeout=0)


def assert_unreachable(remote):
    for call in (
        lambda: remote.put("a/b", b"2"),
        lambda: remote.get("a/b"),
        lambda: list(remote.list()),
        lambda: remote.delete("a/b"),
    ):
        with pytest.raises(Unreachable, match=r"[Mm]ount"):
            call()


def fail_with(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


def test_only_create_makes_the_root(root):
    assert_unreachable(open_remote(RemoteSpec(str(root)), retry_timeout=3600))
    assert not root.parent.exists()


def test_a_root_that_vanished_is_not_empty_and_not_made_again(remote, root):
    remote.put("a/b", b"1")
    shutil.rmtree(root)
    assert_unreachable(remote)
    assert not root.exists()


def test_a_root_that_vanishes_during_a_listing_fails_it(remote, root):
    for key in ("a/1", "b/1"):
        remote.put(key, b"")
    listing = remote.list()
    next(listing)
    shutil.rmtree(root)
    with pytest.raises(Unreachable):
        next(listing)


def test_the_bare_mount_point_is_not_taken_for_the_remote(root):
    root.mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "none", root], capture_output=True, timeout=30).returncode:
        pytest.skip("cannot mount a tmpfs")
    try:
        remote = open_remote(RemoteSpec(str(root)), retry_timeout=0)
        remote.put("a/b", b"1")
    finally:
        subprocess.run(["umount", root], check=True, timeout=30)
    assert_unreachable(remote)
    assert os.listdir(root) == []


def test_an_endless_retry_timeout_waits_for_the_root(root):
    remote = open_remote(RemoteSpec(str(root)), retry_timeout=math.inf)
    threading.Timer(0.1, root.mkdir, kwargs={"parents": True}).start()
    remote.put("k", b"1")
    assert (root / "k").read_bytes() == b"1"


def test_bytes_are_synced_before_their_name_and_the_name_before_returning(remote, root, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, (root / "a/b/k").exists()))
    )
    remote.put("a/b/k", b"1")
    inode = {name: (root / name).stat().st_ino for name in ("", "a", "a/b", "a/b/k")}
    assert synced[-2:] == [(inode["a/b/k"], False), (inode["a/b"], True)]
    assert {inode[""], inode["a"]} <= {number for number, _ in synced}


def test_a_killed_put_leaves_the_old_object_and_a_file_that_gc_can_sweep(remote, monkeypatch):
    remote.put("k", b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_with(errno.ENOSPC))
        patch.setattr("pathlib.Path.unlink", lambda path: None)
        with pytest.raises(Unreachable, match="No space left"):
            remote.put("k", b"new")
    assert remote.get("k") == b"old"
    [leftover] = remote.list("tmp/")
    remote.delete(leftover.key)
    assert [info.key for info in remote.list()] == ["k"]


def test_a_file_system_without_hard_links(remote, monkeypatch):
    monkeypatch.setattr(os, "link", fail_with(errno.EPERM))
    remote.put("k", b"1", exclusive=True)
    with pytest.raises(AlreadyExists):
        remote.put("k", b"2", exclusive=True)
    assert remote.get("k") == b"1"


def test_an_unreadable_directory_fails_a_listing(remote, monkeypatch):
    monkeypatch.setattr(os, "scandir", fail_with(errno.EACCES))
    with pytest.raises(Denied, match="Permission denied"):
        list(remote.list())


def test_the_file_systems_own_names_are_not_objects(remote, root):
    (root / "lost+found").mkdir()
    (root / "lost+found" / "#12").touch()
    (root / ".nfs0001").touch()
    assert list(remote.list()) == []


def test_a_new_root_is_private_and_objects_follow_the_umask(remote, root):
    before = os.umask(0o027)
    try:
        remote.put("k", b"")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (root, root / "k")] == [0o700, 0o640]


@pytest.mark.parametrize("create", [True, False])
def test_a_file_is_no_remote(tmp_path, create):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="file"):
        open_remote(RemoteSpec(str(tmp_path / "file")), create=create).put("k", b"")
