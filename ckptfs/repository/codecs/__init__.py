"""The codecs in which a chunk may be stored, by the number that a pack's index gives.

To add one, write a module here with a `ChunkCodec` that has an unused number, and list it below. Reading,
verify, gc and the count of savings need nothing else. To write chunks with it, choose it in
ckptfs_accel/plan.py if it is native, or else in data/write/recipes.py. An older ckptfs takes a chunk of an
unknown codec for damage, so a new codec also needs a new feature (marker.WRITTEN).
"""

from ckptfs.repository.chunks import Chunk
from ckptfs.repository.codecs import frames, native, parts, rounded
from ckptfs.repository.codecs.base import ChunkCodec
from ckptfs_accel import Buffer, DecodeError, digest

CODECS: dict[int, ChunkCodec] = {
    codec.number: codec
    for codec in (
        native.RAW,
        native.ZSTD,
        native.PLANES,
        native.DELTA,
        native.PAIR,
        rounded.CODEC,
        parts.ROUNDED_CODEC,
        parts.PAIR_CODEC,
        frames.CODEC,
        frames.DELTA_CODEC,
    )
}
DELTAS = (native.DELTA.number, frames.FRAMES_DELTA)
"""The codecs whose base is a keyframe."""


def decode_chunk(chunk: Chunk, payload: Buffer, base: Buffer | None) -> Buffer:
    """Return a chunk's bytes, or raise DecodeError. The caller checks the hash."""
    if chunk.codec not in CODECS:
        raise DecodeError(f"unknown codec {chunk.codec}")
    return CODECS[chunk.codec].decode(payload, chunk.size, base)


def verified(chunk: Chunk, payload: Buffer, base: Buffer | None) -> Buffer | None:
    """Return a chunk's bytes, or None unless the payload decodes to bytes with the chunk's hash."""
    try:
        data = decode_chunk(chunk, payload, base)
    except DecodeError:
        return None
    return data if digest(data) == chunk.hash else None


def may_use_base(codec: int, base: Chunk) -> bool:
    """Say whether a chunk of this codec may have this base. The rule keeps chains within MAX_CHAIN."""
    return base.base is None or base.codec in CODECS[codec].chains_after
