"""The records of a snapshot: their keys, and their conversion to and from the types in schema.py.

A snapshot is a map from keys to records. Keys sort so that a record comes after those that it depends on.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import asdict

from ckptfs.model import Entry, Version
from ckptfs.repository import schema
from ckptfs.repository.chunks import Extent
from ckptfs.repository.generation import Generation

PACK, VERSION, PATH, GENERATION = b"a", b"b", b"c", b"d"
EVIDENCE = b"f"
"""A generation's evidence has a record of its own, which version 0.1.0 carries along without reading it."""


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
    """Return the range of keys of everything below a directory. "0" is the byte after "/"."""
    return (PATH + path + b"/", PATH + path + b"0") if path else (PATH + b"\0", GENERATION)


def generation_key(generation: int) -> bytes:
    return GENERATION + generation.to_bytes(8)


def evidence_key(generation: int) -> bytes:
    return EVIDENCE + generation.to_bytes(8)


def number_of(key: bytes) -> int:
    return int.from_bytes(key[1:])


def encode_entry(entry: Entry) -> bytes:
    return msgpack.encode(schema.Entry(**entry._asdict()))


def decode_entry(value: bytes) -> Entry:
    return Entry(**asdict(msgpack.decode(value, type=schema.Entry)))


def encode_version(version: Version, extents: Sequence[Extent]) -> bytes:
    spans, end = [], 0
    for extent in extents:
        spans += [extent.offset - end, extent.size]
        end = extent.end
    hashes = b"".join(extent.hash for extent in extents)
    return msgpack.encode(
        schema.Version(
            size=version.size, spans=spans, hashes=hashes, nans=version.nans, sha256=version.sha256
        )
    )


def decode_version(value: bytes) -> Content:
    stored = msgpack.decode(value, type=schema.Version)
    extents, end = [], 0
    for index, (gap, size) in enumerate(zip(stored.spans[::2], stored.spans[1::2], strict=True)):
        extents.append(Extent(end + gap, size, stored.hashes[32 * index : 32 * index + 32]))
        end += gap + size
    if end > stored.size or len(stored.hashes) != 32 * len(extents):
        raise ValueError("its chunks do not fit the file")
    return Content(stored.size, extents, stored.nans, stored.sha256)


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
