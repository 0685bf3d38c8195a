"""The files being packed, and their pieces in batches."""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ckptfs.data.write.sketches import slot_of
from ckptfs.errors import Cancelled, CkptfsError, Damaged
from ckptfs.formats import Piece, Tensor, pieces
from ckptfs.formats.chunker import SMALL_TENSOR, tensors_in
from ckptfs.repository.chunks import Extent
from ckptfs_accel import Backend, DType, Job

BATCH_ITEMS = 256
READ_BYTES = 1 << 20


class _Gone(OSError):
    """The bytes are not there, which is no passing fault."""


class Source(NamedTuple):
    version: int
    hot: int | None  # None for a file outside the store
    file: Path
    size: int
    path: bytes  # its name in the tree


@dataclass(eq=False)
class Task:
    """One source on its way through the pipeline."""

    source: Source
    repairs: dict[int, Extent] | None  # of a version that is already stored: its bad extents, by offset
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


@dataclass(eq=False, slots=True)
class Item:
    """One piece of a source. Each stage fills in more of it."""

    task: Task
    piece: Piece
    slot: int | None
    data: bytes = b""
    hash: bytes = b""  # stays empty for zeros
    sketch: bytes | None = None
    twin: int | None = None


@dataclass
class Batch:
    items: list[Item] = field(default_factory=list)
    size: int = 0
    ends: list[Task] = field(default_factory=list)  # these have no piece in a later batch


def read_exactly(fd: int, size: int, offset: int) -> bytes:
    data = os.pread(fd, size, offset)
    while len(data) < size:
        if not (more := os.pread(fd, size - len(data), offset + len(data))):
            raise _Gone(0, "it was cut short")
        data += more
    return data


def batches(tasks: Iterable[Task], backend: Backend, limit: int) -> Iterator[Batch]:
    """Every piece, fp32 tensors last so that each finds its bf16 copy. No piece has its base in its batch."""
    deferred: list[tuple[Task, list[Piece]]] = []

    def first_pass() -> Iterator[tuple[Task, Piece | None]]:
        for task in tasks:
            later: list[Piece] = []
            for piece in _pieces(task, backend):
                # What lies between fp32 tensors stays with them, so that one GET reads it all back.
                if piece.dtype == DType.F32 or (later and piece.dtype != DType.BF16):
                    later.append(piece)
                else:
                    yield task, piece
            if later:
                deferred.append((task, later))
            else:
                yield task, None

    def second_pass() -> Iterator[tuple[Task, Piece | None]]:
        for task, later in deferred:
            yield from ((task, piece) for piece in later)
            yield task, None

    yield from _gather(first_pass(), limit)
    yield from _gather(second_pass(), limit)


def _gather(steps: Iterable[tuple[Task, Piece | None]], limit: int) -> Iterator[Batch]:
    batch, slots = Batch(), set[int]()
    for task, piece in steps:
        slot = slot_of(piece) if piece else None
        if slot in slots or batch.size >= limit or len(batch.items) + len(batch.ends) >= BATCH_ITEMS:
            yield batch
            batch, slots = Batch(), set()
        if piece is None:
            batch.ends.append(task)
            continue
        batch.items.append(Item(task, piece, slot))
        batch.size += piece.size
        if slot is not None:
            slots.add(slot)
    yield batch


def _pieces(task: Task, backend: Backend) -> Iterator[Piece]:
    if task.repairs == {}:
        return
    try:
        with task.opened() as fd:
            if task.repairs:
                # A stored version keeps its extents, however the file would be cut today.
                known = {(piece.offset, piece.size): piece for piece in pieces(fd, task.source.size)}
                for offset, size, _ in task.repairs.values():
                    yield known.get((offset, size)) or Piece(offset, size, DType.BYTES, None, 0)
            else:
                tensors = tensors_in(fd, task.source.size)
                yield from pieces(fd, task.source.size, tensors)
                task.nans = _small_nans(fd, tensors, backend)
    except OSError as error:
        task.fail(error)


def _small_nans(fd: int, tensors: Iterable[Tensor], backend: Backend) -> int:
    """A lone number is left out: it is a step or a metric, and a metric may well be NaN."""
    nans = 0
    gathered: dict[DType, bytearray] = {}
    for tensor in tensors:
        dtype = tensor.dtype
        if dtype.is_float and dtype.width < tensor.size < SMALL_TENSOR and not tensor.size % dtype.width:
            gathered.setdefault(dtype, bytearray()).extend(read_exactly(fd, tensor.size, tensor.offset))
            if len(gathered[dtype]) >= READ_BYTES:
                nans += backend.encode([Job(gathered.pop(dtype), dtype)])[0].nans
    return nans + sum(backend.encode([Job(data, dtype)])[0].nans for dtype, data in gathered.items())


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
