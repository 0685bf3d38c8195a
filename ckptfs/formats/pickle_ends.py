"""Tell whether a file of pickles is cut short, by stepping over its opcodes without reading their data."""

import pickletools

from ckptfs.formats.base import Source, Torn, Unreadable
from ckptfs.formats.pickles import MAX_OPCODES

_ARGUMENTS = {opcode.code.encode("latin-1"): opcode.arg for opcode in pickletools.opcodes}
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_STOP = b"."
_FRAME = b"\x95"
_TWO_LINES = (b"c", b"i")  # GLOBAL and INST name a module and a class.
_BLOCK = 4096
_LONGEST_DIGEST = 64
_NO_END = "is cut short: its pickle has no end"


def check(source: Source) -> None:
    """Raise Torn if a pickle has no end. Other bytes may follow the last one, such as a checksum."""
    if source.take(source.size - 1, 1) == _STOP:
        return
    cursor, protocol = _Cursor(source), source.head(2)
    for _ in range(MAX_OPCODES):
        if (code := cursor.read(1)) == _FRAME:
            _skip_frame(cursor)
        elif code != _STOP:
            _skip_argument(cursor, code)
        elif source.size - cursor.position <= _LONGEST_DIGEST or cursor.read(2) != protocol:
            return
    raise Unreadable("its pickle is too long")


class _Cursor:
    def __init__(self, source: Source) -> None:
        self._source, self._block, self._start = source, b"", 0
        self.position = 0

    def read(self, length: int) -> bytes:
        at = self.position
        if at + length > self._source.size:
            raise Torn(_NO_END)
        if not self._start <= at <= self._start + len(self._block) - length:
            self._start, self._block = at, self._source.take(at, min(_BLOCK, self._source.size - at))
        self.position += length
        return self._block[at - self._start : self.position - self._start]

    def skip_line(self) -> None:
        while self.read(1) != b"\n":
            if (found := self._block.find(b"\n", self.position - self._start)) < 0:
                found = len(self._block)
            self.position = self._start + found


def _skip_frame(cursor: _Cursor) -> None:
    """Step over a frame's opcodes at once, unless its last byte may be the pickle's end."""
    length = int.from_bytes(cursor.read(8), "little")
    start, cursor.position = cursor.position, cursor.position + length - 1
    if cursor.read(1) == _STOP:
        cursor.position = start


def _skip_argument(cursor: _Cursor, code: bytes) -> None:
    if code not in _ARGUMENTS:
        raise Torn(_NO_END)
    if (argument := _ARGUMENTS[code]) is None:
        return
    if argument.n == pickletools.UP_TO_NEWLINE:
        for _ in range(2 if code in _TWO_LINES else 1):
            cursor.skip_line()
    elif width := _LENGTH_WIDTHS.get(argument.n):
        length = int.from_bytes(cursor.read(width), "little")
        cursor.position += length
    else:
        cursor.position += argument.n
