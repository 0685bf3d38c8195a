"""Repeats a call while the remote is unreachable. Every verb is safe to repeat."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptfs.errors import Cancelled, Unreachable
from ckptfs.remote.base import Buffer, FixedCredentials, NoSuchRoot, ObjectInfo, Remote

T = TypeVar("T")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 3.0


class Retrying:
    def __init__(self, inner: Remote, patience: float, cancel: threading.Event) -> None:
        self.url = inner.url
        self._inner = inner
        self._patience = patience
        self._cancel = cancel

    def put(self, key: str, data: Buffer, *, exclusive: bool = False) -> None:
        self._persist(lambda: self._inner.put(key, data, exclusive=exclusive))

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        return self._persist(lambda: self._inner.get(key, offset, length))

    def delete(self, key: str) -> None:
        self._persist(lambda: self._inner.delete(key))

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        listing: Iterator[ObjectInfo] | None = None

        def advance() -> ObjectInfo | None:
            nonlocal listing
            current, listing = listing or self._inner.list(prefix, start_after), None
            found = next(current, None)  # if this raises, the next attempt lists on from the last key
            listing = current
            return found

        while info := self._persist(advance):
            start_after = info.key
            yield info

    def _persist(self, call: Callable[[], T]) -> T:
        deadline = None  # counted from the first fault, so that a long upload gets its retries too
        pause = FIRST_PAUSE
        while not self._cancel.is_set():
            try:
                return call()
            except Unreachable as error:
                deadline = deadline or time.monotonic() + self._patience
                left = deadline - time.monotonic()
                futile = isinstance(error, NoSuchRoot | FixedCredentials) and self._patience != math.inf
                if (left <= 0 or futile) and not self._cancel.is_set():
                    raise
            self._cancel.wait(min(left, random.uniform(pause / 2, pause)))
            pause = min(pause * 2, LONGEST_PAUSE)
        raise Cancelled(f"Stopped waiting for {self.url}.")
