"""The bytes of a pack, and of the record that tells a new node about one. See docs/internals/packs.md."""

from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from ckptfs.errors import Damaged, UsageError
from ckptfs.repository.chunks import MAX_CHUNK, Chunk
from ckptfs.repository.keys import new_pack_key
from ckptfs_accel import Buffer, digest

VERSION = 1
MAGIC = b"ckptpak"
HEADER = MAGIC + bytes([VERSION])
FOOTER_BYTES = 4 + 32 + len(HEADER)

_INDEXED = 8  # A pack's own index has the first fields of a Chunk, and none of the hints after them.
_NONE = type(None)
_TYPES = (
    bytes,
    int,
    int,
    int,
    int,
    bytes | _NONE,
    int,
    int,
    int,
    int | _NONE,
    bytes | _NONE,
    int | _NONE,
    int,
)


class PackRecord(NamedTuple):
    size: int
    created_at: float
    chunks: Sequence[Chunk]


class PackBuilder:
    """Add chunks, `seal`, then `take` the bytes. Only that last step copies, so any thread can do it."""

    def __init__(self, epoch: int) -> None:
        self.name = new_pack_key(epoch)
        self.chunks: list[Chunk] = []
        self.size = len(HEADER)
        self._parts: list[Buffer] = [HEADER]

    def add(self, chunk: Chunk, payload: Buffer) -> None:
        """Append a payload. Its chunk, with the place filled in, joins `chunks`."""
        self.chunks.append(chunk._replace(start=self.size, length=len(payload)))
        self._append(payload)

    def seal(self) -> None:
        index = msgpack.packb([chunk[:_INDEXED] for chunk in self.chunks])
        self._append(index + len(index).to_bytes(4, "little") + digest(index) + HEADER)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def _append(self, part: Buffer) -> None:
        self._parts.append(part)
        self.size += len(part)


def read_index(name: str, pack: bytes | bytearray) -> list[Chunk]:
    """Every chunk that was written into a whole pack, according to the pack itself."""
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
        return [_checked(Chunk(*fields), start) for fields in msgpack.unpackb(index)]
    except (ValueError, TypeError) as error:
        raise damaged from error


def encode_record(record: PackRecord) -> bytes:
    return msgpack.packb([VERSION, *record])


def decode_record(name: str, data: bytes) -> PackRecord:
    try:
        version, *fields = msgpack.unpackb(data)
        _check_version(name, version)
        size, created_at, rows = fields
        if not (isinstance(size, int) and 0 <= size < 1 << 62 and isinstance(created_at, float)):
            raise ValueError("not a size and a time")
        return PackRecord(size, created_at, [_checked(Chunk(*row), size) for row in rows])
    except (ValueError, TypeError) as error:
        raise Damaged(f"The record of the pack {name} is damaged. Run `ckptfs verify`.") from error


def _check_version(name: str, version: int) -> None:
    if version > VERSION:
        raise UsageError(
            f"The pack {name} has format {version}, and this ckptfs knows up to {VERSION}. Upgrade ckptfs."
        )


def _checked(chunk: Chunk, limit: int) -> Chunk:
    if not (
        all(map(isinstance, chunk, _TYPES))
        and all(0 <= field < 1 << 63 for field in chunk if isinstance(field, int))
        and len(chunk.hash) == 32
        and (chunk.base is None or len(chunk.base) == 32)
        and 0 < chunk.size <= MAX_CHUNK
        and chunk.length <= 2 * MAX_CHUNK
        and chunk.start + chunk.length <= limit
    ):
        raise ValueError("not a chunk")
    return chunk
