"""Moves file data between the kernel and the hot files: by passthrough, or in the relay's threads."""

import ctypes
import errno
import fcntl
import os
import threading
import time
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from ckptfs.linux.calls import append
from ckptfs.mount.relay import protocol as fuse
from ckptfs.repository.evidence import Origin

WINDOW = 4 << 20
"""How much of a cold file the relay asks for at a time."""
_KEEP_SIZE = 1
_AMPLE_BYTES = 1 << 30
"""With less free on the disk no write is answered early, so that ENOSPC comes at the very byte."""
_SLOW_SECONDS, _PAUSE_SECONDS = 0.05, 5.0
"""After a piece that takes so long, none is answered early for a while. The disk is the limit then."""
_BODY = fuse.IN_HEADER.size
_DATA = _BODY + fuse.IO_IN.size
_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


class NoPassthrough(StrEnum):
    """Why a mount has no kernel passthrough. `status` shows the value."""

    SWITCHED_OFF = "it was switched off"
    KERNEL = "the kernel does not offer it"
    NEEDS_ROOT = "it needs root"
    FILE_SYSTEM = "the store's file system lacks it"


@dataclass
class OpenFile:
    node: int
    fd: int
    writable: bool
    may_read: bool
    may_write: bool
    opener: int
    origin: Origin | None
    write_failed: bool = False
    loss: int = 0
    """The errno of a write that failed after it was answered."""
    windows: set[int] = field(default_factory=set)
    """The windows of a gated file that are known to have been fetched."""


@dataclass
class _Node:
    """An open inode. The kernel refuses to mix modes on one, so its first handle decides on passthrough."""

    backing: int
    handles: int = 0


