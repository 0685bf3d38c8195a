"""Masters and copies whose chunks do not line up, or whose copy is in fp16.

These rest on a part of their base, which the payload names.
"""

import struct

from ckptfs.repository.codecs.base import ChunkCodec
from ckptfs_accel import Buffer, Codec, DecodeError, DType, Job, decode, narrow, widen

ROUNDED_PART, PAIR_PART = 65, 66
HEAD = struct.Struct("<BI")
"""The copy's type, and the element of the base with which this chunk begins."""


def rounded(masters: Buffer, dtype: DType, first: int, size: int) -> Buffer:
    """Return `size` bytes of a copy, as rounding would make them."""
    return narrow(memoryview(masters)[4 * first :][: 2 * size], dtype)


def pair_job(masters: Buffer, copy: Buffer, dtype: DType, first: int) -> Job:
    twin = _twin(copy, dtype, first, len(masters))
    return Job(masters, DType.F32, twin=twin) if dtype == DType.BF16 else Job(masters, DType.F32, base=twin)


def _twin(copy: Buffer, dtype: DType, first: int, size: int) -> Buffer:
    """Return the part of the copy that is the base. One in fp16 is not a master's top half, so widen it."""
    part = memoryview(copy)[2 * first :][: size // 2]
    return part if dtype == DType.BF16 else widen(part)


def _open(payload: Buffer, base: Buffer | None) -> tuple[Buffer, DType, int]:
    if len(payload) < HEAD.size or base is None:
        raise DecodeError("it is cut short, or its base is missing")
    dtype, first = HEAD.unpack_from(payload)
    if dtype not in (DType.BF16, DType.F16):
        raise DecodeError("its copy's type is unknown")
    return base, DType(dtype), first


def _decode_rounded(payload: Buffer, size: int, base: Buffer | None) -> Buffer:
    data = rounded(*_open(payload, base), size)
    if len(data) != size or len(payload) != HEAD.size:
        raise DecodeError("the base does not hold the fp32 form of this chunk")
    return data


def _decode_pair(payload: Buffer, size: int, base: Buffer | None) -> Buffer:
    copy, dtype, first = _open(payload, base)
    codec = Codec.PAIR if dtype == DType.BF16 else Codec.DELTA
    return decode(codec, memoryview(payload)[HEAD.size :], size, _twin(copy, dtype, first, size))


ROUNDED_CODEC = ChunkCodec(
    ROUNDED_PART, _decode_rounded, "pairing", has_base=True, chains_after=(Codec.DELTA,)
)
PAIR_CODEC = ChunkCodec(PAIR_PART, _decode_pair, "pairing", has_base=True, chains_after=(Codec.DELTA,))
