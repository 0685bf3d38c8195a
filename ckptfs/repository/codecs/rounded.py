"""A bf16 chunk that equals its fp32 base, rounded. It needs no payload."""

from ckptfs.repository.codecs.base import ChunkCodec
from ckptfs_accel import Buffer, Codec, DecodeError

ROUNDED = 64


def round_to_bf16(master: Buffer) -> bytes:
    """Round each element's bits to the nearest multiple of 2**16, ties to even, and keep the high half."""
    import numpy as np  # Slow to import, and rarely needed.

    bits = np.frombuffer(master, "<u4")
    rounded: bytes = ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype("<u2").tobytes()
    return rounded


def _decode(_payload: Buffer, size: int, base: Buffer | None) -> Buffer:
    if base is None or len(base) != 2 * size or size % 2:
        raise DecodeError("the base is not the fp32 form of this chunk")
    return round_to_bf16(base)


CODEC = ChunkCodec(ROUNDED, _decode, "pairing", has_base=True, chains_after=(Codec.DELTA,))
