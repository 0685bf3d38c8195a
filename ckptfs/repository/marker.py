"""The marker that makes a remote a volume."""

import json
import uuid
import zlib

from ckptfs.errors import Damaged, UsageError
from ckptfs.remote import AlreadyExists, NotFound, Remote

FORMAT = 1
MARKER = "ckptfs.json"


class Unmarked(UsageError):
    """A remote holds objects, and no marker."""


def check_format(found: object, what: str) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise UsageError(f"{what} has format {found}, and this ckptfs knows up to {FORMAT}. Upgrade ckptfs.")
    if found != FORMAT:
        raise Damaged(f"{what} is damaged: it names no known format.")


def _checksum(format: object, volume: str) -> str:
    return f"{zlib.crc32(f'{format}:{volume}'.encode()):08x}"


def marker_bytes(volume: str) -> bytes:
    return json.dumps({"format": FORMAT, "volume": volume, "crc32": _checksum(FORMAT, volume)}).encode()


def read_volume(remote: Remote) -> str | None:
    """The id of the volume in a remote, or None if the remote is empty."""
    try:
        marker = json.loads(remote.get(MARKER))
        volume = str(marker["volume"])
        if marker.get("crc32") not in (None, _checksum(marker["format"], volume)):
            raise ValueError("wrong checksum")
        check_format(marker["format"], f"{remote.url}/{MARKER}")
        return volume
    except NotFound:
        foreign = (found.key for found in remote.list() if not found.key.startswith(("tmp/", "lost+found/")))
        key = next((key for key in foreign if not key.endswith("/")), None)
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{remote.url}/{MARKER} is damaged. Run `ckptfs verify --repair`.") from None
    if key == MARKER:
        return read_volume(remote)
    if key is not None:
        raise Unmarked(
            f"{remote.url} holds other files, such as {key!r}, and no {MARKER}. "
            "Choose an empty prefix or directory."
        )
    return None


def create_volume(remote: Remote, volume: str | None = None) -> str:
    """Mark an empty remote, and return the id of the volume that is then in it."""
    volume = volume or uuid.uuid4().hex
    try:
        remote.put(MARKER, marker_bytes(volume), exclusive=True)
    except AlreadyExists:
        return read_volume(remote) or volume
    return volume
