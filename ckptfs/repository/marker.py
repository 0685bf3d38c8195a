"""The marker, which says that a remote holds a volume, which one, and what a reader must know to open it.

To store something that an older ckptfs would misread or ignore to its cost, such as a new codec, add a name
to `WRITTEN` and to the table in docs/internals/format.md. The next writer of each volume then upgrades it.
"""

import json
import zlib
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from ckptfs.errors import Damaged, UsageError
from ckptfs.repository import schema

FORMAT = 2
WRITTEN = frozenset({"containers", "index", "settings", "verdicts"})
"""The features that this ckptfs uses in every volume that it writes to."""
ENCRYPTION = "encryption"
KNOWN = WRITTEN | {ENCRYPTION}


class Unmarked(UsageError):
    """A remote holds objects, and no marker."""


class Marker(NamedTuple):
    volume: str
    features: frozenset[str] = WRITTEN
    format: int = FORMAT

    @classmethod
    def new(cls, volume: str, *, encrypted: bool) -> "Marker":
        return cls(volume, WRITTEN | {ENCRYPTION} if encrypted else WRITTEN)

    @property
    def encrypted(self) -> bool:
        return ENCRYPTION in self.features

    def upgraded(self) -> "Marker":
        """Return the marker that the volume must have before this ckptfs writes to it."""
        return Marker(self.volume, self.features | WRITTEN)


def check_format(found: object, what: str) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(f"{what} has format {found}, and this ckptfs knows up to {FORMAT}. Upgrade ckptfs.")
    if found not in range(1, FORMAT + 1):
        raise Damaged(f"{what} is damaged: it names no known format.")


def check_features(features: Collection[str], what: str) -> None:
    if unknown := ", ".join(map(repr, sorted(set(features) - KNOWN))):
        raise UsageError(f"{what} needs features that this ckptfs lacks ({unknown}). Upgrade ckptfs.")


def _checksum(*values: object) -> str:
    return f"{zlib.crc32(':'.join(map(str, values)).encode()):08x}"


def encode(marker: Marker) -> bytes:
    volume, features = marker.volume, sorted(marker.features)
    head = marker.format, volume, _checksum(marker.format, volume)
    if marker.format == 1:
        return schema.to_json(schema.MarkerHead(*head)).encode()
    return schema.to_json(schema.Marker(*head, features, _checksum(volume, *features))).encode()


def decode(data: bytes, where: str) -> Marker:
    """Check a marker, and refuse one that this ckptfs is too old for. `where` names it in messages."""
    try:
        head = msgspec.convert(fields := json.loads(data), schema.MarkerHead)
        if head.crc32 not in (None, _checksum(head.format, head.volume)):
            raise ValueError("wrong checksum")
        check_format(head.format, where)
        if head.format == 1:
            return Marker(head.volume, frozenset(), 1)
        stored = msgspec.convert(fields, schema.Marker)
        if stored.features_crc32 != _checksum(stored.volume, *stored.features):
            raise ValueError("wrong checksum")
    except ValueError:
        raise Damaged(f"{where} is damaged. Run `ckptfs verify --repair`.") from None
    check_features(stored.features, where)
    return Marker(stored.volume, frozenset(stored.features))
