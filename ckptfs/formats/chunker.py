"""Cut a file into the pieces that become chunks.

A tensor is cut from its own start into equal numbers of elements, so that it lines up with its earlier
self, with its copy in another precision and with the same tensor in another container. Numbers that no
reader found are cut at fixed offsets, so that they too line up with their earlier selves. Everything else
is cut where its content says, so that an insertion moves no other cut.
"""

import errno
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ckptfs_accel
from ckptfs.formats.base import ReadAt, Tensor, pread
from ckptfs.formats.detect import find_tensors, plain_members
from ckptfs_accel import DType, frames

ELEMENTS = 512 << 10
MAX_PIECE = 4 << 20
SMALL_TENSOR = 16 << 10
_MIN_CUT = 64 << 10
_MAX_CUT = 2 << 20
FIXED_STRIDE = ELEMENTS * DType.WORD16.width
_PROBES, _PROBE_BYTES = 8, 32 << 10


class Run(NamedTuple):
    """Of a piece that is zstd blocks: those whose content begins within one stride of their tensor."""

    start: frames.Start
    span: int  # the stride, or what is left of the tensor


class Piece(NamedTuple):
    offset: int
    size: int
    dtype: DType
    tensor: str | None
    index: int  # type: ignore[assignment]  # which piece of that tensor; hides tuple.index
    run: Run | None = None
    guessed: bool = False  # it is at a fixed offset in a stretch of numbers, whose type is only a guess

    @property
    def content(self) -> int:
        """Its size once it is expanded, which is the same in every save."""
        return self.run.span if self.run else self.size

    @property
    def sampled_as(self) -> DType:
        """A guess may change between saves, and does not say where elements begin."""
        return DType.BYTES if self.guessed else self.dtype


def tensors_in(fd: int, size: int) -> list[Tensor]:
    return find_tensors(lambda offset, length: pread(fd, length, offset), size)


def pieces(fd: int, size: int, tensors: Sequence[Tensor] | None = None) -> Iterator[Piece]:
    """Yield ascending, disjoint pieces that cover all of the first `size` bytes but holes.

    What a truncation took away is not a hole: it gets pieces, and reading them comes up short.
    This moves the descriptor's file position. Give `tensors` if they have been found already.
    """
    tensors = tensors_in(fd, size) if tensors is None else tensors
    holes = _Holes(fd, size)
    position, last = 0, ""
    if not tensors and size > FIXED_STRIDE:
        for member in plain_members(lambda at, length: pread(fd, length, at), size, FIXED_STRIDE):
            yield from _between(fd, holes, position, member.offset, last, parsed=False)
            position, last = member.offset + member.size, f"{member.name}#end"
            yield from _between(fd, holes, member.offset, position, member.name, parsed=False)
    for tensor in tensors:
        if tensor.content < SMALL_TENSOR:
            continue
        yield from _between(fd, holes, position, tensor.offset, last, parsed=True)
        position, last = tensor.offset, tensor.name
        if not tensor.unpacked:
            yield from _by_elements(holes, tensor)
            position += tensor.size
            continue
        for offset, length, index, run in runs(lambda at, length: pread(fd, length, at), tensor):
            yield Piece(offset, length, tensor.dtype, tensor.name, index, run)
            position += length
    yield from _between(fd, holes, position, size, last, parsed=bool(tensors))


def runs(read: ReadAt, tensor: Tensor) -> Iterator[tuple[int, int, int, Run]]:
    """Yield the offset, size and index of each run of a compressed tensor, as far as its blocks are sound."""
    stride = min(ELEMENTS * tensor.dtype.width, frames.MAX_STRIDE)
    enough = stride + 2 * frames.MAX_BLOCK
    position, end, done = tensor.offset, tensor.offset + tensor.size, 0
    start, window = frames.Start(), memoryview(b"")
    while position < end and done < tensor.unpacked:
        size, content, following = frames.scan(window, start, stride)
        if start.skew + content < stride and len(window) < min(enough, end - position):
            window = memoryview(read(position, min(enough, end - position)))
            size, content, following = frames.scan(window, start, stride)
        if not content:
            return
        yield position, size, done // stride, Run(start, min(stride, tensor.unpacked - done + start.skew))
        position, done, start, window = position + size, done + content, following, window[size:]


