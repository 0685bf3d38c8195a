"""What the file-system rules share: how they refuse, how they wait, and whom they consult."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ckptfs.model import Inode
from ckptfs.store.store import Store

CACHE_SECONDS = 1.0
"""How long the kernel may remember a name."""


def let_kernel_forget(store: Store) -> None:
    """Wait until a live mount shows a change that was made behind it."""
    if store.is_mounted and not store.catalog.shared:
        time.sleep(CACHE_SECONDS + 0.05)


class Refused(Exception):
    """The call is wrong, and gets this errno."""

    def __init__(self, code: int) -> None:
        self.errno = code


class NotReady(Exception):
    """Slow work must come first. Rules run one at a time, so they hand it out and are called again."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work = work


class Caller(NamedTuple):
    request: int
    """The relay's number for the request, the same when it is sent again."""
    uid: int
    gid: int


class Hooks(Protocol):
    """The decisions that belong to the layer above."""

    def admit(self) -> None:
        """Before a file is created or rewritten. May refuse or wait."""

    def before_losing(self, inode: Inode, path: bytes | None = None, to: bytes | None = None) -> None:
        """Inside the transaction that overwrites `inode`, or takes its name `path`, maybe for `to`."""

    def make_room(self, size: int) -> None:
        """Before a cold file is fetched. May take long."""

    def damaged(self, version: int) -> None:
        """A read found no good copy, and is about to fail. May take long."""

    @property
    def waits_for_remote(self) -> bool:
        """Whether `completed` wants to be called."""

    def completed(self, inode: int) -> None:
        """After a writer closed `inode` or it was renamed, before the call returns. May take long."""
