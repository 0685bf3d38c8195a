"""The bytes of the marker, which says that a remote holds a volume, which one, and in which format."""

import json
import zlib

from ckptfs.errors import Damaged, UsageError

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
    return json.dumps({"format": FORMAT, "volume": volume, "crc32": _checksum(FORMAT, volume)}).encode()


def decode(data: bytes, where: str) -> str:
    """Return the id of the volume. `where` names the object in messages."""
    try:
        marker = json.loads(data)
        volume = str(marker["volume"])
        if marker.get("crc32") not in (None, _checksum(marker["format"], volume)):
            raise ValueError("wrong checksum")
        check_format(marker["format"], where)
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{where} is damaged. Run `ckptfs verify --repair`.") from None
    return volume
