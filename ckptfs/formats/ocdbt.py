"""Which files a TensorStore OCDBT database, as Orbax writes, needs for its newest version, and why.

The data files have random names, so only its B-tree can tell what is in one, or that one is missing.
The format is at https://google.github.io/tensorstore/kvstore/ocdbt/index.html.
Each table is stored column by column.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import zstandard

from ckptfs.formats.base import MAX_ENTRIES, MAX_INDEX, Source, Torn, Unreadable, callers_errors, contained

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_NO_ROOT = (1 << 64) - 1
_MAX_PATH = 4096
_MAX_CELLS = 4_000_000
"""The most numbers in all tables. A path counts as one for every 8 characters."""


class _File(NamedTuple):
    path: str
    base: str  # what the paths in this file's nodes are relative to


class _Range(NamedTuple):
    file: _File
    offset: int
    length: int


class Value(NamedTuple):
    path: str
    offset: int
    length: int
    inline: bytes | None
    """A small value is inside a node, which is in that file."""


class _Cursor:
    def __init__(self, data: bytes, cells: int) -> None:
        self.data, self._at = data, 0
        self.cells = cells
        """How many more numbers may be read."""

    def _spend(self, cells: int) -> None:
        self.cells -= cells
        if self.cells < 0:
            raise Unreadable("its tree is too large")

    def take(self, length: int) -> bytes:
        self._at += length
        if self._at > len(self.data):
            raise Unreadable("a table is cut short")
        return self.data[self._at - length : self._at]

    def number(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Unreadable("a number is too long")

    def column(self, count: int) -> list[int]:
        if count > MAX_ENTRIES:
            raise Unreadable("a table is too long")
        self._spend(count)
        return [self.number() for _ in range(count)]

    def files(self, base: str) -> list[_File]:
        count = self.number()
        shared = [0, *self.column(count - 1)]
        found, path = [], b""
        for keep, more, base_length in zip(shared, self.column(count), self.column(count), strict=False):
            path = path[:keep] + self.take(more)
            if len(path) > _MAX_PATH:
                raise Unreadable("a path is too long")
            self._spend((len(base) + len(path)) // 8)
            text = path.decode("latin-1")
            found.append(_File(base + text, base + text[:base_length]))
        return found

    def keys(self, prefix: bytes, shared: list[int], lengths: list[int]) -> list[bytes]:
        found, key = [], b""
        for keep, more in zip(shared, lengths, strict=False):
            key = key[:keep] + self.take(more)
            self._spend((len(prefix) + len(key)) // 8)
            found.append(prefix + key)
        return found

    def ranges(self, files: list[_File], count: int, lengths: list[int] | None = None) -> list[_Range]:
        ids, offsets = self.column(count), self.column(count)
        if any(one >= len(files) for one in ids):
            raise Unreadable("a table names an unknown file")
        return list(map(_Range, (files[one] for one in ids), offsets, lengths or self.column(count)))


@contained()
def needed_sizes(open_file: Callable[[str], Source]) -> dict[str, int]:
    """Return the least size of each file that holds values. `open_file` takes a path in the database."""
    sizes: dict[str, int] = {}
    for _, value in _walk(open_file, named=False):
        sizes[value.path] = max(sizes.get(value.path, 0), value.offset + value.length)
        if len(sizes) > MAX_ENTRIES:
            raise Unreadable("its tree is too large")
    return sizes


@contained()
def values(open_file: Callable[[str], Source]) -> list[tuple[str, Value]]:
    """Return every key, with where its value is."""
    found = list(islice(_walk(open_file, named=True), MAX_ENTRIES + 1))
    if len(found) > MAX_ENTRIES:
        raise Unreadable("its tree is too large")
    return found


def _walk(open_file: Callable[[str], Source], *, named: bool) -> Iterator[tuple[str, Value]]:
    """Unless `named`, the keys are empty and inline values are left out."""
    open_file = callers_errors()(open_file)
    manifest = open_file(MANIFEST)
    node = _Cursor(_body(manifest.take(0, manifest.size), _MANIFEST_MAGIC), _MAX_CELLS)
    pending = [(b"", root) for root in _root(node)]
    budget = 4 * MAX_INDEX
    while pending:
        prefix, (file, offset, length) = pending.pop()
        node = _Cursor(_body(open_file(file.path).take(offset, length), _NODE_MAGIC), node.cells)
        budget -= len(node.data) + 4096  # also ends a cycle
        if budget < 0 or len(pending) > MAX_ENTRIES:
            raise Unreadable("its tree is too large")
        height, files, count = node.take(1)[0], node.files(file.base), node.number()
        shared, lengths = [0, *node.column(count - 1)], node.column(count)
        common = node.column(count) if height else []  # how much of a key all those below it begin with
        if named:
            keys = node.keys(prefix, shared, lengths)
        else:
            node.take(sum(lengths))
            keys = [b""] * count
        if height:
            prefixes = (key[: len(prefix) + more] for key, more in zip(keys, common, strict=True))
            pending += zip(prefixes, node.ranges(files, count), strict=True)
        else:
            yield from _leaf(node, file, files, keys, named)


def _body(data: bytes, magic: bytes) -> bytes:
    if any(data[:4]) and not magic.startswith(data[:4]):
        raise Unreadable("it is not OCDBT")
    if len(data) < 18 or int.from_bytes(data[4:12], "little") != len(data):
        raise Torn("is cut short")
    version, compression, body = data[12], data[13], data[14:-4]
    if version or compression > 1:
        raise Unreadable("it is of an unknown version")
    if not compression:
        return body
    try:
        stream = zstandard.ZstdDecompressor().stream_reader(body)
        parts = [stream.read(1 << 20)]
        while parts[-1] and len(parts) <= MAX_INDEX >> 20:
            parts.append(stream.read(1 << 20))
    except zstandard.ZstdError as error:
        if "memory" in str(error):  # The library has one class for all errors.
            raise Unreadable("it takes too much memory to expand") from error
        raise Torn("is garbled") from error
    return b"".join(parts)


def _root(manifest: _Cursor) -> list[_Range]:
    manifest.take(16)  # the database's id
    if manifest.number():
        raise Unreadable("its versions are in numbered manifests")
    manifest.column(2)  # size limits
    manifest.take(1)  # arity of the version tree
    if manifest.number():
        manifest.take(4)  # compression level
    files = manifest.files("")
    count = manifest.number()
    manifest.column(count)  # generations
    manifest.take(count)  # heights
    return [root for root in manifest.ranges(files, count)[-1:] if root.length not in (0, _NO_ROOT)]


def _leaf(
    node: _Cursor, own: _File, files: list[_File], keys: list[bytes], inline: bool
) -> Iterator[tuple[str, Value]]:
    entries = list(zip(keys, node.column(len(keys)), node.take(len(keys)), strict=True))
    lengths = [length for _, length, apart in entries if apart]
    places = iter(node.ranges(files, len(lengths), lengths))
    for key, length, apart in entries:
        if apart:
            place = next(places)
            yield key.decode(errors="replace"), Value(place.file.path, place.offset, length, None)
        elif inline:
            yield key.decode(errors="replace"), Value(own.path, 0, length, node.take(length))
