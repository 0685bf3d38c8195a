"""Repeats a call while the remote is unreachable. Every verb is safe to repeat."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptfs.errors import Unreachable
from ckptfs.remote import cancellation
from ckptfs.remote.base import Body, FixedCredentials, NoSuchRoot, ObjectInfo, Remote, Stalled

T = TypeVar("T")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 3.0
_jitter = random.SystemRandom()
"""The global generator belongs to the program that calls the Python API, which may have seeded it."""


class Retrying:
    def __init__(self, inner: Remote, retry_timeout: float, cancel: threading.Event) -> None:
        self.url = inner.url
        self._inner = inner
        self._retry_timeout = retry_timeout
        self._cancel = cancel

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        self.call(lambda: self._inner.put(key, data, exclusive=exclusive))

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        return self.call(lambda: self._inner.get(key, offset, length))

    def delete(self, key: str) -> None:
        self.call(lambda: self._inner.delete(key))

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        listing: Iterator[ObjectInfo] | None = None

        def advance() -> ObjectInfo | None:
            nonlocal listing
            current, listing = listing or self._inner.list(prefix, start_after), None
            found = next(current, None)  # if this raises, the next attempt lists on from the last key
            listing = current
            return found

        while info := self.call(advance):
            start_after = info.key
            yield info

    def call(self, call: Callable[[], T]) -> T:
        """Repeat any request to this remote that is safe to repeat."""
        deadline = None  # counted from the first fault, so that a long upload gets its retries too
        pause = FIRST_PAUSE
        while True:
            cancellation.check(self._cancel, self.url)
            try:
                return call()
            except Unreachable as error:
                cancellation.check(self._cancel, self.url)
                now, first = time.monotonic(), deadline is None
                if deadline is None:  # A stall began before it was noticed, and is still replaced once.
                    deadline = (
                        now + self._retry_timeout - (error.seconds if isinstance(error, Stalled) else 0)
                    )
                futile = isinstance(error, NoSuchRoot | FixedCredentials) and self._retry_timeout != math.inf
                if futile or (now >= deadline and not (first and self._retry_timeout)):
                    raise
            cancellation.pause(min(deadline - now, _jitter.uniform(pause / 2, pause)), self._cancel, self.url)
            pause = min(pause * 2, LONGEST_PAUSE)
