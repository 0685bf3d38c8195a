"""Move cuts at fixed offsets along with bytes that have shifted since an earlier save.

A header or a history of losses that grows moves all that follows it, and frozen weights would then be stored
again with every save. The sketch of the earlier chunk in the same slot shows where its bytes are now.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import numpy as np

from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.write.sketches import SKETCH_BYTES, sampled_elements, slot_of
from ckptfs.formats import Piece
from ckptfs.formats.base import pread
from ckptfs.formats.chunker import FIXED_STRIDE

MAX_SHIFT = FIXED_STRIDE // 4
EVERY = 4  # One piece in so many is looked for.
CANDIDATES = 32
_MIN_VARIETY = 16  # A sketch with fewer different bytes could be found anywhere.


def realigned(index: PackingIndex, fd: int, cut: Iterable[Piece]) -> Iterator[Piece]:
    for stretch, group in groupby(cut, key=lambda piece: piece.guessed and piece.tensor):
        if not stretch:
            yield from group
            continue
        pieces = list(group)
        # If the last piece's slot is known, an earlier stretch had this very length.
        fixed = len(pieces) <= pieces[-1].index or _sketches(index, pieces[-1])
        yield from pieces if fixed else _shifted(index, fd, pieces)


def _shifted(index: PackingIndex, fd: int, pieces: Sequence[Piece]) -> Iterator[Piece]:
    start, end, number = pieces[0].offset, pieces[-1].offset + pieces[-1].size, 0
    while start < end:
        stop = start + FIXED_STRIDE
        if number % EVERY == 0 and stop < end:
            following = pieces[0]._replace(index=number + 1)
            if sketches := _sketches(index, following):
                window = pread(fd, FIXED_STRIDE + 2 * MAX_SHIFT, stop - MAX_SHIFT)
                stop += find_shift(window, sketches)
        yield pieces[min(number, len(pieces) - 1)]._replace(
            offset=start, size=min(stop, end) - start, index=number
        )
        start, number = stop, number + 1


def _sketches(index: PackingIndex, piece: Piece) -> list[bytes]:
    slot = slot_of(piece)
    return (
        [] if slot is None else [sketch for _, sketch in index.sketches([slot], CANDIDATES)[slot] if sketch]
    )


def find_shift(window: bytes, sketches: Iterable[bytes]) -> int:
    """Return how far from `MAX_SHIFT` in the window a sketched chunk lies, or 0 if none is there."""
    data, room = np.frombuffer(window, np.uint8), max(0, len(window) - FIXED_STRIDE + 1)
    first, second, *others = sampled_elements(FIXED_STRIDE, SKETCH_BYTES)
    shifts = []
    for sketch in (sketch for sketch in sketches if len(set(sketch)) >= _MIN_VARIETY):
        starts = np.flatnonzero((data[first:][:room] == sketch[0]) & (data[second:][:room] == sketch[1]))
        for position, byte in zip(others, sketch[2:], strict=False):
            if not len(starts := starts[data[starts + position] == byte]):
                break
        shifts += [int(start) - MAX_SHIFT for start in starts[:1]]
    return min(shifts, key=abs, default=0)
