"""What each kind of remote implements: the four verbs, their errors, and a URL scheme."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from zlib_ng import zlib_ng

from ckptfs.errors import CkptfsError, Damaged, Unreachable, UsageError
from ckptfs.remote.storage import Storage

Buffer = bytes | bytearray | memoryview

IMPORTING = threading.Lock()
"""Held while a cloud's client is imported. The clients share packages with circular imports, which fail
when two threads enter them by different modules, as those of two replicas would."""


class Parts:
    """An object's bytes in several buffers, which are sent one after another and never joined."""

    def __init__(self, buffers: Iterable[Buffer], crcs: dict[int, int] | None = None) -> None:
        """`crcs` has the CRC-32 of some of the buffers, by position."""
        self._crcs = crcs or {}
        self.views = [memoryview(buffer).cast("B") for buffer in buffers]
        self._size = sum(map(len, self.views))

    @classmethod
    def of(cls, body: "Body") -> "Parts":
        return body if isinstance(body, Parts) else cls([body])

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[memoryview]:
        return iter(self.views)

    def __bytes__(self) -> bytes:
        return b"".join(self.views)

    def crc32(self) -> int:
        """Return the CRC-32. The given CRCs are used only once, so that a wrong one costs one attempt."""
        known, self._crcs, crc = self._crcs, {}, 0
        for i, view in enumerate(self.views):
            crc = zlib_ng.crc32_combine(crc, known[i], len(view)) if i in known else zlib_ng.crc32(view, crc)
        return crc

    def md5(self) -> bytes:
        state = hashlib.md5(usedforsecurity=False)
        for view in self.views:
            state.update(view)
        return state.digest()


Body = Buffer | Parts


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
    """The credentials in the environment have expired.

    Waiting cannot help, but a new process may have others.
    """


class Remote(Protocol):
    """A store of objects by key. It is safe to share between threads, but not across a fork."""

    url: str
    """Safe to print."""

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        """Store all of `data` durably, or none of it.

        An exclusive put raises AlreadyExists if the key holds other bytes. Equal bytes count as
        success, since they may be this very put's first attempt.
        """

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """Return exactly this range. Raise NotFound, or Damaged if the object ends before the range does."""

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        """Yield objects, sorted by key. A listing that cannot be finished raises; it never just ends."""

    def delete(self, key: str) -> None:
        """Remove an object. A missing key is fine."""


class Upload(Protocol):
    """One object on its way, in parts. Each call makes one attempt, and may be repeated."""

    in_order: bool
    """A part may be sent only once the one before it has arrived."""

    def send(self, number: int, offset: int, data: Buffer) -> None:
        """Store a part. They are numbered from 0, and all but the last have the same size."""

    def finish(self) -> None:
        """Make the object appear. This or the last `send` raises AlreadyExists if the key is taken."""

    def abandon(self) -> None: ...


class Bucket(Remote, Protocol):
    """A remote as a scheme opens it. It also takes objects that do not fit in memory, for exports."""

    def begin(self, key: str, size: int) -> Upload: ...

    def drop_unfinished(self, keys: Collection[str]) -> None:
        """Remove what is left of uploads to these keys that were neither finished nor abandoned."""


@dataclass(frozen=True)
class RemoteOptions:
    """A remote's URL and options, as a scheme sees them. Make a `RemoteSpec`, which checks them."""

    url: str
    endpoint: str | None = None
    profile: str | None = None
    storage_class: str | None = None
    encryption: str | None = None
    kms_key: str | None = None
    bandwidth: int | None = None
    """Bytes a second, in each direction."""
    region: str | None = None
    addressing: str | None = None
    of_volume: Callable[[], Storage] = field(default=Storage, compare=False, repr=False)
    """What applies where the options above are unset. It can change while the remote is open."""

    def storage_for(self, key: str) -> Storage:
        """Return how to store an object now. Raise Denied for data whose encryption is in doubt."""
        volume, own = self.of_volume().for_scheme(self.url.partition(":")[0]), self.encryption or self.kms_key
        if volume.doubt and not own and key.startswith(("packs/", "meta/", "snapshots/")):
            raise Denied(volume.doubt)
        encryption, kms_key = (self.encryption, self.kms_key) if own else volume[:2]
        # Metadata is small and short-lived, and colder classes bill a minimum size and age.
        storage_class = (self.storage_class or volume.storage_class) if key.startswith("packs/") else None
        return Storage(None if encryption == "none" else encryption, kms_key, storage_class)


class Scheme(ABC):
    """One kind of remote. schemes.py lists them."""

    name: str
    """What comes before `://` in a URL."""
    title: str
    """Names the kind in messages."""
    example: str
    """Shows, in messages, how to give such a remote."""
    options: tuple[str, ...] = ()
    """The fields of `RemoteOptions` that apply. `bandwidth` applies to every scheme."""
    for_exclusive_puts: str
    """What to advise using when a remote of this kind ignores `exclusive`."""

    @abstractmethod
    def normal_url(self, rest: str) -> str:
        """Check what follows `://`, and return the URL in the one spelling that this place has."""

    @abstractmethod
    def open(
        self, spec: RemoteOptions, *, retry_timeout: float, create: bool, cancel: threading.Event
    ) -> Bucket:
        """Open a remote without sending a request. Each of its verbs makes one attempt."""

    def check_options(self, spec: RemoteOptions) -> dict[str, str]:
        """Raise UsageError for a bad option, and return the normal spelling of those that have several."""
        return {}

    def keeps_name(self, key: str) -> bool:
        """Say whether an object can have exactly this printable name."""
        return True

    def drop_old_versions(self, spec: RemoteOptions, prefix: str) -> None:
        """Remove whatever the service still keeps of the deleted objects under `prefix`."""
        return


def check_key(key: str) -> None:
    """Raise Damaged for a key that would lead out of the remote. Keys can come from stored metadata."""
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise Damaged(f"{key!r} is not a valid object name. Run `ckptfs verify`.")


def check_range(where: str, size: int, offset: int, length: int | None) -> None:
    end = offset + (length or 0)
    if not 0 <= offset <= end <= size:
        raise Damaged(
            f"{where} is {size} bytes long, but bytes {offset} to {end} are needed. "
            "Run `ckptfs verify --repair`."
        )


def holds(remote: Remote, key: str, data: Parts) -> bool:
    """Say whether an object that a put has just met or written has exactly these bytes."""
    try:
        return remote.get(key) == bytes(data)
    except NotFound:
        raise Unreachable(f"{remote.url}/{key} vanished while it was written. Try again.") from None


def not_found(where: str) -> NotFound:
    return NotFound(f"{where} is missing. Run `ckptfs verify --repair`.")


def already_exists(where: str) -> AlreadyExists:
    return AlreadyExists(f"{where} already exists with other content; another writer made it.")
