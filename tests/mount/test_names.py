"""Names and attributes, and the reports of what other file systems get wrong about them."""

import errno
import fcntl
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.live import MIB, MODES, live, new_store, noise, opened, refused, rename2
from support.mounts import tree_of
from support.volumes import restored

from ckptfs.model import Entry

NOREPLACE, EXCHANGE, WHITEOUT = 1, 2, 4
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def write(top, **files):
    for name, text in files.items():
        (top / name).write_text(text)


def contents(top):
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


def packs(mount):
    return {path: path.stat().st_mtime_ns for path in (mount.node.remote / "packs").rglob("*")}


def test_every_kind_of_rename(top):
    for name in ("full", "empty", "other"):
        (top / name).mkdir()
    write(top, a="A", b="B", c="C", **{"full/x": "X"})
    with refused(errno.EEXIST):
        rename2(top / "a", top / "b", NOREPLACE)
    with refused(errno.ENOENT):
        rename2(top / "a", top / "none", EXCHANGE)
    with refused(errno.EINVAL, errno.EPERM):
        rename2(top / "a", top / "b", WHITEOUT)
    with refused(errno.ENOTEMPTY):
        os.rename(top / "empty", top / "full")
    with refused(errno.EINVAL):
        os.rename(top / "full", top / "full/inside")
    with refused(errno.EISDIR):
        os.rename(top / "a", top / "empty")
    with open(top / "b") as replaced:
        os.rename(top / "a", top / "b")
        assert replaced.read() == "B"
    rename2(top / "b", top / "other/d", NOREPLACE)
    os.rename(top / "full", top / "empty")
    rename2(top / "other/d", top / "empty", EXCHANGE)
    assert contents(top) == {"c": "C", "empty": "A", "other/d/x": "X"}
    assert (top.stat().st_nlink, (top / "other").stat().st_nlink) == (3, 3)


def test_a_temporary_file_is_sized_written_and_renamed_while_open(mount, top):
    """safetensors#792"""
    (top / "model").write_bytes(b"old")
    with opened(top / ".tmp", os.O_RDWR | os.O_CREAT) as fd:
        os.ftruncate(fd, MIB)
        os.write(fd, noise(MIB)[:-10])
        os.rename(top / ".tmp", top / "model")
        mount.sync()
        os.write(fd, noise(MIB)[-10:])
    assert (top / "model").read_bytes() == noise(MIB)
    mount.cool(top / "model")
    assert (top / "model").read_bytes() == noise(MIB)
    assert restored(mount.node.remote, path=top.name.encode()) == {"model": noise(MIB)}


def test_a_hard_link_keeps_the_old_bytes_when_the_other_name_is_replaced(mount, top):
    """pytorch-image-models#340"""
    write(top, **{"last.pth": "one", "tmp": "two"})
    os.link(top / "last.pth", top / "checkpoint-0.pth")
    assert (top / "last.pth").stat().st_nlink == 2
    (top / "last.pth").unlink()
    os.rename(top / "tmp", top / "last.pth")
    mount.cool(top / "last.pth", top / "checkpoint-0.pth")
    assert contents(top) == {"last.pth": "two", "checkpoint-0.pth": "one"}


def test_a_write_reaches_a_file_that_was_just_replaced_in_the_catalog(mount, top):
    write(top, file="old")
    mount.version(top / "file")
    tree, parent = mount.catalog.tree, mount.inode(top).id
    with (top / "file").open() as reader:
        with mount.catalog.write():
            entry = mount.inode(top / "file").entry()._replace(version=mount.catalog.versions.add(0, None))
            tree.remove(parent, b"file", None)
            tree.link(parent, b"file", tree.make(entry), None)
        write(top, file="newer")
        assert mount.version(top / "file").size == 5 and reader.read() == "old"


