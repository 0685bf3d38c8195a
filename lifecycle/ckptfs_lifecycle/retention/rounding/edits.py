"""A file as it reads once stretches of its numbers are rounded. Nothing is written anywhere."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from ckptfs.formats.base import Source
from ckptfs_accel import DType
from ckptfs_lifecycle.retention.rounding.roles import Part

MANTISSA = {DType.F64: 52, DType.F32: 23, DType.F16: 10, DType.BF16: 7}
BLOCK = 4 << 20
_WIDEST = 8
_NO_CRC = bytes(4)
"""What torch records when it is told not to compute them."""


class Edit(NamedTuple):
    offset: int
    size: int
    dtype: DType
    bits: int
    """How many bits of each mantissa are kept."""

    @property
    def end(self) -> int:
        return self.offset + self.size


def round_in_place(data: memoryview, dtype: DType, bits: int) -> None:
    """Round to nearest even, which moves no number by more than one part in 2 ** (bits + 1).

    NaNs, infinities, subnormal numbers and numbers that would overflow stay as they are. So nothing becomes
    zero or infinite, and the count of NaNs does not change.
    """
    if (dropped := MANTISSA[dtype] - bits) <= 0:
        return
    values = np.frombuffer(data, f"<u{dtype.width}")
    word = values.dtype.type
    unsigned, smallest = word((1 << 8 * dtype.width - 1) - 1), word(1 << MANTISSA[dtype])
    infinity, sizes = unsigned & ~(smallest - word(1)), values & unsigned
    rounded = sizes + word((1 << dropped - 1) - 1) + (sizes >> word(dropped) & word(1))
    rounded &= ~word((1 << dropped) - 1)
    np.copyto(values, rounded | values & ~unsigned, where=(sizes >= smallest) & (rounded < infinity))


class Edited:
    """A file with edits, which must be in order and apart, and with new CRCs by offset."""

    def __init__(self, exact: Source, edits: Sequence[Edit], crcs: dict[int, bytes] | None = None) -> None:
        self.exact, self.edits, self._crcs = exact, edits, crcs or {}
        self._places = sorted(self._crcs)

    def read(self, offset: int, length: int) -> bytes:
        start, end = max(0, offset - _WIDEST), min(self.exact.size, offset + length + _WIDEST)
        data = self.applied(start, self.exact.take(start, max(0, end - start)) if start < end else b"")
        return bytes(memoryview(data)[offset - start :][:length])

    def applied(self, start: int, exact: bytes) -> bytearray:
        """Edit the bytes from this offset. A number or a CRC of which they have only a part stays."""
        data, end = bytearray(exact), start + len(exact)
        first = bisect_right(self.edits, start, key=lambda edit: edit.end)
        for edit in self.edits[first : bisect_left(self.edits, end, key=lambda edit: edit.offset)]:
            width = edit.dtype.width
            low = max(edit.offset, start + (edit.offset - start) % width)
            high = min(edit.end, end - (end - edit.offset) % width)
            if low < high:
                round_in_place(memoryview(data)[low - start : high - start], edit.dtype, edit.bits)
        for place in self._places[bisect_left(self._places, start) : bisect_right(self._places, end - 4)]:
            data[place - start : place - start + 4] = self._crcs[place]
        return data

    def changes(self) -> list[tuple[int, int]]:
        """Return the offset and size of every range that may differ from the exact file, in order."""
        return sorted([*(edit[:2] for edit in self.edits), *((place, 4) for place in self._places)])


def with_crcs(exact: Source, wanted: Sequence[tuple[Part, Sequence[Edit]]]) -> Edited:
    """Read the parts to work out their new CRCs, and leave out those that their edits would not change.

    A part that does not match its CRC is left out too, since a new one would hide that.
    """
    edits, crcs = list[Edit](), dict[int, bytes]()
    for part, own in wanted:
        old = new = 0
        changes, edited = False, Edited(exact, own)
        for offset, data in _blocks(exact, part):
            rounded = edited.applied(offset, data)
            old, new, changes = crc32(data, old), crc32(rounded, new), changes or rounded != data
            if changes and not part.crcs:
                break
        recorded = {place: exact.take(place, 4) for place in part.crcs}
        if changes and {*recorded.values()} <= {_NO_CRC, old.to_bytes(4, "little")}:
            edits += own
            crcs |= {place: new.to_bytes(4, "little") for place in recorded if recorded[place] != _NO_CRC}
    return Edited(exact, edits, crcs)


def _blocks(source: Source, part: Part) -> Iterator[tuple[int, bytes]]:
    end = part.offset + part.size
    return ((at, source.take(at, min(BLOCK, end - at))) for at in range(part.offset, end, BLOCK))
