"""What all operations share: how they fail, how they wait, and the hooks that they call."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ckptfs.model import Inode
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.store import plain
from ckptfs.store.store import Store

CACHE_SECONDS = 1.0
"""How long the kernel may cache a name or its attributes."""


def let_kernel_forget(store: Store) -> None:
    """Wait for the kernel's cache to expire, so that a live mount shows a change made in the catalog.

    Without FUSE, wait for the watcher to make that change in the directory.
    """
    if plain.is_plain(store):
        plain.ask(store, plain.Request.FOLLOW)
    elif store.is_mounted and not store.catalog.shared:
        time.sleep(CACHE_SECONDS + 0.05)


class Refused(Exception):
    """The call fails with this errno."""

    def __init__(self, code: int) -> None:
        self.errno = code


class NotReady(Exception):
    """Slow work must come first. The worker runs `work` in a thread, and then calls the operation again.

    Mutating operations run one at a time, so one that waited itself would delay all the others.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work


class Caller(NamedTuple):
    request: int
    """The relay's number for the request. A request that is sent again keeps its number."""
    uid: int
    gid: int
    origin: Origin | None = None
    """Only a call that writes has one."""


def marked(origin: Origin | None, mark: Mark) -> Origin | None:
    return origin and Origin(origin.job, origin.pid, origin.marks | mark.value)


class Hooks(Protocol):
    """The decisions that belong to the layer above."""

    def admit(self) -> None:
        """Called before a file is created or rewritten. It may refuse, or raise NotReady."""

    def before_losing(self, inode: Inode, path: bytes | None = None, to: bytes | None = None) -> None:
        """Called in the transaction that overwrites `inode`, removes its name `path`, or renames it `to`."""

    def make_room(self, size: int) -> None:
        """Called before a cold file is fetched. It may take long."""

    def damaged(self, version: int) -> None:
        """Called when a read has found no good copy, and is about to fail. It may take long."""

    @property
    def waits_for_remote(self) -> bool:
        """Whether `completed` must be called."""

    def completed(self, inode: int) -> None:
        """Called before the close, link or rename of `inode` returns to the writer. It may take long."""
