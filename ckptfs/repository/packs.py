"""The bytes of a pack, and of the record that tells a new node about one. See docs/internals/packs.md."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import asdict

from ckptfs.errors import Damaged, UsageError
from ckptfs.remote.base import Parts
from ckptfs.repository import schema
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.encryption import TAG_BYTES, ObjectKey, VolumeKey
from ckptfs.repository.keys import new_pack_key
from ckptfs_accel import Buffer, digest

VERSION = 1
MAGIC = b"ckptpak"
HEADER = MAGIC + bytes([VERSION])
FOOTER_BYTES = 4 + 32 + len(HEADER)
_AS_STORED, _AS_USED = attrgetter(*schema.Chunk.__struct_fields__), attrgetter(*Chunk._fields)


class PackRecord(NamedTuple):
    size: int
    created_at: float
    chunks: Sequence[Chunk]


class PackBuilder:
    """Builds one pack in memory: `add` chunks, `seal` it, and pass it to `Repository.write_pack`.

    `Repository.new_pack` makes one. The payloads are never copied, except by encrypting them. That is left to
    `take`, which runs on the upload's own thread.
    """

    def __init__(self, epoch: int, key: VolumeKey | None = None) -> None:
        self.name = new_pack_key(epoch)
        self.is_encrypted = key is not None
        self._key = key.for_pack(self.name) if key else None
        self.chunks: list[Chunk] = []
        self.size = len(HEADER)
        self._payloads: deque[tuple[int, Buffer, int | None]] = deque()
        self._end = b""

    def add(self, chunk: Chunk, payload: Buffer, crc32: int | None = None) -> None:
        """Append a payload, perhaps with its CRC. Its chunk, with the place filled in, joins `chunks`."""
        self.chunks.append(chunk._replace(start=self.size, length=len(payload)))
        if len(payload):
            self._payloads.append((self.size, payload, crc32))
            self.size += len(payload) + TAG_BYTES * self.is_encrypted

    def seal(self) -> None:
        indexed = attrgetter(*schema.IndexedChunk.__struct_fields__)
        index = msgpack.encode([schema.IndexedChunk(*indexed(c)) for c in self.chunks])
        index = self._key.seal(self.size, index) if self._key else index
        self._end = index + len(index).to_bytes(4, "little") + digest(index) + HEADER
        self.size += len(self._end)

    def take(self) -> Parts:
        parts: list[Buffer] = [HEADER]
        crcs = {}
        while self._payloads:  # One at a time, so that the pack is never in memory twice.
            start, payload, crc32 = self._payloads.popleft()
            if crc32 is not None and not self._key:
                crcs[len(parts)] = crc32
            parts.append(self._key.seal(start, payload) if self._key else payload)
        return Parts([*parts, self._end], crcs)


def stored_end(chunk: Chunk, *, encrypted: bool) -> int:
    """Return where a chunk ends in its pack. A tag follows each encrypted payload that is not empty."""
    return chunk.start + chunk.length + (TAG_BYTES if encrypted and chunk.length else 0)


def payload_of(chunk: Chunk, data: memoryview, key: ObjectKey | None) -> Buffer:
    """Return the payload with which `data` begins. One that does not decrypt is empty, and so bad."""
    if key is None or not chunk.length:
        return data[: chunk.length]
    return key.unseal(chunk.start, data[: chunk.length + TAG_BYTES]) or b""


def read_index(name: str, pack: bytes | bytearray, key: ObjectKey | None = None) -> list[Chunk]:
    """Return every chunk that was written into a whole pack, according to the pack's own index."""
    damaged = Damaged(f"The index of the pack {name} is damaged. Run `ckptfs verify --repair`.")
    footer = pack[-FOOTER_BYTES:]
    if len(pack) < len(HEADER) + FOOTER_BYTES or not pack.startswith(MAGIC) or footer[36:] != pack[:8]:
        raise damaged
    _check_version(name, footer[-1])
    start = len(pack) - FOOTER_BYTES - int.from_bytes(footer[:4], "little")
    index = pack[start:-FOOTER_BYTES]
    if start < len(HEADER) or digest(index) != footer[4:36]:
        raise damaged
    try:
        plain = index if key is None else key.unseal(start, index) or b""
        _check_ends(indexed := msgpack.decode(plain, type=list[schema.IndexedChunk]), start)
        return [Chunk(**asdict(chunk)) for chunk in indexed]
    except ValueError as error:
        raise damaged from error


def encode_record(record: PackRecord) -> bytes:
    chunks = [schema.Chunk(*fields) for fields in map(_AS_STORED, record.chunks)]
    return msgpack.encode(
        schema.Pack(format=VERSION, size=record.size, created_at=record.created_at, chunks=chunks)
    )


def decode_record(name: str, data: bytes) -> PackRecord:
    try:
        _check_version(name, msgpack.decode(data, type=schema.PackFormat).format)
        stored = msgpack.decode(data, type=schema.Pack)
        if not isinstance(stored.created_at, float):
            raise ValueError("not a time")
        _check_ends(stored.chunks, stored.size)
        return PackRecord(stored.size, stored.created_at, [*map(Chunk._make, map(_AS_USED, stored.chunks))])
    except ValueError as error:
        raise Damaged(f"The record of the pack {name} is damaged. Run `ckptfs verify`.") from error


def _check_version(name: str, version: int) -> None:
    if version > VERSION:
        raise UsageError(
            f"The pack {name} has format {version}, and this ckptfs knows up to {VERSION}. Upgrade ckptfs."
        )


def _check_ends(stored: Sequence[schema.IndexedChunk], limit: int) -> None:
    if any(chunk.start + chunk.length > limit for chunk in stored):
        raise ValueError("a chunk is outside its pack")
