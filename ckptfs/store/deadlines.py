"""When to give up waiting for uploads."""

import math
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptfs.catalog.db import retrying
from ckptfs.catalog.state import PACKS_COPIED, SNAPSHOT
from ckptfs.errors import CkptfsError
from ckptfs.linux.supervisor import Supervisor
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration

_CATALOG_READS = 20
"""How many times the catalog is read in the length of a deadline. Adding up its packs is costly."""
_CHECK_SECONDS = 0.25


class Deadline:
    """A fixed number of seconds from now. With None it never passes."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = math.inf if seconds is None else seconds
        self._since = time.monotonic()

    def __str__(self) -> str:
        return format_duration(self.seconds)

    def note(self, done: int, total: int) -> None:
        """Record a publisher's progress, which makes no difference to a fixed deadline."""

    def passed(self) -> bool:
        return time.monotonic() - self._since > self.seconds

    def next_check(self) -> float:
        """Return how long a waiter may sleep before it reports progress and calls `passed` again."""
        return min(_CHECK_SECONDS, max(0.02, self._since + self.seconds - time.monotonic()))


class WhileMoving(Deadline):
    """A deadline that starts again whenever uploads make progress.

    A publisher's own count is not enough: each retry counts from zero, including data that needs no upload,
    and so seems to progress for ever. A count is progress only if it leaves fewer bytes than any since the
    last snapshot. A pack that has reached a remote is progress too, and is the only sign of it from a replica
    or another node.
    """

    def __init__(self, store: Store, seconds: float) -> None:
        super().__init__(seconds)
        self._catalog = store.catalog
        self._read_at = self._since
        self._least_left = math.inf
        self._snapshot: object = None
        self._packed = self._copied = 0

    def __str__(self) -> str:
        return f"{super().__str__()} without progress"

    def renew(self) -> None:
        self._since = time.monotonic()

    def note(self, done: int, total: int) -> None:
        if total - done < self._least_left:
            self._least_left, self._since = total - done, time.monotonic()

    def passed(self) -> bool:
        if time.monotonic() - self._read_at > self.seconds / _CATALOG_READS or super().passed():
            retrying(self._read_progress)
        return super().passed()

    def _read_progress(self) -> None:
        with self._catalog.read() as tx:
            snapshot, copied = tx.get(SNAPSHOT), tx.get(PACKS_COPIED)
            packed = self._catalog.chunks.savings().packed
        self._read_at = time.monotonic()
        if snapshot != self._snapshot:
            self._least_left = math.inf
        if snapshot != self._snapshot or packed > self._packed or copied > self._copied:
            self._since = self._read_at
        self._snapshot, self._packed, self._copied = snapshot, packed, copied


Timeout = Deadline | float | None
"""A deadline that is already running, or seconds from now, or no limit."""


def as_deadline(timeout: Timeout) -> Deadline:
    return timeout if isinstance(timeout, Deadline) else Deadline(timeout)


def for_drain(store: Store, timeout: float | None = None) -> Deadline:
    """Return a drain's deadline. A limit that the user gave is fixed, and the default only ends a stall."""
    settings = store.settings
    if timeout is None and "drain_timeout" not in settings.given:
        return WhileMoving(store, settings.drain_timeout)
    return Deadline(settings.drain_timeout if timeout is None else timeout)


@contextmanager
def alarm(deadline: Deadline) -> Iterator[threading.Event]:
    """Yield an event that is set when the deadline passes, for work that is cancelled by an event."""
    late, loop = threading.Event(), Supervisor("deadline")

    def watch() -> float | None:
        with suppress(CkptfsError):  # The work meets the same fault, and reports it.
            if deadline.passed():
                late.set()
        return None if late.is_set() else deadline.next_check()

    loop.repeat(watch, delay=deadline.next_check())
    try:
        yield late
    finally:
        loop.stop()


def how_to_finish(store: Store) -> str:
    return f"To finish, run `ckptfs sync --store {shlex.quote(str(store.path))}` on this node."