class _Holes:
    """Finds the ranges of a sparse file that hold data, for a caller that only moves forward."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd, self._size = fd, size
        self._start = self._end = 0

    def data_from(self, offset: int) -> tuple[int, int]:
        """Return the first run of data at or after `offset`. With none left, it starts at the file's end."""
        if offset >= self._end:
            try:
                self._start = os.lseek(self._fd, offset, os.SEEK_DATA)
                self._end = max(os.lseek(self._fd, self._start, os.SEEK_HOLE), self._start + 1)
            except OSError as error:
                only_holes = error.errno == errno.ENXIO and os.fstat(self._fd).st_size >= self._size
                self._start, self._end = self._size if only_holes else offset, self._size
        return max(self._start, offset), self._end


def _by_elements(holes: _Holes, tensor: Tensor) -> Iterator[Piece]:
    stride = ELEMENTS * tensor.dtype.width
    position, end = tensor.offset, tensor.offset + tensor.size
    while position < end and (start := holes.data_from(position)[0]) < end:
        index = (start - tensor.offset) // stride
        offset = tensor.offset + index * stride
        position = min(offset + stride, end)
        yield Piece(offset, position - offset, tensor.dtype, tensor.name, index)


def _between(fd: int, holes: _Holes, start: int, end: int, last: str, parsed: bool) -> Iterator[Piece]:
    # Between tensors lie headers and small tensors of mixed types. Only a long stretch is worth a guess.
    guess = not parsed or end - start > MAX_PIECE
    if not guess or end - start < FIXED_STRIDE or not _is_numeric(fd, start, end):
        yield from _by_content(fd, holes, start, end, guess)
        return
    for piece in _by_elements(holes, Tensor(f"{last}#rest", DType.WORD16, start, end - start)):
        middle = piece.offset + max(0, piece.size - _PROBE_BYTES) // 2
        dtype = ckptfs_accel.guess_dtype(pread(fd, min(_PROBE_BYTES, piece.size), middle))
        yield piece._replace(dtype=dtype, guessed=True)


def _is_numeric(fd: int, start: int, end: int) -> bool:
    step = (end - start - _PROBE_BYTES) // (2 * _PROBES)
    probes = [pread(fd, _PROBE_BYTES, start + step * (2 * i + 1)) for i in range(_PROBES)]
    votes = [ckptfs_accel.looks_numeric(probe) for probe in probes if not ckptfs_accel.is_zero(probe)]
    return 2 * sum(votes) >= len(votes) > 0


def _by_content(fd: int, holes: _Holes, position: int, end: int, guess: bool) -> Iterator[Piece]:
    while position < end:
        start, stop = holes.data_from(position)
        position = min(stop, end)
        if start >= position:
            return
        if guess or position - start > _MIN_CUT:
            yield from _cut_run(fd, start, position, guess)
        else:
            yield Piece(start, position - start, DType.BYTES, None, 0)


def _cut_run(fd: int, position: int, end: int, guess: bool) -> Iterator[Piece]:
    window = memoryview(b"")
    while position < end:
        if len(window) < min(_MAX_CUT, end - position):
            window = memoryview(pread(fd, min(4 * _MAX_CUT, end - position), position))
        size, dtype = min(_MAX_CUT, end - position), DType.BYTES
        if window:
            size = ckptfs_accel.cut_point(window[:_MAX_CUT])
            dtype = ckptfs_accel.guess_dtype(window[:size]) if guess else dtype
        yield Piece(position, size, dtype, None, 0)
        position, window = position + size, window[size:]
