"""Cut a file into the pieces that become chunks.

A tensor is cut from its own start into equal numbers of elements, so that it lines up with its earlier
self, with its copy in another precision and with the same tensor in another container. Everything else
is cut where its content says, so that an insertion moves no other cut.
"""

import errno
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ckptfs_accel
from ckptfs.formats.base import Tensor
from ckptfs.formats.detect import find_tensors
from ckptfs_accel import DType

ELEMENTS = 512 << 10
MAX_PIECE = 4 << 20
SMALL_TENSOR = 16 << 10
_MIN_CUT = 64 << 10
_MAX_CUT = 2 << 20


class Piece(NamedTuple):
    offset: int
    size: int
    dtype: DType
    tensor: str | None
    index: int  # type: ignore[assignment]  # which piece of that tensor; hides tuple.index


def tensors_in(fd: int, size: int) -> list[Tensor]:
    return find_tensors(lambda offset, length: os.pread(fd, length, offset), size)


def pieces(fd: int, size: int, tensors: Sequence[Tensor] | None = None) -> Iterator[Piece]:
    """Yield ascending, disjoint pieces that cover all of the first `size` bytes but holes.

    What a truncation took away is not a hole: it gets pieces, and reading them comes up short.
    This moves the descriptor's file position. Give `tensors` if they have been found already.
    """
    tensors = tensors_in(fd, size) if tensors is None else tensors
    holes = _Holes(fd, size)
    position = 0
    for tensor in tensors:
        if tensor.size >= SMALL_TENSOR:
            yield from _by_content(fd, holes, position, tensor.offset, parsed=True)
            yield from _by_elements(holes, tensor)
            position = tensor.offset + tensor.size
    yield from _by_content(fd, holes, position, size, parsed=bool(tensors))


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


def _by_content(fd: int, holes: _Holes, position: int, end: int, parsed: bool) -> Iterator[Piece]:
    # Between tensors lie headers and small tensors of mixed types. Only a long stretch is worth a guess.
    guess = not parsed or end - position > MAX_PIECE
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
            window = memoryview(os.pread(fd, min(4 * _MAX_CUT, end - position), position))
        size, dtype = min(_MAX_CUT, end - position), DType.BYTES
        if window:
            size = ckptfs_accel.cut_point(window[:_MAX_CUT])
            dtype = ckptfs_accel.guess_dtype(window[:size]) if guess else dtype
        yield Piece(position, size, dtype, None, 0)
        position, window = position + size, window[size:]
