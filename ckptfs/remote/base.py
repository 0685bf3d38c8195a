"""The four verbs of a remote, and what can go wrong with them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ckptfs.errors import CkptfsError, Damaged, Unreachable, UsageError

Buffer = bytes | bytearray | memoryview


class ObjectInfo(NamedTuple):
    key: str
    size: int
    modified: float
    """Seconds since the epoch, by the remote's clock."""


class NotFound(Damaged):
    """The remote answers, and has no such object."""


class AlreadyExists(CkptfsError):
    """An exclusive put found other bytes under its key."""


class Denied(UsageError):
    """The remote answers, and does not allow this."""


class NoSuchRoot(Unreachable):
    """A directory remote has been missing ever since it was opened: not mounted, or mistyped."""


class Stalled(Unreachable):
    """A request was given up after it had hardly moved for `seconds`."""

    seconds = 0.0


class NoCredentials(Unreachable, UsageError):
    """There are no valid credentials at the moment. They may be about to arrive, or never have been set."""


class FixedCredentials(NoCredentials):
    """Those in the environment have expired. Waiting is of no use, and a new process may have others."""


class Remote(Protocol):
    """Safe to share between threads, but not across a fork."""

    url: str
    """Safe to print."""

    def put(self, key: str, data: Buffer, *, exclusive: bool = False) -> None:
        """Store all of `data` durably, or none of it.

        An exclusive put raises AlreadyExists if the key holds other bytes. Equal bytes count as
        success, since they may be this very put's first attempt.
        """

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """Exactly that range. Raises NotFound, or Damaged if the object ends before the range does."""

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        """Objects sorted by key. A listing that cannot be finished raises; it never just ends."""

    def delete(self, key: str) -> None:
        """Remove an object. A missing key is fine."""


def check_key(key: str) -> None:
    """Keys can come from stored metadata, so one that would leave the remote counts as damage."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise Damaged(f"{key!r} is not a valid object name. Run `ckptfs verify`.")


def check_range(where: str, size: int, offset: int, length: int | None) -> None:
    end = offset + (length or 0)
    if not 0 <= offset <= end <= size:
        raise Damaged(
            f"{where} is {size} bytes long, but bytes {offset} to {end} are needed. "
            "Run `ckptfs verify --repair`."
        )


def not_found(where: str) -> NotFound:
    return NotFound(f"{where} is missing. Run `ckptfs verify --repair`.")


def already_exists(where: str) -> AlreadyExists:
    return AlreadyExists(f"{where} already exists with other content; another writer made it.")
