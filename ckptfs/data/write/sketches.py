"""Choose a chunk's keyframe and twin without reading either.

Paths cannot tell which earlier tensor is this one's past: `step-200/rank1.pt` is as like `step-200/rank0.pt`
as it is like `step-100/rank1.pt`, and a temporary name is like nothing. Content can. The catalog keeps a
sketch of each keyframe, a few elements from fixed places, and the nearest sketch wins.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ckptfs.formats import Piece
from ckptfs_accel import DELTA_THRESHOLD, Buffer, DType, digest, twin_key

SKETCH_BYTES = 128
TIE_BITS = 0.4  # Within this of the nearest, a newer keyframe is as likely to be the better one.
CODING_BITS = 2.0  # What a difference costs besides its magnitude: its sign and its length.


def slot_of(piece: Piece, family: bytes = b"") -> int | None:
    """A number that the same part of the same tensor has in every checkpoint."""
    if piece.tensor is None or piece.content % piece.sampled_as.width:
        return None
    name = piece.tensor.encode(errors="backslashreplace")
    kind = piece.sampled_as | 0x80 * bool(piece.run)
    return _number(struct.pack("<BQQ", kind, piece.content, piece.index) + name + family)


def sketch_of(data: Buffer, dtype: DType) -> bytes:
    elements = np.frombuffer(data, f"<u{dtype.width}")
    return elements[_positions(len(elements))[: SKETCH_BYTES // dtype.width]].tobytes()


def sampled_elements(count: int, taken: int) -> list[int]:
    """Return the elements of a chunk with which its sketch begins."""
    return [int(position) for position in _positions(count)[:taken]]


def twin_of(sketch: bytes, dtype: DType, size: int) -> int | None:
    """Taken from all over the chunk, since its start may be a row that never changes."""
    key = twin_key(sketch, dtype, size)
    return None if key is None else _number(key)


def nearest(sketch: bytes, candidates: Sequence[bytes], dtype: DType) -> tuple[int, float]:
    """Pick among sketches, newest first. Return its position, and a delta's likely bits an element."""
    kind = f"<i{dtype.width}"
    others = np.frombuffer(b"".join(candidates), kind).reshape(len(candidates), -1)
    distances = np.abs((others - np.frombuffer(sketch, kind)).astype(np.float64))
    bits = (np.log2(distances + 1) + CODING_BITS * (distances > 0)).sum(axis=1) / others.shape[1]
    chosen = int((bits <= bits.min() + TIE_BITS).argmax())
    return chosen, float(bits[chosen])


def delta_limit(keyframe: int, deltas: Sequence[int]) -> float:
    """The share of its standalone size under which one more delta pays, given the stored lengths so far.

    Deltas grow as training moves away from the keyframe. Once the next one would cost more than the mean
    of the keyframe and its deltas, starting afresh is cheaper in the long run.
    """
    return min(DELTA_THRESHOLD, (keyframe + sum(deltas)) / (1 + len(deltas)) / max(keyframe, 1))


@lru_cache(maxsize=256)
def _positions(count: int) -> NDArray[np.int64]:
    """Multiples of the golden ratio: any prefix is spread evenly, and falls in step with no row length."""
    return (np.arange(1, SKETCH_BYTES + 1, dtype=np.int64) * 2654435769 & 0xFFFFFFFF) * count >> 32


def _number(data: bytes) -> int:
    return int.from_bytes(digest(data)[:8], "little") >> 1
