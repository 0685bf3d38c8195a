"""A run of zstd blocks, stored as its skeleton and its content. The content is coded like any tensor's."""

import struct

from ckptfs.repository.codecs.base import ChunkCodec
from ckptfs_accel import Buffer, Codec, DecodeError, Encoded, decode, frames
from ckptfs_accel.frames import Expanded, Start

FRAMES, FRAMES_DELTA = 67, 68
_HEAD = struct.Struct("<BIIHH")


def _first(start: Start) -> int:
    """Return where the coded content begins: at a whole element of any width."""
    return start.skew // 8 * 8


def content_of(expanded: Expanded, start: Start) -> Buffer:
    return memoryview(expanded.content)[_first(start) :]


def base_for(start: Start, size: int, base: Buffer, base_start: Start) -> Buffer:
    """Return the `size` bytes of another run's content that line up with this one's, or zeros in a gap."""
    found = memoryview(frames.expand(base, base_start).content)[_first(start) :][:size]
    return found if len(found) == size else bytes(found).ljust(size, b"\0")


def payload_of(expanded: Expanded, start: Start, content: Encoded, base_start: Start | None) -> bytes:
    own, other = start.encode(), base_start.encode() if base_start else b""
    size = len(expanded.content) - _first(start)
    head = _HEAD.pack(content.codec, size, len(expanded.skeleton), len(own), len(other))
    return b"".join((head, expanded.skeleton, own, other, content.payload))


def _decode(payload: Buffer, size: int, base: Buffer | None) -> Buffer:
    if len(payload) < _HEAD.size:
        raise DecodeError("it is cut short")
    codec, content_size, *lengths = _HEAD.unpack_from(payload)
    rest, parts = memoryview(payload)[_HEAD.size :], []
    for length in lengths:
        parts.append(rest[:length])
        rest = rest[length:]
    skeleton, start, base_start = parts[0], Start.decode(parts[1]), Start.decode(parts[2])
    if content_size > frames.MAX_CONTENT:
        raise DecodeError("its content is too large")
    if codec == Codec.DELTA and base is not None:
        base = base_for(start, content_size, base, base_start)
    content = memoryview(decode(codec, rest, content_size, base))
    return frames.rebuild(skeleton, start.state, content[start.skew - _first(start) :], size)


CODEC = ChunkCodec(FRAMES, _decode, "planes")
DELTA_CODEC = ChunkCodec(FRAMES_DELTA, _decode, "delta", has_base=True)