class DataPath:
    def __init__(self, device: int, hot_dir: Path, *, shared: bool) -> None:
        self._device, self._shared = device, shared
        self._hot_dir = hot_dir
        self._lock = threading.Lock()
        self._nodes: dict[int, _Node] = {}
        self._direct_mmap = False
        self._slow_until = 0.0
        self.files: dict[int, OpenFile] = {}
        self.why_no_passthrough: NoPassthrough | None = NoPassthrough.SWITCHED_OFF

    def negotiated(self, flags2: int, *, wanted: bool) -> None:
        """Find out whether passthrough really works, now that the kernel has said what it offers."""
        self._direct_mmap = bool(flags2 & fuse.DIRECT_IO_ALLOW_MMAP)
        if wanted and not flags2 & fuse.PASSTHROUGH:
            self.why_no_passthrough = NoPassthrough.KERNEL
        elif wanted:
            try:
                self._unregister(self._register(self._hot_dir.parent / "catalog.lock"))
                self.why_no_passthrough = None
            except OSError as error:
                denied = error.errno == errno.EPERM
                self.why_no_passthrough = NoPassthrough.NEEDS_ROOT if denied else NoPassthrough.FILE_SYSTEM

    def _register(self, path: Path) -> int:
        """Register a backing file for passthrough, and return its id.

        The kernel keeps the descriptor until the last reader goes, so a writable one would prevent sealing.
        """
        fd = os.open(path, os.O_RDONLY)
        try:
            request = bytearray(fuse.BACKING_MAP.pack(fd, 0, 0))
            return int(fcntl.ioctl(self._device, fuse.BACKING_OPEN, request))
        finally:
            os.close(fd)

    def _unregister(self, backing: int) -> None:
        fcntl.ioctl(self._device, fuse.BACKING_CLOSE, fuse.U32.pack(backing))

    def open(
        self, node: int, flags: int, reply: bytes, opener: int, origin: Origin | None, *, created: bool
    ) -> bytes:
        """Open the hot file of a handle that the worker made. Return the `fuse_open_out` for the kernel."""
        fh, open_flags, _ = fuse.OPEN_OUT.unpack(reply)
        access, gated = flags & os.O_ACCMODE, fuse.is_gated(fh)
        writable = access != os.O_RDONLY or created
        path = self._hot_dir / str(fuse.hot_of(fh))
        fd = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
        served = gated or self.why_no_passthrough or flags & os.O_DSYNC  # Passthrough would send no FSYNC.
        with self._lock:
            try:
                if node not in self._nodes:
                    self._nodes[node] = _Node(0 if served else self._register(path))
            except OSError:
                self._nodes[node] = _Node(0)
            shared = self._nodes[node]
            shared.handles += 1
            self.files[fh] = OpenFile(
                node, fd, writable, may_read=not gated, may_write=not gated, opener=opener, origin=origin
            )
        if shared.backing:
            open_flags = fuse.OPEN_PASSTHROUGH
        elif open_flags & fuse.OPEN_DIRECT_IO:
            fit = access == os.O_WRONLY or (access == os.O_RDWR and self._direct_mmap)
            open_flags = fuse.OPEN_DIRECT_IO | fuse.OPEN_PARALLEL_WRITES if fit else 0
        return fuse.OPEN_OUT.pack(fh, open_flags | (0 if writable else fuse.OPEN_NOFLUSH), shared.backing)

    def is_writers_close(self, fh: int, closer: int) -> bool:
        """Say whether a FLUSH is the writer's own close().

        A forked child closes what it inherited when it execs or exits, which says nothing about the file.
        """
        file = self.files[fh]
        if not file.writable or closer == file.opener:
            return file.writable
        opener_lives = os.path.exists(f"/proc/{file.opener}")  # Else it may have handed the file on.
        return not opener_lives or os.path.exists(f"/proc/{closer}/task/{file.opener}")

    def release(self, fh: int) -> None:
        with self._lock:
            file = self.files.pop(fh)
            shared = self._nodes[file.node]
            shared.handles -= 1
            if not shared.handles and self._nodes.pop(file.node).backing:
                self._unregister(shared.backing)
        os.close(file.fd)

    def question(self, opcode: int, request: memoryview) -> tuple[int, int, int] | None:
        """Return the (handle, offset, size) to ask the worker about before serving this request, if any."""
        fh, offset, size = fuse.IO_HEAD.unpack_from(request, _BODY)
        file = self.files[fh]
        if opcode == fuse.FALLOCATE and fuse.FALLOCATE_IN.unpack_from(request, _BODY)[3] & ~_KEEP_SIZE:
            return fh, 0, fuse.ASK_TO_WRITE  # Punching changes old bytes, even through O_APPEND.
        if opcode in (fuse.WRITE, fuse.FALLOCATE):
            return None if file.may_write else (fh, 0, fuse.ASK_TO_WRITE)
        if opcode == fuse.LSEEK or file.may_read:
            return None
        first, last = offset // WINDOW, (offset + size - 1) // WINDOW
        if first in file.windows and last in file.windows:
            return None
        return fh, first * WINDOW, (last - first + 1) * WINDOW

    def answered(self, fh: int, offset: int, size: int, answer: bytes) -> None:
        file = self.files[fh]
        file.may_write |= size == fuse.ASK_TO_WRITE
        file.may_read |= answer == fuse.WHOLE_FILE
        file.windows.update(range(offset // WINDOW, (offset + size) // WINDOW))

    def note_failure(self, opcode: int, request: memoryview, code: int) -> None:
        """Remember a failed write. A program that finds fallocate unsupported just does without."""
        file = self.files.get(fuse.U64.unpack_from(request, _BODY)[0])
        if file and opcode in (fuse.WRITE, fuse.FALLOCATE) and code not in (errno.EOPNOTSUPP, errno.EINVAL):
            file.write_failed = True

    def _file_of(self, request: memoryview) -> OpenFile:
        return self.files[fuse.U64.unpack_from(request, _BODY)[0]]

    def may_answer_early(self, request: memoryview) -> bool:
        """Say whether a WRITE is a full piece that is very likely to succeed, and soon. See lanes.py."""
        if len(request) != _DATA + fuse.FULL_WRITE or time.monotonic() < self._slow_until:
            return False
        disk = os.fstatvfs((file := self._file_of(request)).fd)
        return not file.write_failed and disk.f_bavail * disk.f_frsize >= _AMPLE_BYTES

    def write_answered(self, request: memoryview) -> None:
        started, done = time.monotonic(), 0
        while done < fuse.FULL_WRITE:
            done += self._write(request, done)
        if (now := time.monotonic()) - started > _SLOW_SECONDS:
            self._slow_until = now + _PAUSE_SECONDS

    def note_loss(self, request: memoryview, code: int) -> None:
        file = self._file_of(request)
        file.write_failed, file.loss = True, code

    def loss(self, request: memoryview) -> int:
        """Return the errno that an FSYNC or a FLUSH must report, or 0."""
        return self._file_of(request).loss

    def _write(self, request: memoryview, done: int = 0) -> int:
        fh, offset, _ = fuse.IO_HEAD.unpack_from(request, _BODY)
        if (file := self.files[fh]).loss:
            raise OSError(file.loss, "An earlier write failed")
        # In a cluster the kernel's offset for an append may not include other nodes' appends.
        cached, flags = fuse.WRITE_IN.unpack_from(request, _BODY)
        if self._shared and flags & os.O_APPEND and not cached & fuse.WRITE_CACHE:
            return append(file.fd, bytes(request[_DATA + done :]))
        return os.pwritev(file.fd, [request[_DATA + done :]], offset + done)

    def serve(self, opcode: int, request: memoryview, scratch: memoryview) -> bytes | memoryview:
        """Carry out a READ, WRITE, FALLOCATE or LSEEK, and return the body of its reply."""
        fh, offset, size = fuse.IO_HEAD.unpack_from(request, _BODY)
        file = self.files[fh]
        if opcode == fuse.WRITE:
            written = self._write(request)
            file.write_failed |= written < len(request) - _DATA
            return fuse.write_out(written)
        if opcode == fuse.READ:
            done = 0  # The kernel takes a short read for the end of the file.
            while done < size and (count := os.preadv(file.fd, [scratch[done:size]], offset + done)):
                done += count
            return scratch[:done]
        if opcode == fuse.FALLOCATE:
            _, offset, length, mode = fuse.FALLOCATE_IN.unpack_from(request, _BODY)
            if _libc.fallocate(file.fd, mode, offset, length):
                raise OSError(ctypes.get_errno(), "fallocate")
            return b""
        if file.may_read:
            return fuse.U64.pack(os.lseek(file.fd, offset, size))
        end = os.fstat(file.fd).st_size  # What has not arrived looks like a hole, so report it all as data.
        if offset >= end:
            raise OSError(errno.ENXIO, "lseek")
        return fuse.U64.pack(offset if size == os.SEEK_DATA else end)
