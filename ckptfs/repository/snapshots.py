"""Snapshots and segments, and the bytes of their objects.

A snapshot lists segments, oldest first. A segment holds records, in one or more parts. A record in a later
segment overrides one in an earlier segment, so a new snapshot costs only what changed.

It also lists the parts of the index. Those hold the records that grow with the number of chunks, and override
nothing, so a node reads one only when it needs it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import zstandard
from blake3 import blake3
from msgspec import ValidationError, msgpack
from msgspec.structs import asdict, replace

from ckptfs.errors import Damaged
from ckptfs.repository import schema
from ckptfs.repository.keys import COPY, both_copies
from ckptfs.repository.marker import FORMAT, WRITTEN, check_features, check_format

T = TypeVar("T")

_MAGIC = b"ckptfs-m"
_PART_BYTES = 8 << 20
_MAX_BYTES = 1 << 30
_MERGE_BYTES = 4 << 20
Record = tuple[bytes, bytes | None]


class Segment(NamedTuple):
    parts: list[str]
    size: int
    """The bytes of its records, before compression."""


class IndexPart(NamedTuple):
    number: int
    """It stays the same when the part is rewritten under a new key."""
    key: str
    size: int
    """The bytes of its records, before compression."""
    bad: bool
    """Whether one of its chunks is known to be bad."""
    packed: int
    """The bytes of its packs."""
    totals: list[list[int]]
    """Each codec's number, with the sums of `size`, `standalone` and `length` over its chunks."""


class Snapshot(NamedTuple):
    key: str
    volume: str
    time: float
    last_id: int
    segments: list[Segment]
    parts: tuple[IndexPart, ...] = ()
    """The parts of the index."""

    @classmethod
    def from_list(cls, fields: Sequence[Any]) -> "Snapshot":
        """Rebuild a snapshot from the JSON list in the catalog."""
        key, volume, time, last_id, segments = fields[:5]
        parts = tuple(IndexPart(*part) for part in (fields[5] if fields[5:] else ()))
        return cls(key, volume, time, last_id, [Segment(*segment) for segment in segments], parts)

    @classmethod
    def from_stored(cls, stored: schema.Snapshot) -> "Snapshot":
        segments = [Segment(**asdict(each)) for each in stored.segments]
        parts = tuple(IndexPart(**asdict(each)) for each in stored.parts)
        return cls(**asdict(stored))._replace(segments=segments, parts=parts)

    def to_stored(self) -> tuple[Any, ...]:
        segments = [schema.Segment(**each._asdict()) for each in self.segments]
        parts = [schema.IndexPart(**each._asdict()) for each in self.parts]
        return schema.trimmed(replace(schema.Snapshot(**self._asdict()), segments=segments, parts=parts))

    def part_keys(self) -> list[str]:
        """Return the keys of its segments' parts in order, and then those of the index."""
        return [*(key for each in self.segments for key in each.parts), *(part.key for part in self.parts)]

    def metadata_keys(self) -> list[str]:
        """Return the keys of the snapshot and of all its parts, copies included."""
        return [copy for key in (self.key, *self.part_keys()) for copy in both_copies(key)]


def encode_object(key: str, value: object) -> bytes:
    """Compress a snapshot or a part. The checksum covers the key, so no object can pass for another.

    It repeats the marker's features, for a reader that is already running or finds the marker damaged.
    """
    head = _MAGIC + bytes([FORMAT]) + ",".join(sorted(WRITTEN)).encode() + b"\n"
    body = head + zstandard.compress(msgpack.encode(value), 3)
    return body + blake3(key.encode() + body).digest()


def decode_object(url: str, key: str, data: bytes, kind: type[T]) -> T:
    """Check and decode one copy of a snapshot or of a part, which was read from `url`.

    Raise ValueError if the object is intact and is no `kind`: its writer is at fault, so no copy is better.
    """
    body, head = data[:-32], len(_MAGIC)
    if not body.startswith(_MAGIC) or blake3(key.removesuffix(COPY).encode() + body).digest() != data[-32:]:
        raise Damaged(f"{url}/{key} is damaged. Run `ckptfs verify --repair` where the volume is mounted.")
    check_format(body[head], f"{url}/{key}")
    frame = body[head + 1 :]
    if body[head] > 1:
        features, _, frame = frame.partition(b"\n")
        check_features(features.decode(errors="replace").split(","), f"{url}/{key}")
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= _MAX_BYTES:
            raise ValueError("too large")
        return msgpack.decode(zstandard.decompress(frame), type=kind)
    except ValidationError:
        raise
    except (ValueError, zstandard.ZstdError) as error:
        raise Damaged(f"{url}/{key} cannot be decoded: {error}.") from None


def record_bytes(records: Iterable[Record]) -> int:
    return sum(len(key) + len(value or b"") for key, value in records)


def split_into_parts(records: Iterable[Record]) -> Iterator[tuple[list[Record], int]]:
    """Yield the records of each part of a new segment, with their size."""
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record_bytes([record])
        if size >= _PART_BYTES:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def first_to_merge(segments: Sequence[Segment], new_bytes: int) -> int:
    """Return the index of the first segment to merge into a new one.

    The small ones on top are merged, so that a snapshot keeps few segments.
    """
    first = len(segments)
    while first and segments[first - 1].size <= min(2 * new_bytes, _MERGE_BYTES - new_bytes):
        first -= 1
        new_bytes += segments[first].size
    return first
