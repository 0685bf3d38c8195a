"""Snapshots in the remote.

A snapshot lists segments, oldest first. A segment holds records, and a later one overrides an earlier
one, so a snapshot costs what changed. Every object here is written twice: it is small, and all
else in the volume is found through it.
"""

import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgpack
import zstandard
from blake3 import blake3

from ckptfs.errors import Damaged
from ckptfs.remote import Remote
from ckptfs.repository.marker import FORMAT, check_format

SNAPSHOTS, SEGMENTS, COPY = "snapshots/", "meta/", ".copy"
_MAGIC = b"ckptfs-m"
_PART_BYTES = 8 << 20
_MAX_BYTES = 1 << 30
_MERGE_BYTES = 4 << 20
Record = tuple[bytes, bytes | None]


class Segment(NamedTuple):
    parts: list[str]
    size: int
    """Of its records, before compression."""


class Snapshot(NamedTuple):
    key: str
    volume: str
    time: float
    last_id: int
    segments: list[Segment]

    @classmethod
    def from_list(cls, fields: Sequence[Any]) -> "Snapshot":
        key, volume, time, last_id, segments = fields
        return cls(key, volume, time, last_id, [Segment(*segment) for segment in segments])

    def metadata_keys(self) -> list[str]:
        """Its own objects and those of its segments, copies included."""
        keys = [self.key, *(part for segment in self.segments for part in segment.parts)]
        return [key + suffix for key in keys for suffix in ("", COPY)]


def snapshot_key(epoch: int, number: int) -> str:
    return f"{SNAPSHOTS}{epoch:08d}-{number:012d}"


def _put(remote: Remote, key: str, value: object) -> None:
    body = _MAGIC + bytes([FORMAT]) + zstandard.compress(msgpack.packb(value), 3)
    sealed = body + blake3(key.encode() + body).digest()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: remote.put(name, sealed), (key, key + COPY)))


def read_object(remote: Remote, key: str) -> Any:
    """One copy of a metadata object. Its checksum covers its key, so none can stand in for another."""
    sealed = remote.get(key)
    body, head = sealed[:-32], len(_MAGIC)
    if not body.startswith(_MAGIC) or blake3(key.removesuffix(COPY).encode() + body).digest() != sealed[-32:]:
        raise Damaged(
            f"{remote.url}/{key} is damaged. Run `ckptfs verify --repair` where the volume is mounted."
        )
    check_format(body[head], f"{remote.url}/{key}")
    try:
        if not 0 <= zstandard.frame_content_size(body[head + 1 :]) <= _MAX_BYTES:
            raise ValueError("too large")
        return msgpack.unpackb(zstandard.decompress(body[head + 1 :]))
    except (ValueError, zstandard.ZstdError) as error:
        raise Damaged(f"{remote.url}/{key} cannot be decoded: {error}.") from None


def _get(remote: Remote, key: str) -> Any:
    try:
        return read_object(remote, key)
    except Damaged:
        return read_object(remote, key + COPY)


def newest_key(remote: Remote, after: str = "") -> str | None:
    keys = (found.key.removesuffix(COPY) for found in remote.list(SNAPSHOTS, after))
    return max((key for key in keys if key > after and key[-1].isdigit()), default=None)


def read_snapshot(remote: Remote, key: str) -> Snapshot:
    return Snapshot.from_list(_get(remote, key))


def write_snapshot(remote: Remote, snapshot: Snapshot) -> None:
    _put(remote, snapshot.key, snapshot)


def read_records(remote: Remote, segments: Sequence[Segment]) -> dict[bytes, tuple[bytes | None, int]]:
    """Each key's latest value, with the index of the segment that has it."""
    parts = [(index, part) for index, segment in enumerate(segments) for part in segment.parts]
    records = {}
    with ThreadPoolExecutor(8) as pool:
        for (index, _), found in zip(parts, pool.map(lambda part: _get(remote, part[1]), parts), strict=True):
            records.update({key: (value, index) for key, value in found})
    return records


def record_bytes(records: Iterable[Record]) -> int:
    return sum(len(key) + len(value or b"") for key, value in records)


def write_segment(remote: Remote, epoch: int, records: Iterable[Record]) -> Segment:
    parts: list[str] = []
    batch: list[Record] = []
    total = written = 0

    def flush() -> None:
        parts.append(f"{SEGMENTS}{epoch:08d}-{secrets.token_hex(12)}")
        _put(remote, parts[-1], batch)
        batch.clear()

    for record in records:
        batch.append(record)
        total += record_bytes([record])
        if total - written >= _PART_BYTES:
            flush()
            written = total
    if batch:
        flush()
    return Segment(parts, total)


def first_to_merge(segments: Sequence[Segment], new_bytes: int) -> int:
    """Which segments a new one swallows: the small ones on top, so that the stack stays short."""
    first = len(segments)
    while first and segments[first - 1].size <= min(2 * new_bytes, _MERGE_BYTES - new_bytes):
        first -= 1
        new_bytes += segments[first].size
    return first
