"""The named locks of a store and of its volume, and the one order in which they may be waited for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from pathlib import Path

from ckptfs.linux.locks import is_locked, locked

_held = threading.local()


class Lock(IntEnum):
    """A thread that holds one of these may wait only for a later one. That rules out deadlocks."""

    JOBS = auto()
    """Shared by each `ckptfs run`, so that the one that mounted can wait for the others."""
    OWNER = auto()
    """Held by a mount's processes, or by a command that writes without a mount."""
    MOUNT = auto()
    """Held by the relay. It tells a live mount from a dead one."""
    ENDING = auto()
    """Held by the relay while it drains."""
    JOB = auto()
    """One for each job of `ckptfs run`, held while it runs."""
    PLAIN_JOB = auto()
    """Shared by each `run --no-fuse` while its job runs. It outlasts a watcher that dies."""
    ATTACH = auto()
    """Makes one node of a cluster at a time claim or release the lease."""
    GC = auto()
    IMPORT = auto()
    RESTORE = auto()
    """Shared. It tells gc that a restore's references are still needed."""
    REPLICA = auto()
    """One for each replica, held while copying to it."""
    PUBLISH = auto()
    PACKING = auto()
    """Shared. It tells gc that an upload is under way."""
    SURVEY = auto()
    """Held by whoever classifies or moves checkpoints."""
    HISTORY = auto()
    EVICT = auto()
    REAP = auto()
    """Keeps unused versions from being deleted between reading the tree and referring to them."""
    INDEX = auto()
    """Held while loading a few parts of the whole index, so that no two nodes fetch the same."""
    CATALOG = auto()
    """Held by each write transaction."""

    def name_of(self, part: str = "") -> str:
        return self.name.lower() + (part and f"-{part}")

    def path_in(self, store: Path, part: str = "") -> Path:
        return store / f"{self.name_of(part)}.lock"


@contextmanager
def in_order(store: Path, lock: Lock, *, waits: bool, shared: bool) -> Iterator[None]:
    """Count `lock` among this thread's, and assert that waiting for it keeps to the order."""
    held: list[tuple[Path, Lock]] = vars(_held).setdefault("locks", [])
    later = [other for place, other in held if place == store and other >= lock + shared]
    assert not (waits and later), f"waited for the lock {lock.name} while holding {later[0].name}"
    held.append((store, lock))
    try:
        yield
    finally:
        held.remove((store, lock))


@contextmanager
def store_lock(
    store: Path, lock: Lock, *, part: str = "", shared: bool = False, wait: bool = True
) -> Iterator[int]:
    """Hold a lock of this node alone, and yield its descriptor. Without `wait`, raise BlockingIOError."""
    with (
        in_order(store, lock, waits=wait, shared=shared),
        locked(lock.path_in(store, part), shared=shared, wait=wait) as fd,
    ):
        yield fd


def is_held(store: Path, lock: Lock) -> bool:
    """Say whether a process of this node holds a store's lock exclusively."""
    return (path := lock.path_in(store)).exists() and is_locked(path)
