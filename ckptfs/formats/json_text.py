"""JSON in bounded memory.

Parsed whole, `[],[],...` takes 25 times its size. So the standard parser gets a window at a time, and a
list or object that does not fit into one is handed out entry by entry.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ckptfs.formats.base import MAX_INDEX, Source, Torn, Unreadable, contained

WINDOW = 256 << 10
"""A value of up to this many characters is always parsed whole."""
MAX_PARTS = 1_000_000
"""The most entries in lists and objects that are too large for one window."""
_MAX_DEPTH = 8
_DENSEST = 4
"""Real files have more than this many characters for each bracket and comma, which are what takes time."""
_GARBLED = "is cut short or is not JSON"
_SPACE = re.compile(r"[ \t\n\r]*")
_INSIDE_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)

Entries = Iterator[tuple[str | None, object]]
"""The keys and values of an object, or the values of a list with no keys."""


def entries(value: object) -> Entries:
    """Look into a value from `read`. A large one can be read once, and only before the value that follows."""
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, list):
        return ((None, each) for each in value)
    return value if isinstance(value, Iterator) else iter(())


def read(source: Source, offset: int, length: int) -> Entries:
    """Yield the entries of the outermost value. A string that is too long comes as None."""
    source.require(offset + length)
    if length > MAX_INDEX:
        raise Unreadable("its JSON is too large")
    with contained():
        parser = _Parser(source, offset, offset + length)
        yield from entries(parser.value(0))
        if parser.peek():
            raise Torn(_GARBLED)


class _Parser:
    def __init__(self, source: Source, offset: int, end: int) -> None:
        self._source, self._offset, self._end = source, offset, end
        encoding = json.detect_encoding(source.take(offset, min(4, end - offset)))
        self._decode = codecs.getincrementaldecoder(encoding)("surrogatepass").decode
        self._parse = json.JSONDecoder().raw_decode
        self._text, self._at = "", 0
        self._parts, self._marks_left = 0, WINDOW if end - offset <= WINDOW else WINDOW // _DENSEST

    def _fill(self) -> None:
        while len(self._text) - self._at <= WINDOW and self._offset < self._end:
            data = self._source.take(self._offset, min(WINDOW, self._end - self._offset))
            self._offset += len(data)
            self._marks_left += len(data) // _DENSEST - sum(map(data.count, b"[{,"))
            if self._marks_left < 0:
                raise Unreadable("its JSON has too many values")
            try:
                more = self._decode(data, self._offset == self._end)
            except UnicodeError as error:
                raise Torn(_GARBLED) from error
            self._text, self._at = self._text[self._at :] + more, 0

    def _skip(self, pattern: re.Pattern[str]) -> str:
        """Pass what matches, over any number of windows. Return the next character, if there is one."""
        while True:
            self._fill()
            match = pattern.match(self._text, self._at)
            assert match is not None
            self._at = match.end()
            if len(self._text) - self._at > WINDOW or self._offset == self._end:
                return self._text[self._at : self._at + 1]

    def peek(self) -> str:
        return self._skip(_SPACE)

    def _pass(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            raise Torn(_GARBLED)
        self._at += 1
        return found

    def value(self, depth: int) -> object:
        first = self.peek()
        with suppress(json.JSONDecodeError):
            value, end = self._parse(self._text, self._at)
            if end - self._at > WINDOW // 2 and isinstance(value, float):
                raise Unreadable("a number is too long")  # It may go on in the next window.
            self._at = end
            return value
        if self._offset == self._end or first not in '[{"':
            raise Torn(_GARBLED)
        self._at += 1
        if first == '"':
            self._skip(_INSIDE_STRING)
            self._pass('"')
            return None
        if depth >= _MAX_DEPTH:
            raise Unreadable("its JSON is nested too deeply")
        return self._entries("]" if first == "[" else "}", depth + 1)

    def _entries(self, closing: str, depth: int) -> Entries:
        with contained():
            is_over = self.peek() == closing and self._pass(closing) == closing
            while not is_over:
                self._parts += 1
                if self._parts > MAX_PARTS:
                    raise Unreadable("its JSON has too many values")
                key = self._key() if closing == "}" else None
                yield key, (value := self.value(depth))
                if isinstance(value, Iterator):
                    for _ in value:  # What the caller has left unread.
                        pass
                is_over = self._pass("," + closing) == closing

    def _key(self) -> str:
        if self.peek() != '"':
            raise Torn(_GARBLED)
        if not isinstance(key := self.value(0), str):
            raise Unreadable("a key is too long")
        self._pass(":")
        return key
