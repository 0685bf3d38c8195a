"""The files being packed, and their pieces on the way through the pipeline."""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PosixPath
from typing import NamedTuple

from ckptfs.data.write.matches import Match
from ckptfs.errors import Cancelled, CkptfsError, Damaged
from ckptfs.formats import Piece, base
from ckptfs.formats.base import Streamed, pread
from ckptfs.repository.chunks import Extent
from ckptfs_accel import Buffer, Coder, DType
from ckptfs_accel.frames import Expanded

READ_BYTES = 1 << 20


class _Gone(OSError):
    """The bytes are not there, which is no passing fault."""


class StreamedPath(PosixPath):
    """Names a file that is not on this machine. Opening it fails, so it must be read through `read`."""

    read: base.ReadAt


class Rewrite(NamedTuple):
    """Says how a source was made from a stored version, whose layout it has."""

    extents: Sequence[Extent]  # of that version
    changes: Sequence[Extent]  # the ranges that may differ from it, with no hashes
    matches: Sequence[Match]  # its masters, with their stored copies
    family: bytes  # Its deltas rest only on keyframes of this family, so that it keeps no others alive.


class Source(NamedTuple):
    version: int
    hot: int | None  # None for a file outside the store
    file: Path
    size: int
    path: bytes  # its name in the tree
    streams: Mapping[bytes, base.Source] | None = None  # if it is not on this machine: its import's files
    rewrite: Rewrite | None = None

    @classmethod
    def streamed(cls, version: int, path: bytes, streams: Mapping[bytes, base.Source]) -> "Source":
        file = StreamedPath(os.devnull, os.fsdecode(path))
        file.read = streams[path].read
        return cls(version, None, file, streams[path].size, path, streams)


@dataclass(eq=False)
class Task:
    """One source on its way through the pipeline."""

    source: Source
    repairs: dict[int, Extent] | None  # of a version that is already stored: its bad extents, by offset
    backend: str  # the name of the back end when it began
    extents: list[Extent] = field(default_factory=list)
    nans: int = 0  # in tensors too small to have chunks of their own
    sha256: Future[bytes | None] | None = None
    reported: int = 0
    error: CkptfsError | None = None
    mismatch: CkptfsError | None = None  # a repair found other bytes here; the rest of it goes on
    _identity: tuple[int, int] | None = None

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Open the file. Any number of tasks may be under way, so none holds a descriptor."""
        if self.source.streams:
            yield Streamed(self.source.streams[self.source.path].read)
            return
        fd = os.open(self.source.file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(fd)
            self._identity = self._identity or (status.st_dev, status.st_ino)
            if not stat.S_ISREG(status.st_mode) or self._identity != (status.st_dev, status.st_ino):
                raise _Gone(0, "something else has taken its place")
            if status.st_size < self.source.size:
                raise _Gone(0, f"it has {status.st_size} of its {self.source.size} bytes")
            yield fd
        finally:
            os.close(fd)

    def fail(self, error: OSError) -> None:
        """Give up on this source, unless the fault is the process's and says nothing about the file."""
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise error
        name = self.source.path.decode(errors="replace")
        cause = f"Cannot store {name}, because {self.source.file} cannot be read: {error.strerror}."
        lost = isinstance(error, _Gone | FileNotFoundError)
        self.error = self.error or (Damaged if lost else CkptfsError)(cause)


class Partner(NamedTuple):
    """The chunk that holds a piece's master or copy, among other elements or with the copy in fp16."""

    twin: int
    size: int
    dtype: DType  # of the copy
    first: int  # the element of that chunk with which the piece begins


@dataclass(eq=False, slots=True)
class Item:
    """One piece of a source. Each stage fills in more of it."""

    task: Task
    piece: Piece
    slot: int | None
    partner: Partner | None = None
    data: Buffer = b""
    hash: bytes = b""  # stays empty for zeros
    sketch: bytes | None = None
    twin: int | None = None
    expanded: Expanded | None = None  # of zstd blocks

    @property
    def wanted_twin(self) -> tuple[int, int] | None:
        """The key and size of the chunk that would be its master or copy."""
        if self.partner:
            return self.partner.twin, self.partner.size
        if self.twin is None or self.piece.dtype == DType.F16:
            return None
        return self.twin, self.piece.size // 2 if self.piece.dtype == DType.F32 else self.piece.size * 2

    def release(self) -> None:
        self.data, self.expanded = b"", None


@dataclass
class Batch:
    items: list[Item] = field(default_factory=list)
    size: int = 0
    ends: list[Task] = field(default_factory=list)  # these have no piece in a later batch
    coder: Coder | None = None  # from reading until encoding, since a device keeps the chunks in between


def read_exactly(fd: int, size: int, offset: int) -> bytes:
    data = pread(fd, size, offset)
    while len(data) < size:
        if not (more := pread(fd, size - len(data), offset + len(data))):
            raise _Gone(0, "it was cut short")
        data += more
    return data


def read_for(coder: Coder, fd: int, size: int, offset: int) -> Buffer:
    """Read straight into the coder's own memory, if it has any."""
    if isinstance(fd, Streamed) or (view := coder.reserve(size)) is None:
        return read_exactly(fd, size, offset)
    done = 0
    while done < size:
        if not (more := os.preadv(fd, [view[done:]], offset + done)):
            raise _Gone(0, "it was cut short")
        done += more
    return view


def sha256_of(task: Task, *stops: threading.Event) -> bytes | None:
    state = hashlib.sha256()
    try:
        with task.opened() as fd:
            for offset in range(0, task.source.size, READ_BYTES):
                if any(stop.is_set() for stop in stops):
                    raise Cancelled("Packing was cancelled.")
                state.update(read_exactly(fd, min(READ_BYTES, task.source.size - offset), offset))
    except OSError as error:
        task.fail(error)
        return None
    return state.digest()
