"""Decides when a request is so late that a second one, on another connection, is likely to overtake it."""

import threading
from collections import deque
from statistics import median

LATE = 3
"""A request is late once it has taken this many times as long as its like."""
SOONEST_SECONDS = 1.0
_SAMPLES = 16
_EARNED, _SAVED = 0.1, 8


class Hedges:
    """For one direction of one remote. Thread-safe.

    Every ten requests that succeed earn one hedge, so a link that slows as a whole gets little more load.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)
        self._size = self._seconds = self._credit = 0.0

    def note(self, size: int, seconds: float) -> None:
        with self._lock:
            self._recent.append((size, seconds))
            self._size, self._seconds = map(median, zip(*self._recent, strict=True))
            self._credit = min(_SAVED, self._credit + _EARNED)

    def take(self, size: int, waited: float) -> bool:
        """Say whether to hedge a request now, and if so count the hedge."""
        with self._lock:
            usual = self._seconds * max(1, size / max(self._size, 1))
            due = self._credit >= 1 and waited > max(SOONEST_SECONDS, LATE * usual)
            self._credit -= due
            return due
