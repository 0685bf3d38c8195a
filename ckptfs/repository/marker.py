"""The bytes of the marker, which says that a remote holds a volume, which one, and in which format."""

import json
import zlib

import msgspec

from ckptfs.errors import Damaged, UsageError
from ckptfs.repository import schema

FORMAT = 1


class Unmarked(UsageError):
    """A remote holds objects, and no marker."""


def check_format(found: object, what: str) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(f"{what} has format {found}, and this ckptfs knows up to {FORMAT}. Upgrade ckptfs.")
    if found != FORMAT:
        raise Damaged(f"{what} is damaged: it names no known format.")


def _checksum(format: object, volume: str) -> str:
    return f"{zlib.crc32(f'{format}:{volume}'.encode()):08x}"


def encode(volume: str) -> bytes:
    return schema.to_json(
        schema.Marker(format=FORMAT, volume=volume, crc32=_checksum(FORMAT, volume))
    ).encode()


def decode(data: bytes, where: str) -> str:
    """Return the id of the volume. `where` names the object in messages."""
    try:
        marker = msgspec.convert(json.loads(data), schema.Marker)
        if marker.crc32 not in (None, _checksum(marker.format, marker.volume)):
            raise ValueError("wrong checksum")
        check_format(marker.format, where)
    except ValueError:
        raise Damaged(f"{where} is damaged. Run `ckptfs verify --repair`.") from None
    return marker.volume
