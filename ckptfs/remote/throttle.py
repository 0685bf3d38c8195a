"""Holds the average rate to and from a remote to a limit, by spacing whole requests."""

import threading
import time
from collections.abc import Iterator

from ckptfs.remote import cancellation
from ckptfs.remote.base import Body, ObjectInfo, Parts, Remote

SMALL = 16 << 10
"""A transfer this small counts but never waits, so that a lease is not renewed behind a queue of packs."""


class Pace:
    """Limits the rate in one direction of a link."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._free_at = -float("inf")
        self._lock = threading.Lock()

    def book(self, size: int, now: float) -> float:
        """Book the link for `size` bytes, and say how long to wait for that turn."""
        with self._lock:
            start = max(now, self._free_at)
            self._free_at = start + size / self._rate
        return start - now if size > SMALL else 0.0

    def refund(self, size: int) -> None:
        with self._lock:
            self._free_at -= size / self._rate


_links: dict[tuple[str, int], tuple[Pace, Pace]] = {}
"""The upload and download limits of each remote, shared by all the times that a process opens it."""


class Throttled:
    def __init__(self, inner: Remote, rate: int, cancel: threading.Event) -> None:
        self.url = inner.url
        self._inner = inner
        self._up, self._down = _links.setdefault((inner.url, rate), (Pace(rate), Pace(rate)))
        self._cancel = cancel

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        self._wait(self._up, len(Parts.of(data)))
        self._inner.put(key, data, exclusive=exclusive)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        if length is None:
            data = self._inner.get(key, offset)
            self._wait(self._down, len(data))
            return data
        self._wait(self._down, length)
        return self._inner.get(key, offset, length)

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        return self._inner.list(prefix, start_after)

    def delete(self, key: str) -> None:
        self._inner.delete(key)

    def _wait(self, pace: Pace, size: int) -> None:
        try:
            cancellation.pause(pace.book(size, time.monotonic()), self._cancel, self.url)
        except BaseException:  # Later calls must not queue behind one that was given up.
            pace.refund(size)
            raise
