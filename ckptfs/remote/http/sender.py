"""Runs a remote's requests: each is watched, can be cancelled, and is hedged if it is for a pack."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ckptfs.remote import cancellation
from ckptfs.remote.base import RemoteOptions
from ckptfs.remote.http.hedging import Hedges
from ckptfs.remote.http.watch import watched

T = TypeVar("T")


def stall_timeout(retry_timeout: float) -> float:
    """Return how long a connection may be silent."""
    return min(max(retry_timeout, 5), 60)


class Sender:
    def __init__(self, spec: RemoteOptions, timeout: float, cancel: threading.Event) -> None:
        self._timeout, self._may_hedge = timeout, not spec.bandwidth
        self._check = partial(cancellation.check, cancel, spec.url)
        self._uploads, self._downloads = Hedges(), Hedges()

    def send(self, request: Callable[[], T]) -> T:
        return watched(request, self._timeout, self._check, lambda _: False)

    def upload(self, request: Callable[[], T], key: str, size: int) -> T:
        return self._hedged(request, self._uploads, key, size)

    def download(self, request: Callable[[], T], key: str, size: int | None) -> T:
        return self._hedged(request, self._downloads, key, size)

    def _hedged(self, request: Callable[[], T], hedges: Hedges, key: str, size: int | None) -> T:
        """Send a late request for a pack a second time. A pack's bytes never change, so either may win."""
        if not (size and key.startswith("packs/") and self._may_hedge):
            return self.send(request)
        started = time.monotonic()
        result = watched(request, self._timeout, self._check, partial(hedges.take, size))
        hedges.note(size, time.monotonic() - started)
        return result
