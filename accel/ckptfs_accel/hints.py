"""Cheap guesses about a chunk. A wrong one costs bytes, never correctness."""

import struct

from ckptfs_accel import _native, zstd
from ckptfs_accel.plan import INCOMPRESSIBLE, ZSTD_THRESHOLD
from ckptfs_accel.types import Buffer, Codec, DType

TWIN_ELEMENTS = 32
WIDER_THRESHOLD = 0.97  # a wider element must beat sampling noise
MIN_GUESS = 4096


def twin_key(head: Buffer, dtype: DType, size: int | None = None) -> bytes | None:
    """Return a key that an fp32 chunk shares with its bf16 copy (its twin), or None if it can have no twin.

    An fp16 chunk has a key that only its equals share. `head` is the chunk, or at least the first 128
    bytes of a chunk of `size` bytes.
    """
    if dtype not in (DType.F32, DType.BF16, DType.F16):
        return None
    count, rest = divmod(len(head) if size is None else size, dtype.width)
    taken = min(count, TWIN_ELEMENTS)
    if rest or not count or len(head) < taken * dtype.width:
        return None
    if dtype != DType.F32:
        return struct.pack("<Q", count) + bytes(head[: 2 * taken]) + b"h" * (dtype == DType.F16)
    masters = struct.unpack_from(f"<{taken}I", head)
    nearest_even = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF for bits in masters)
    return struct.pack(f"<Q{taken}H", count, *nearest_even)


def guess_dtype(data: Buffer) -> DType:
    """Guess the element width, as the one under which a sample of the data compresses best."""
    best = DType.BYTES
    if len(data) < MIN_GUESS:
        return best
    smallest = _native.estimate(data, best, Codec.PLANES, 0, None)
    for dtype in (DType.WORD16, DType.WORD32, DType.WORD64):
        # Only one alignment splits the exponent badly, so trying two is enough.
        size = min(_native.estimate(data, dtype, Codec.PLANES, lead, None) for lead in (0, 1))
        if size < WIDER_THRESHOLD * smallest:
            best, smallest = dtype, size
    return best


def looks_numeric(data: Buffer) -> bool:
    """Say whether data is like an array of numbers: not text or noise, and with few repeated strings."""
    if len(data) < MIN_GUESS or bytes(data[:MIN_GUESS]).isascii():
        return False
    dtype = guess_dtype(data)
    planes = min(
        _native.estimate(data, dtype, Codec.PLANES, lead, None) for lead in range(min(dtype.width, 2))
    )
    return planes < INCOMPRESSIBLE * len(data) and zstd.estimate(data) > ZSTD_THRESHOLD * planes
