"""A small ext4 disk in a file, which can be filled and can lose power. Needs root and loop devices."""

import fcntl
import os
import struct
import subprocess
from contextlib import suppress

_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2
_LOOP_MAJOR = 7


def _run(*command):
    subprocess.run(command, check=True, capture_output=True, timeout=60)


class Disk:
    def __init__(self, path, size=512 << 20):
        self.path, self._image, self._size = path, path.with_suffix(".img"), size

    def __enter__(self):
        self.path.mkdir(parents=True)
        with self._image.open("wb") as image:
            image.truncate(self._size)
        _run("mkfs.ext4", "-q", "-m0", "-b4096", "-Elazy_journal_init=1", self._image)
        self._mount()
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "-l", self.path], capture_output=True, timeout=60)
        self._image.unlink()

    def _mount(self):
        """Without ext4's kindness of flushing a file that replaces another: XFS has less of it."""
        _run("mount", "-o", "loop,noauto_da_alloc,noinit_itable", self._image, self.path)

    def fill(self, leave):
        """Take all but about `leave` bytes."""
        disk = os.statvfs(self.path)
        with suppress(OSError), (self.path / "filler").open("ab") as file:
            if (more := disk.f_bavail * disk.f_frsize - leave) > 0:
                os.posix_fallocate(file.fileno(), file.tell(), more)

    def empty(self):
        (self.path / "filler").unlink(missing_ok=True)
        self._sync(self.path)  # Freed blocks are of use only after a commit.

    def _sync(self, path):
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def lose_power(self, chance):
        """Drop all that was not synced, but for some files that the kernel happened to have written back."""
        share = chance.choice([0, 0.3, 0.7])
        for path in sorted(path for path in self.path.rglob("*") if not path.is_socket()):
            if chance.random() < (share if path.name != "catalog.db-wal" else 0.6):
                self._sync(path)
        fd = os.open(self.path, os.O_RDONLY)
        try:
            if os.major(os.fstat(fd).st_dev) != _LOOP_MAJOR or not os.path.ismount(self.path):
                raise RuntimeError(f"{self.path} is not the small disk, so it must not be shut down.")
            fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(fd)
        _run("umount", "-l", self.path)
        _run("cp", "--sparse=always", self._image, copy := self._image.with_suffix(".new"))
        copy.replace(self._image)  # A container that started meanwhile may keep the old one mounted.
        self._mount()
