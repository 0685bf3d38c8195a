"""Finds how many requests to keep in flight.

A cloud store limits each connection and answers each request late, so the rate is proportional to the
requests in flight, until the link or this machine is full. The window grows for as long as that holds.
"""

import math
import resource
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from ckptfs.errors import Unreachable

T = TypeVar("T")
R = TypeVar("R")

FEWEST, FIRST, MOST = 4, 32, 256
MEASURED_BYTES = 256 << 10
"""A smaller request says nothing about the link's rate."""
LONG_SECONDS = 10.0
"""Requests that take longer than this are only sharing a link that fewer of them would fill."""
GAIN = 1.2
"""A larger window is kept if it is this many times as fast."""
RESTING_ROUNDS = 16
_DESCRIPTORS = 8  # For each request: its socket, the watcher's copy, and as many again for all else.


class Round(NamedTuple):
    """What was seen of the requests that began under one limit."""

    limit: int
    peak: int = 0
    """The most that were in flight."""
    requests: int = 0
    size: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return min(self.peak, self.limit) * self.size / max(self.seconds, 1e-9)


def next_limit(ended: Round, smaller: Round | None) -> int:
    """Return the limit to try after a round. `smaller` is the round before it, if the limit grew then."""
    if ended.seconds > LONG_SECONDS * ended.requests:
        return ended.limit // 2
    if ended.peak <= ended.limit // 2:  # Something else holds the caller back.
        return ended.limit
    if smaller and ended.rate < GAIN * smaller.rate:
        return smaller.limit
    return ended.limit * (4 if ended.limit == FIRST else 2)


class Window:
    """The limit for one direction of one link. Callers keep to it themselves. Thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most = max(FEWEST, min(MOST, descriptors // _DESCRIPTORS))
        self._clock = clock
        self._lock = threading.Lock()
        self._round = Round(min(FIRST, self.most))
        self._smaller: Round | None = None
        self._number = self._rests_until = self._flying = 0

    @property
    def limit(self) -> int:
        return self._round.limit

    @contextmanager
    def request(self, size: int) -> Iterator[None]:
        """Measure a request of about `size` bytes, with its retries and its wait for `bandwidth`."""
        with self._lock:
            self._flying += 1
            self._round = self._round._replace(peak=max(self._round.peak, self._flying))
            number, started = self._number, self._clock()
        try:
            yield
        except Unreachable:
            with self._lock:
                if number == self._number:
                    self._begin(self.limit // 2)
            raise
        else:
            with self._lock:
                if number == self._number and size >= MEASURED_BYTES:
                    self._note(size, self._clock() - started)
        finally:
            with self._lock:
                self._flying -= 1

    def _note(self, size: int, seconds: float) -> None:
        limit, peak, requests, total, spent = self._round
        ended = self._round = Round(limit, peak, requests + 1, total + size, spent + seconds)
        if ended.requests >= max(FEWEST, limit // 4):
            wanted = next_limit(ended, self._smaller)
            self._begin(min(wanted, limit) if self._number < self._rests_until else wanted)
            self._smaller = ended if self.limit > limit else None
            if self.limit < limit:
                self._rests_until = self._number + RESTING_ROUNDS

    def _begin(self, limit: int) -> None:
        self._round, self._smaller = Round(max(FEWEST, min(limit, self.most))), None
        self._number += 1

    def map(
        self, work: Callable[[T], R], items: Iterable[T], most: int, held: float = math.inf
    ) -> Iterator[R]:
        """Yield each item's result, in order, with as many under way as the window and `most` allow.

        A slow item delays no others, unless `held` are under way or are waiting behind it to be yielded.
        """
        futures: deque[Future[R]] = deque()
        running: set[Future[R]] = set()
        pool = ThreadPoolExecutor(max(1, min(most, self.most)), "stream")
        try:
            for item in items:
                futures.append(pool.submit(work, item))
                running.add(futures[-1])
                while len(running) >= min(most, self.limit) and running:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    for future in ended:
                        future.result()  # A failure stops the rest at once.
                while futures and (futures[0].done() or len(futures) >= held):
                    running.discard(futures[0])
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


_links: dict[str, tuple[Window, Window]] = {}


def windows_of(url: str) -> tuple[Window, Window]:
    """Return a remote's windows for uploads and downloads. What they learn lasts as long as the process."""
    return _links.setdefault(url, (Window(), Window()))
