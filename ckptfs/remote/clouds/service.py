"""What a cloud's library is asked to do, and what its errors can mean."""

import re
from enum import Enum, auto
from typing import NamedTuple, Protocol

from ckptfs.remote.base import Parts, Upload
from ckptfs.remote.http.listing import Page
from ckptfs.remote.storage import Storage


class Kind(Enum):
    TAKEN = auto()
    """An exclusive upload found an object."""
    MISSING = auto()
    NO_RANGE = auto()
    """The object ends before the range begins."""
    PASSING = auto()
    NO_CREDENTIALS = auto()
    BAD_CREDENTIALS = auto()
    BAD_VARIABLES = auto()
    """The credentials that are refused are in the environment, where they cannot be renewed."""
    DENIED = auto()
    MISTAKE = auto()
    """Something that the user must put right."""


class Fault(NamedTuple):
    kind: Kind
    text: str
    """The cause and what to do next. It quotes no server or library, since they can quote a secret."""


class NotThat(Exception):
    """The answer has a status of success, and is not what was asked for."""


class Service(Protocol):
    """One bucket. Names are whole, and no call is tried again. Thread-safe."""

    can_start_after: bool

    def upload(self, name: str, data: Parts, storage: Storage, *, exclusive: bool) -> None:
        """Store an object, with a checksum that the service checks."""

    def begin(self, name: str, size: int, storage: Storage) -> Upload:
        """Start an object that comes in parts, and that must not exist. Its errors are the library's."""

    def download(self, name: str, offset: int, length: int | None) -> bytes:
        """Return as much of a range as there is. It is not an empty one."""

    def size(self, name: str) -> int: ...

    def page(self, prefix: str, start_after: str, token: str) -> Page: ...

    def delete(self, name: str) -> None: ...

    def fault_in(self, error: Exception) -> Fault | None:
        """Say what one of the library's errors means, unless it is the network's."""

    def forget_credentials(self) -> None:
        """Look for credentials afresh before a later request."""


def word_for(status: int, code: object) -> str:
    """Return the service's name for an error if it is a plain word, and else the status."""
    return code if isinstance(code, str) and re.fullmatch(r"\w{1,64}", code, re.ASCII) else str(status)


def fault_by_status(status: int, word: str, about_access: str) -> Fault:
    """Judge an answer that has no meaning particular to its service."""
    if status in (408, 409, 429, 499) or (status >= 500 and status != 501):
        return Fault(Kind.PASSING, f"the server answers {word}. Try again when it has recovered.")
    if status < 300 or status == 404:  # A gateway whose route is gone for a moment says 404 to everything.
        return Fault(Kind.PASSING, f"a server answers {word}. Check the endpoint and any proxy.")
    if status in (401, 403, 405):
        return Fault(Kind.DENIED, f"the server denies it ({word}). {about_access}")
    return Fault(Kind.MISTAKE, f"the server answers {word}. Check the endpoint and this remote's options.")
