"""Count the NaNs of tensors that are too small to have chunks of their own."""

from collections.abc import Iterable
from contextlib import suppress

from ckptfs.formats.base import ReadAt, Source, Tensor
from ckptfs.formats.chunker import SMALL_TENSOR, runs
from ckptfs_accel import DecodeError, count_nans, frames

_MAX_INLINE = 16 << 30
"""The most bytes that are expanded from one file's index."""


def small_nans(read: ReadAt, tensors: Iterable[Tensor]) -> int:
    return sum(_nans(read, tensor) for tensor in tensors if tensor.content < SMALL_TENSOR)


def inline_nans(values: Iterable[tuple[Tensor, bytes]]) -> int:
    """Count the NaNs of values inside an index. A tensor of only NaNs compresses small enough to be one."""
    nans, left = 0, _MAX_INLINE
    for tensor, data in values:
        if (left := left - tensor.content) < 0:
            break
        nans += _nans(Source.of(data).read, tensor)
    return nans


def _nans(read: ReadAt, tensor: Tensor) -> int:
    """Count NaNs, but not in a lone number: that is a step or a metric, and a metric may well be NaN."""
    dtype, nans = tensor.dtype, 0
    if not dtype.is_float or tensor.content <= dtype.width:
        return 0
    if not tensor.unpacked:
        return count_nans(read(tensor.offset, tensor.size), dtype)
    with suppress(DecodeError):
        for offset, size, _, run in runs(read, tensor):
            nans += count_nans(frames.expand(read(offset, size), run.start).content, dtype)
    return nans
