"""A snapshot is a map from keys to records. Keys sort in the order in which records depend on each other."""

from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from ckptfs.model import Entry, Version
from ckptfs.repository.chunks import Extent
from ckptfs.repository.generation import Generation

PACK, VERSION, PATH, GENERATION = b"a", b"b", b"c", b"d"


class Content(NamedTuple):
    size: int
    extents: list[Extent]
    nans: int
    sha256: bytes | None


def pack_key(name: bytes) -> bytes:
    return PACK + name


def version_key(version: int) -> bytes:
    return VERSION + version.to_bytes(8)


def path_key(path: bytes) -> bytes:
    return PATH + path


def keys_below(path: bytes) -> tuple[bytes, bytes]:
    """The range of keys of all that is below a directory. "0" is the byte after "/"."""
    return (PATH + path + b"/", PATH + path + b"0") if path else (PATH + b"\0", GENERATION)


def generation_key(generation: int) -> bytes:
    return GENERATION + generation.to_bytes(8)


def number_of(key: bytes) -> int:
    return int.from_bytes(key[1:])


def _packed(value: object) -> bytes:
    packed: bytes = msgpack.packb(value)
    return packed


def encode_entry(entry: Entry) -> bytes:
    return _packed(entry)


def decode_entry(value: bytes) -> Entry:
    return Entry(*msgpack.unpackb(value))


def encode_version(version: Version, extents: Sequence[Extent]) -> bytes:
    """Each extent is kept as the gap before it and its size, which compress to almost nothing."""
    spans, end = [], 0
    for extent in extents:
        spans += [extent.offset - end, extent.size]
        end = extent.offset + extent.size
    return _packed([version.size, spans, b"".join(e.hash for e in extents), version.nans, version.sha256])


def decode_version(value: bytes) -> Content:
    size, spans, hashes, nans, sha256 = msgpack.unpackb(value)
    extents, end = [], 0
    for index, (gap, length) in enumerate(zip(spans[::2], spans[1::2], strict=True)):
        extents.append(Extent(end + gap, length, hashes[32 * index : 32 * index + 32]))
        end += gap + length
    if min(spans, default=0) < 0 or end > size or len(hashes) != 32 * len(extents):
        raise ValueError("its chunks do not fit the file")
    return Content(size, extents, nans, sha256)


def encode_generation(generation: Generation) -> bytes:
    return _packed(generation.row())


def decode_generation(key: bytes, value: bytes) -> Generation:
    return Generation.from_row(number_of(key), *msgpack.unpackb(value))


def versions_named(key: bytes, value: bytes | None) -> list[int]:
    """The versions that a record cannot do without."""
    if value is not None and key[:1] == PATH:
        return [version] if (version := decode_entry(value).version) else []
    if value is not None and key[:1] == GENERATION:
        return list(decode_generation(key, value).versions().values())
    return []
