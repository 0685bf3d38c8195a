"""Find, by content, the stretches of fp32 masters that 16-bit tensors are the rounded copies of.

ZeRO and Megatron lay masters end to end in flat buffers, in an order and with padding that no file states.
So each copy gives *anchors*: four elements, here and there. A buffer is rounded and searched for those, and
a hit is extended by bisection. The search goes on from the end of the match, so it reads little of a buffer.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptfs.formats import Tensor
from ckptfs.formats.chunker import ELEMENTS, SMALL_TENSOR
from ckptfs_accel import DType, narrow, same

Read = Callable[[Path, int, int], bytes]
"""Given a file, an offset and a length, return those bytes, or fewer if they cannot be read."""

ANCHORS = 64  # in a tensor, within the bounds on their spacing
MIN_SPACING, MAX_SPACING = 4096, ELEMENTS // 2
WINDOW = 16 << 10
PATIENCE = 16 * ELEMENTS
"""A file's search ends once so many elements in a row match nothing. A false hit counts as a window."""
_EDGE = 16  # elements that must agree for the bisection to go on
_CHECKS, _CHECKED = 8, 1024
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(eq=False, slots=True)
class Array:
    """A tensor in a local file."""

    file: Path
    tensor: Tensor
    anchors: NDArray[np.uint64] | None = field(default=None, repr=False)

    @property
    def count(self) -> int:
        return self.tensor.size // self.tensor.dtype.width

    @property
    def spacing(self) -> int:
        return min(max(self.count // ANCHORS, MIN_SPACING), MAX_SPACING)

    def take(self, read: Read, first: int, count: int) -> bytes:
        width = self.tensor.dtype.width
        return read(self.file, self.tensor.offset + first * width, min(count, self.count - first) * width)


class Stretch(NamedTuple):
    array: Array
    first: int


class Match(NamedTuple):
    master: Stretch
    copy: Stretch
    elements: int


def find_matches(read: Read, files: Sequence[Sequence[Array]], copies: Sequence[Array]) -> Iterator[Match]:
    """Yield the matches in each file's masters, in order. Of equal copies, the first is taken."""
    matched: set[Array] = set()
    for dtype in (DType.BF16, DType.F16):
        search = _Search(read, dtype, [copy for copy in copies if copy.tensor.dtype == dtype])
        for masters in files if search.counts else ():
            search.patience = PATIENCE
            for master in (master for master in masters if master not in matched):
                for match in search.through(master):
                    matched.add(master)
                    yield match


class _Search:
    def __init__(self, read: Read, dtype: DType, copies: Sequence[Array]) -> None:
        self._read, self._dtype, self._copies = read, dtype, copies
        self.counts = {copy.count for copy in copies}
        self.patience = PATIENCE
        self._anchors: _Anchors | None = None

    def through(self, master: Array) -> Iterator[Match]:
        """A master as long as some copy is not flat. If its copy is in bf16, their chunks' keys pair them."""
        whole = master.count in self.counts
        if whole and self._dtype == DType.BF16:
            return
        at = covered = 0
        reach = 2 * (master.spacing if whole else MAX_SPACING)
        while at < min(master.count, covered + reach) and (whole or self.patience > 0):
            if match := self._first_in_window(master, at, covered):
                at = covered = match.master.first + match.elements
                self.patience = PATIENCE
                if 4 * match.elements >= SMALL_TENSOR:
                    yield match
            else:
                at += WINDOW
                self.patience -= 0 if whole else WINDOW

    def _first_in_window(self, master: Array, at: int, covered: int) -> Match | None:
        self._anchors = self._anchors or _Anchors(self._read, self._copies)
        rounded = narrow(master.take(self._read, at, WINDOW + 3), self._dtype)
        keys = np.ndarray(max(0, len(rounded) // 2 - 3), "<u8", rounded, strides=(2,))
        for tries, (hit, copy) in enumerate(self._anchors.among(keys)):
            if match := self._extended(Stretch(master, at + hit), copy, covered):
                return match
            self.patience -= WINDOW
            if tries >= _CHECKS:
                break
        return None

    def _extended(self, master: Stretch, copy: Stretch, covered: int) -> Match | None:
        def agree(start: int, count: int) -> bool:
            rounded = narrow(master.array.take(self._read, master.first + start, count), self._dtype)
            found = copy.array.take(self._read, copy.first + start, count)
            return len(found) == 2 * count and same(rounded, found)

        before = min(master.first - covered, copy.first)
        after = min(master.array.count - master.first, copy.array.count - copy.first)
        if after < _EDGE or not agree(0, _EDGE):
            return None
        end = _EDGE + _furthest(after - _EDGE, lambda distance: agree(distance, _EDGE))
        start = -_furthest(before, lambda distance: agree(-distance, _EDGE))
        # An earlier save's copy agrees in most places too.
        checked = min(_CHECKED, end - start)
        places = {start + (end - start - checked) * i // (_CHECKS - 1) for i in range(_CHECKS)}
        if not all(agree(place, checked) for place in places):
            return None
        sides = [Stretch(side.array, side.first + start) for side in (master, copy)]
        return Match(sides[0], sides[1], end - start)


def _furthest(most: int, holds: Callable[[int], bool]) -> int:
    """Return the greatest distance up to `most` at which something holds that holds at 0."""
    return most if holds(most) else bisect_left(range(1, most), True, key=lambda each: not holds(each))


class _Anchors:
    """Anchors by their bits, behind a filter that most other values fail."""

    def __init__(self, read: Read, copies: Sequence[Array]) -> None:
        parts = [_anchors_of(read, copy) for copy in copies]
        self._copies, self._starts = copies, np.cumsum([0, *map(len, parts)])
        self._keys, self._numbers = np.unique(np.concatenate(parts), return_index=True)
        bits = min(len(self._keys).bit_length() + 8, 24)
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._filter[self._keys[self._keys > 0] * _MIXER >> self._shift] = True

    def among(self, keys: NDArray[np.uint64]) -> Iterator[tuple[int, Stretch]]:
        """Yield the position of each key that is an anchor, with that anchor's place."""
        hits = np.flatnonzero(self._filter[(keys * _MIXER >> self._shift).view(np.int64)] & (keys > 0))
        ranks = np.searchsorted(self._keys, keys[hits]).clip(max=len(self._keys) - 1)
        found = self._keys[ranks] == keys[hits]
        for hit, number in zip(hits[found], self._numbers[ranks[found]], strict=True):
            which = int(np.searchsorted(self._starts, number, "right")) - 1
            copy = self._copies[which]
            yield int(hit), Stretch(copy, int(number - self._starts[which]) * copy.spacing)


def _anchors_of(read: Read, copy: Array) -> NDArray[np.uint64]:
    """Return a copy's anchors, with 0 for those that repeat an element and so could be found anywhere."""
    if copy.anchors is None:
        data = b"".join(copy.take(read, at, 4).ljust(8, b"\0") for at in range(0, copy.count, copy.spacing))
        elements = np.frombuffer(data, "<u2").reshape(-1, 4)
        varied = (elements[:, :-1] != elements[:, 1:]).all(axis=1)
        copy.anchors = np.where(varied, np.frombuffer(data, "<u8"), 0)
    return copy.anchors
