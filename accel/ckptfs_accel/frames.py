"""Runs of zstd blocks: their content, and their exact bytes again from that content.

Compressing again would not do, since only one version of one compressor gives the same bytes. Instead a run's
*skeleton* is kept, which is everything but its literals, and the literals are taken from the content.

A run is expanded without the blocks before it, so it can be stored and used as a base on its own. What it
copies from those blocks reads as zeros.
"""

from typing import NamedTuple

from ckptfs_accel import _native
from ckptfs_accel.types import Buffer, DecodeError

MAX_BLOCK = 128 << 10
MAX_STRIDE = 2 << 20
MAX_CONTENT = MAX_STRIDE + MAX_BLOCK


class Start(NamedTuple):
    """What must be known about a run besides its bytes."""

    skew: int = 0
    """How far its content starts past a multiple of the stride. Blocks need not end on one."""
    state: bytes = b""
    """The tables and offsets that it inherits. It is empty before a frame."""

    def encode(self) -> bytes:
        return self.skew.to_bytes(4, "little") + self.state

    @classmethod
    def decode(cls, data: Buffer) -> "Start":
        return cls(int.from_bytes(data[:4], "little"), bytes(data[4:]))


class Expanded(NamedTuple):
    content: Buffer
    """It begins with `skew` zeros, and so lines up with the same part of another save."""
    skeleton: bytes


def scan(blocks: Buffer, start: Start, stride: int) -> tuple[int, int, Start]:
    """Measure the run that reaches the next multiple of `stride`, or as much of it as is there and sound.

    Return its size, that of its content, and the start of the next run.
    """
    wanted = stride - start.skew
    size, content, state = _native.scan_run(blocks, start.state, wanted, wanted + MAX_BLOCK)
    return size, content, Start((start.skew + content) % stride, state)


def expand(blocks: Buffer, start: Start) -> Expanded:
    if start.skew > MAX_STRIDE:
        raise DecodeError("its zstd blocks are out of place")
    try:
        return Expanded(*_native.expand_run(blocks, start.state, start.skew, MAX_CONTENT - start.skew))
    except ValueError as error:
        raise DecodeError(str(error)) from error


def rebuild(skeleton: Buffer, state: bytes, content: Buffer, size: int) -> Buffer:
    """Return the `size` bytes of a run, given its content without the zeros before it."""
    try:
        return _native.rebuild_run(skeleton, state, content, size)
    except ValueError as error:
        raise DecodeError(str(error)) from error
