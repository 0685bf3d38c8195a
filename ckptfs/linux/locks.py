"""File locks between the processes of one store. The kernel drops them when their holder dies."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[int]:
    """Hold the lock on `path`. Without `wait`, raise BlockingIOError if it is taken."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield fd
    finally:
        os.close(fd)


def is_locked(path: Path) -> bool:
    """Say whether somebody holds the exclusive lock on `path`."""
    try:
        with locked(path, shared=True, wait=False):
            return False
    except BlockingIOError:
        return True


def is_shared(path: Path) -> bool:
    """Say whether somebody holds a shared lock on `path`. Those who ask take turns, since asking takes it."""
    try:
        with locked(path.with_stem(f"{path.stem}-asking")), locked(path, wait=False):
            return False
    except BlockingIOError:
        return True


def when_unlocked(path: Path) -> threading.Event:
    """Return an event that is set once nobody holds the exclusive lock on `path`."""
    unlocked, fd = threading.Event(), os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def wait() -> None:
        fcntl.flock(fd, fcntl.LOCK_SH)
        os.close(fd)
        unlocked.set()

    threading.Thread(target=wait, name="lock", daemon=True).start()
    return unlocked
