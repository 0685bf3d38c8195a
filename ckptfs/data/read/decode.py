"""From a payload back to a chunk's bytes."""

from ckptfs.remote.base import Buffer
from ckptfs.repository.chunks import ROUNDED, Chunk
from ckptfs_accel import Codec, DecodeError, decode, digest


def decode_chunk(chunk: Chunk, payload: Buffer, base: Buffer | None) -> Buffer:
    """Raises DecodeError. The caller checks the hash."""
    if chunk.codec == ROUNDED:
        if base is None or len(base) != 2 * chunk.size or chunk.size % 2:
            raise DecodeError("the base is not the fp32 form of this chunk")
        return round_to_bf16(base)
    try:
        codec = Codec(chunk.codec)
    except ValueError:
        raise DecodeError(f"unknown codec {chunk.codec}") from None
    return decode(codec, payload, chunk.size, base)


def verified(chunk: Chunk, payload: Buffer, base: Buffer | None) -> Buffer | None:
    """The chunk's bytes, or None unless the payload decodes to its hash."""
    try:
        data = decode_chunk(chunk, payload, base)
    except DecodeError:
        return None
    return data if digest(data) == chunk.hash else None


def round_to_bf16(master: Buffer) -> bytes:
    """Round each element's bits to the nearest multiple of 2**16, ties to even, and keep the high half."""
    import numpy as np  # Slow to import, and rarely needed.

    bits = np.frombuffer(master, "<u4")
    rounded: bytes = ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype("<u2").tobytes()
    return rounded
