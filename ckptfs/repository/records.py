"""The records of a snapshot: their keys, and their conversion to and from the types in schema.py.

A snapshot is a map from keys to records. Keys sort so that a record comes after those that it depends on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from blake3 import blake3
from msgspec import msgpack
from msgspec.structs import asdict

from ckptfs.model import Entry, Version
from ckptfs.repository import schema
from ckptfs.repository.chunks import Extent
from ckptfs.repository.generation import Generation

PACK, VERSION, PATH, GENERATION = b"a", b"b", b"c", b"d"
EVIDENCE = b"f"
"""A generation's evidence has a record of its own, which version 0.1.0 carries along without reading it."""
HEAD = b"B"
"""Takes the place of a VERSION record whose extents have moved to the index."""
EXTENTS = b"x"
"""A list of extents under its digest. Only a part of the index has these."""


class Content(NamedTuple):
    size: int
    extents: list[Extent]
    nans: int
    sha256: bytes | None
    parts: Sequence[int] = ()
    """The parts of the index in which to look for its chunks first."""

    @property
    def digest(self) -> bytes:
        return digest_of(self.size, self.extents)


class Head(NamedTuple):
    """A `Content` whose extents are in the index. schema.py describes the fields."""

    size: int
    covered: int
    part: int
    digest: bytes
    nans: int
    sha256: bytes | None
    parts: list[int]


def pack_key(name: bytes) -> bytes:
    return PACK + name


def version_key(version: int) -> bytes:
    return VERSION + version.to_bytes(8)


def head_key(version: int) -> bytes:
    return HEAD + version.to_bytes(8)


def path_key(path: bytes) -> bytes:
    return PATH + path


def keys_below(path: bytes) -> tuple[bytes, bytes]:
    """Return the range of keys of everything below a directory. "0" is the byte after "/"."""
    return (PATH + path + b"/", PATH + path + b"0") if path else (PATH + b"\0", GENERATION)


def generation_key(generation: int) -> bytes:
    return GENERATION + generation.to_bytes(8)


def evidence_key(generation: int) -> bytes:
    return EVIDENCE + generation.to_bytes(8)


def saves_key(first: int) -> bytes:
    """Return the key of the page of history that begins with this generation's save."""
    return b"s" + first.to_bytes(8)


def number_of(key: bytes) -> int:
    return int.from_bytes(key[1:])


def encode_entry(entry: Entry) -> bytes:
    return msgpack.encode(schema.Entry(**entry._asdict()))


def decode_entry(value: bytes) -> Entry:
    return Entry(**asdict(msgpack.decode(value, type=schema.Entry)))


def encode_version(version: Version | Content, extents: Sequence[Extent], parts: Sequence[int] = ()) -> bytes:
    spans, end = [], 0
    for extent in extents:
        spans += [extent.offset - end, extent.size]
        end = extent.end
    hashes = b"".join(extent.hash for extent in extents)
    stored = schema.Version(version.size, spans, hashes, version.nans, version.sha256, [*parts])
    return msgpack.encode(schema.trimmed(stored))


def encode_extents(size: int, extents: Sequence[Extent]) -> bytes:
    """Return a version's record with nothing but its size and extents. `decode_version` reads it."""
    return encode_version(Content(size, [], 0, None), extents)


def digest_of(size: int, extents: Sequence[Extent]) -> bytes:
    """Return a hash by which two versions can be compared without their extents."""
    return blake3(encode_extents(size, extents)).digest()


def decode_version(value: bytes) -> Content:
    stored = msgpack.decode(value, type=schema.Version)
    extents, end = [], 0
    for index, (gap, size) in enumerate(zip(stored.spans[::2], stored.spans[1::2], strict=True)):
        extents.append(Extent(end + gap, size, stored.hashes[32 * index : 32 * index + 32]))
        end += gap + size
    if end > stored.size or len(stored.hashes) != 32 * len(extents):
        raise ValueError("its chunks do not fit the file")
    return Content(stored.size, extents, stored.nans, stored.sha256, tuple(stored.parts))


def encode_head(head: Head) -> bytes:
    return msgpack.encode(schema.Head(**head._asdict()))


def decode_head(value: bytes) -> Head:
    return Head(**asdict(msgpack.decode(value, type=schema.Head)))


def encode_generation(generation: Generation) -> bytes:
    path, files, state, state_at, info = generation.row()
    return msgpack.encode(
        schema.Generation(path=path, files=files, state=state, state_at=state_at, info=info)
    )


def decode_generation(key: bytes, value: bytes, evidence: bytes | None = None) -> Generation:
    stored = msgpack.decode(value, type=schema.Generation)
    return Generation.from_row(
        number_of(key), stored.path, stored.files, stored.state, stored.state_at, stored.info, evidence
    )


def versions_named(key: bytes, value: bytes | None) -> list[int]:
    """Return the versions that a record refers to."""
    if value is not None and key[:1] == PATH:
        return [version] if (version := decode_entry(value).version) else []
    if value is not None and key[:1] == GENERATION:
        return list(decode_generation(key, value).versions().values())
    return []
