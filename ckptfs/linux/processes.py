"""Who a process is, and how it ends, for processes that are not this one's children.

Reading /proc/PID/stat waits while that process is in exec(), which closes files and so may be waiting for a
mount. A thread that answers a mount's requests may call only `has_thread`, `is_exiting` and `program`.
"""

import ctypes
import fcntl
import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from struct import Struct
from typing import NamedTuple

_PIDFD_OPEN = 434
_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8
_INFO = Struct("=Q52xi")  # what is asked for or given, the wait status
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_libc = ctypes.CDLL(None)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def ticks() -> int:
    """Return the time by the clock of `Process.started`."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * _TICKS_PER_SECOND)


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    started: int
    status: int | None
    """The wait status of a zombie. It reads as 0 to those who may not trace the process."""

    @property
    def name(self) -> str:
        """A name that no other process has, on any machine or after any restart."""
        return f"{boot_id()}/{self.pid}/{self.started}"


def _read(pid: int, name: str) -> bytes:
    """Return the start of a file in /proc/PID, or nothing if the process is gone or hidden."""
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 4096)
        finally:
            os.close(fd)
    except OSError:
        return b""


def find(pid: int) -> Process | None:
    try:
        fields = _read(pid, "stat").rpartition(b")")[2].split()
        is_zombie = fields[0] in b"ZX" and int(fields[17]) <= 1  # Other threads may outlive the first.
        numbers = int(fields[1]), int(fields[2]), int(fields[19]), int(fields[49]) if is_zombie else None
    except IndexError:
        return None
    return Process(pid, *numbers)


def of_thread(thread: int) -> Process | None:
    """Return a thread's process, unless /proc hides it or belongs to another pid namespace."""
    with suppress(OSError, IndexError):
        if os.readlink("/proc/self") == str(os.getpid()):
            return find(int(_read(thread, "status").partition(b"\nTgid:")[2].split()[0]))
    return None


def has_thread(pid: int, thread: int) -> bool:
    return os.access(f"/proc/{pid}/task/{thread}", os.F_OK)


def is_alive(process: str) -> bool:
    """Say whether the process of this `Process.name` is still running here."""
    found = find(int(process.split("/")[1])) if process else None
    return found is not None and found.status is None and found.name == process


def is_exiting(thread: int) -> bool:
    """Say whether a thread is on its way out. It gives up its memory before it closes its files."""
    return _read(thread, "statm").startswith(b"0 ")


def program(pid: int) -> str:
    return os.fsdecode(_read(pid, "comm")[:-1])


class Watch:
    """Learns when a process ends and, from Linux 6.15, how."""

    def __init__(self, process: Process, *, use_pidfd: bool = True) -> None:
        self.process = process
        fd = _libc.syscall(_PIDFD_OPEN, process.pid, 0) if use_pidfd else -1
        self.fd: int | None = fd if fd >= 0 else None
        """It signals when the process exits, and again when it is reaped."""
        self.is_over = False
        self.succeeded: bool | None = None
        """Whether it exited with 0, if that is known."""

    def poll(self) -> bool:
        """Look again, and return `is_over`."""
        if self.is_over:
            return True
        if self.fd is None:
            now = find(self.process.pid)
            self.is_over = not now or now.started != self.process.started or now.status is not None
        elif _is_readable(self.fd):
            try:
                zombie = self._status_as_zombie()  # First, since it may be reaped at any moment.
                if (status := _status_once_reaped(self.fd)) is None and (status := zombie) is None:
                    return False
                self.succeeded = status == 0
            except OSError:
                pass  # This kernel cannot tell.
            self.is_over = True
            self.close()
        return self.is_over

    def _status_as_zombie(self) -> int | None:
        """Return the wait status from /proc, since a parent may be slow to reap its child, or never do so."""
        try:
            os.readlink(f"/proc/{self.process.pid}/cwd")
        except PermissionError:  # Then the status is hidden too.
            return None
        except OSError:
            pass
        now = find(self.process.pid)
        return now.status if now else None

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


def _is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def _status_once_reaped(pidfd: int) -> int | None:
    given, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
    return int(status) if given & _INFO_EXIT else None


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends. The caller must then reap them."""
    _libc.prctl(36, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # PR_SET_CHILD_SUBREAPER


def kernel_tells_endings() -> bool:
    """Try whether a `Watch` learns how a process ended, once its parent has reaped it."""
    with subprocess.Popen([sys.executable, "-I", "-S", "-c", ""]) as child:
        watch = (process := find(child.pid)) and Watch(process)
    if watch is None:
        return False
    watch.poll()
    watch.close()
    return watch.succeeded is not None
