"""A bf16 chunk that equals its fp32 base, rounded. It needs no payload."""

from ckptfs.repository.codecs.base import ChunkCodec
from ckptfs_accel import Buffer, Codec, DecodeError, DType, narrow

ROUNDED = 64


def _decode(_payload: Buffer, size: int, base: Buffer | None) -> Buffer:
    if base is None or len(base) != 2 * size or size % 2:
        raise DecodeError("the base is not the fp32 form of this chunk")
    return narrow(base, DType.BF16)


CODEC = ChunkCodec(ROUNDED, _decode, "pairing", has_base=True, chains_after=(Codec.DELTA,))
