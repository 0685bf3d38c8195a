"""What commands ask of the watcher, which stands in for a mount under `run --no-fuse`.

A request is a line on a socket in the store, with a word and perhaps a path in hex. The watcher answers with
lines of JSON, several times a second, of which the last has `done`.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, json

from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import MOUNT
from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.linux.locks import is_shared
from ckptfs.linux.sockets import short_address
from ckptfs.progress import Notify, Progress
from ckptfs.store.store import Store

SOCKET = "watcher.socket"
DIRECTORY = "plain-directory"
"""A link in the store to the directory that it last served without FUSE."""
_REPLACEMENT_SECONDS = 20.0


class Request(StrEnum):
    START = "start"
    """Sort out what the directory has."""
    SETTLE = "settle"
    """Copy every file that has been closed."""
    ABANDON = "abandon"
    """Do so, and set aside what may be a mix of two saves at a path."""
    TIDY = "tidy"
    """Remove from the directory what has left the volume."""
    FOLLOW = "follow"
    """Do so, and fetch what a job needs."""
    RUN = "run"
    """A command starts. One of the next three follows on the same connection, or else it was killed."""
    SUCCEEDED = "succeeded"
    SIGNALLED = "signalled"
    """It was passed a signal, and exited with 0."""
    FAILED = "failed"
    STOP = "stop"


class Answer(Struct, omit_defaults=True):
    notice: bytes = b""
    progress: tuple[int, int] | None = None
    done: bool = False
    error: bytes = b""
    found_damage: bool = False
    open_files: tuple[tuple[bytes, bytes], ...] = ()
    """After SETTLE, each run in which a checkpoint's file is being written, and that file."""


class Session(NamedTuple):
    """The `run` that last kept the directory and the catalog alike."""

    directory: str
    inode: int
    boot: str
    last_id: int
    """Versions past this id were made by something else."""
    was_closed: bool
    """No job has run since the directory last had nothing left to copy."""
    started: int = 0
    """An id from when a `run` last finished sorting out the directory."""


class Failed(CkptfsError):
    """The watcher could not do all that was asked."""


class Gone(Unreachable):
    """The watcher has ended."""


def is_plain(store: Store) -> bool:
    """Say whether a watcher serves this store now."""
    return store.is_mounted and store.catalog.get(MOUNT).get("plain", False)


def has_job(store: Store) -> bool:
    """Say whether a job of `run --no-fuse` is running, with or without a watcher."""
    return (path := Lock.PLAIN_JOB.path_in(store.path)).exists() and is_shared(path)


def await_watcher(store: Store) -> bool:
    """Give `run` time to replace a watcher that has died. Return False if a job still has none."""
    deadline = time.monotonic() + _REPLACEMENT_SECONDS
    while has_job(store) and not (is_plain(store) and _is_listening(store)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _is_listening(store: Store) -> bool:
    with socket.socket(socket.AF_UNIX) as link, short_address(store.path / SOCKET) as name:
        return link.connect_ex(name) == 0


def directory_of(store: Path) -> Path | None:
    """Return the directory that a store serves without FUSE, or served last."""
    with suppress(OSError):
        return (store / DIRECTORY).readlink()
    return None


class Connection:
    def __init__(self, store: Store, link: socket.socket) -> None:
        self._store, self.socket = store, link
        self._unread = b""

    def ask(
        self,
        request: Request,
        tell: Notify = lambda _: None,
        progress: Progress | None = None,
        waiting: Callable[[], None] = lambda: None,
        path: bytes = b"",
    ) -> Answer:
        """Return the last answer. `waiting` is called often meanwhile, and may raise."""
        answer = Answer()
        with suppress(OSError):
            self.socket.sendall(f"{request} {path.hex()}\n".encode(), socket.MSG_NOSIGNAL)
        while not answer.done:
            line, newline, rest = self._unread.partition(b"\n")
            if not newline:
                waiting()
                self._receive()
                continue
            answer, self._unread = json.decode(line, type=Answer), rest
            if answer.notice:
                tell(os.fsdecode(answer.notice))
            if answer.progress and progress:
                progress(*answer.progress)
        if answer.error:
            raise Failed(os.fsdecode(answer.error))
        return answer

    def _receive(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except TimeoutError:
            return
        except OSError:
            data = b""
        if not data:
            raise Gone(f"The process that watches the directory has ended. See {self._store.log_path}.")
        self._unread += data


@contextmanager
def connected(store: Store) -> Iterator[Connection]:
    with socket.socket(socket.AF_UNIX) as link:
        with suppress(OSError), short_address(store.path / SOCKET) as name:
            link.connect(name)
        link.settimeout(0.25)
        yield Connection(store, link)


def ask(
    store: Store,
    request: Request,
    tell: Notify = lambda _: None,
    progress: Progress | None = None,
    waiting: Callable[[], None] = lambda: None,
    path: bytes = b"",
) -> Answer:
    """Ask the store's watcher, if it has one. Do not hold a lock of the catalog."""
    if not is_plain(store):
        return Answer(done=True)
    with connected(store) as watcher:
        return watcher.ask(request, tell, progress, waiting, path)