@pytest.mark.parametrize("by", ["the kernel", "the catalog"])
def test_an_unlinked_file_can_be_opened_again_through_proc(mount, top, by):
    with (top / "file").open("w+") as file:
        if by == "the kernel":
            (top / "file").unlink()
        else:
            mount.catalog.tree.remove(mount.inode(top).id, b"file", None)
        Path(f"/proc/self/fd/{file.fileno()}").write_text("still")
        assert file.read() == "still"


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_a_lock_excludes_others_and_follows_a_rename(top, lock):
    """tensorstore#183"""
    probe = f"import fcntl, sys; fcntl.{lock}(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"

    def is_free():
        done = subprocess.run([sys.executable, "-Sc", probe, top / "key"], capture_output=True, timeout=60)
        return b"BlockingIOError" not in done.stderr

    with opened(top / "key.__lock", os.O_RDWR | os.O_CREAT) as fd:
        getattr(fcntl, lock)(fd, fcntl.LOCK_EX)
        os.write(fd, b"value")
        os.fsync(fd)
        os.rename(top / "key.__lock", top / "key")
        assert not is_free()
    assert is_free() and contents(top) == {"key": "value"}


def test_a_move_from_another_device_keeps_its_attributes(mount, top, tmp_path):
    """filesystem_spec#1827"""
    (source := tmp_path / "file").write_bytes(noise(MIB, 5))
    source.chmod(0o640)
    os.utime(source, ns=(1, 1_500_000_000_123_456_789))
    shutil.move(source, top / "file")
    mount.sync()
    status, before = (top / "file").stat(), packs(mount)
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (0o640, 1_500_000_000_123_456_789)
    (top / "file").chmod(0o600)
    os.utime(top / "file")
    mount.sync()
    assert before and packs(mount) == before


def test_renaming_a_cold_directory_moves_no_data(mount, top):
    """orbax PR 3537"""
    (top / "tmp").mkdir()
    for number in range(40):
        (top / "tmp" / str(number)).write_bytes(noise(20_000, number))
    mount.cool(*(top / "tmp").iterdir())
    before = packs(mount)
    os.rename(top / "tmp", top / "done")
    mount.sync()
    assert packs(mount) == before and not any(mount.version(path).hot for path in (top / "done").iterdir())
    assert all(path.read_bytes() == noise(20_000, int(path.name)) for path in (top / "done").iterdir())


def test_of_eight_renamers_one_wins(top):
    """transformers#27925"""
    (top / "tmp").mkdir()
    write(top / "tmp", weights="W")
    script = f"import os\nprint(flush=True); os.read(0, 1)\ntry: os.rename('{top}/tmp', '{top}/done')\n"
    script += "except OSError as error: os._exit(error.errno)"
    gate, opener = os.pipe()
    command = [sys.executable, "-Sc", script]
    racers = [subprocess.Popen(command, stdin=gate, stdout=subprocess.PIPE) for _ in range(8)]
    for racer in racers:
        with racer.stdout:
            racer.stdout.readline()
    os.close(gate)
    os.close(opener)
    assert sorted(racer.wait(60) for racer in racers) == [0] + [errno.ENOENT] * 7
    assert contents(top) == {"done/weights": "W"}


@pytest.mark.slow(on="postgres")
def test_a_reader_never_misses_a_file_that_is_replaced_by_rename(top):
    write(top, pointer="0")
    done = threading.Event()

    def read():
        seen = []
        while not done.is_set():
            seen.append(int((top / "pointer").read_text()))
        return seen

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            for number in range(60):
                write(top, tmp=str(number))
                os.rename(top / "tmp", top / "pointer")
        finally:
            done.set()
    assert all(reader.result() == sorted(reader.result()) for reader in readers)


@pytest.mark.slow(on="postgres")
def test_a_big_directory_is_listed_once_while_it_is_emptied(top):
    names = {f"{number:0100}" for number in range(450)}
    for name in names:
        os.symlink("x", top / name)
    seen = []
    for entry in os.scandir(top):
        seen.append(entry.name)
        os.unlink(entry.path)
    assert sorted(seen) == sorted(names) and os.listdir(top) == []


def test_limits_and_what_is_not_offered(mount, top):
    disk, ours = os.statvfs(mount.store.path), os.statvfs(top)
    assert (ours.f_blocks * ours.f_frsize, ours.f_namemax) == (disk.f_blocks * disk.f_frsize, 255)
    write(top, **{"n" * 255: ""})
    with refused(errno.ENAMETOOLONG):
        write(top, **{"n" * 256: ""})
    with refused(errno.EOPNOTSUPP):
        os.setxattr(top, "user.name", b"value")
    with refused(errno.EOPNOTSUPP):
        os.open(top, os.O_TMPFILE | os.O_RDWR)
    with refused(errno.ENOTEMPTY):
        top.rmdir()


def test_links_special_files_owners_and_times_reach_a_new_store(mount, top, tmp_path, monkeypatch):
    """mmdetection#3302 and transformers#26961"""
    write(top, **{"epoch_1.pth": "weights", os.fsdecode(b"\xff\xfe\n name"): "odd", "empty": ""})
    os.symlink("epoch_1.pth", top / "latest.pth")
    os.symlink(b"/no/\xff/where", top / "dangling")
    os.link(top / "epoch_1.pth", top / "hard")
    os.mkfifo(top / "fifo", 0o620)
    monkeypatch.chdir(top)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    monkeypatch.undo()
    if os.geteuid() == 0:
        os.mknod(top / "device", stat.S_IFCHR | 0o600, os.makedev(240, 70_000))
        os.chown(top / "hard", 1234, 5678)
        os.lchown(top / "dangling", 4_000_000_000, 7)
    for number in range(5):
        (top / f"dir{number}x").mkdir(0o750)
        write(top / f"dir{number}x", file="")
    (top / "hard").chmod(0o4751)
    os.utime(top / "hard", ns=(1_000_000_001, 4_000_000_000_999_999_999))
    os.utime(top / "empty", ns=(0, -1_000_000_001))
    os.utime(top / "latest.pth", ns=(5, 7), follow_symlinks=False)
    assert (top / "epoch_1.pth").stat().st_mtime_ns == 4_000_000_000_999_999_999

    def details(top):
        fields = ("st_uid", "st_gid", "st_rdev", "st_nlink", "st_size", "st_atime_ns", "st_ctime_ns")
        return tree_of(top), {p.name: [getattr(p.lstat(), field) for field in fields] for p in top.iterdir()}

    before = details(top)
    mount.cool(top / "hard")
    with new_store(mount, tmp_path) as other:
        there = other.dir / top.name
        assert details(there) == before
        assert (there / "latest.pth").read_text() == "weights" and (there / "hard").samefile(
            there / "latest.pth"
        )
        assert tree_of(other.dir) == tree_of(mount.dir)
        with refused(errno.EROFS):
            write(there, new="")


@as_root
@pytest.mark.parametrize("flags", [(), ("--allow-other",), ("--allow-other", *MODES["relay"])])
def test_another_user_gets_in_only_when_allowed_and_then_modes_hold(flags):
    def nobody(script):
        options = {"user": 65534, "group": 65534, "extra_groups": [], "capture_output": True, "timeout": 60}
        return subprocess.run(["sh", "-c", f"cd {top} && {script}"], cwd="/", **options).returncode == 0

    with tempfile.TemporaryDirectory() as parent, live(Path(parent), *flags) as mount:
        os.chmod(parent, 0o755)
        (top := mount.dir).chmod(0o1777)
        write(top, public="P", secret="S", setuid="")
        for name, mode in {"public": 0o644, "secret": 0o600, "setuid": 0o4777}.items():
            (top / name).chmod(mode)
        assert nobody("cat public") == bool(flags)
        assert not any(map(nobody, ["cat secret", "echo >> public", "rm -f public", "ls ../store"]))
        if flags:
            assert nobody("echo mine > mine && echo >> setuid")
            assert (top / "mine").stat().st_uid == 65534 and not (
                top / "setuid"
            ).stat().st_mode & stat.S_ISUID


def test_a_lookup_right_after_a_create_finds_a_name_that_the_kernel_never_saw(mount, top):
    (top / "first").touch()
    link = Entry(stat.S_IFLNK | 0o777, 0, 0, 0, 0, 0, 0, b"target")
    mount.catalog.tree.add(mount.inode(top).id, b"\xff link", link, None)
    assert not (top / "absent").exists() and os.readlink(bytes(top) + b"/\xff link") == b"target"
    (top / "second").touch()
    with refused(errno.ENAMETOOLONG):
        os.stat(top / ("x" * 256))
