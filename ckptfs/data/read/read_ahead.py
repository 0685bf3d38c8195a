"""Decides how much of a cold file to fetch beyond what is being read."""

import time
from collections.abc import Callable

TRIAL_BYTES = 32 << 20
"""A program that has read no more than this may want only a header and a tensor."""
GROWTH = 8
STREAK_SECONDS = 5.0
SLICE, SLICE_AHEAD = 0.3, 32
"""A rank that has read no more than this share of a file may want only its own slice. It reads 1/32 ahead."""


class Streak:
    """Remembers that a file has just been loaded, so that the next shard need not start slowly too."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._until = 0.0

    def extend(self) -> None:
        self._until = self._clock() + STREAK_SECONDS

    @property
    def is_on(self) -> bool:
        return self._clock() < self._until


class ReadAhead:
    """For one file of `size` bytes, and at most `most` bytes ahead. A mount's files share the `streak`."""

    def __init__(self, size: int, most: int, streak: Streak, *, shared: bool = False) -> None:
        """A file is `shared` if other nodes may each be reading another part of it."""
        self._size, self._most, self._streak, self._shared = size, most, streak, shared
        self._runs: dict[int, int] = {}  # How much was read without a gap up to each offset.
        self._consumed = 0

    def after(self, offset: int, size: int) -> tuple[int, int]:
        """Note a read, and return the offset and size of what to fetch next."""
        end, run = offset + size, self._runs.get(offset, 0)
        self._consumed += size * (end not in self._runs)
        self._runs[end] = run + size
        may_be_slice = self._shared and self._consumed <= SLICE * self._size
        if self._consumed > TRIAL_BYTES and self._consumed * GROWTH >= self._size and not may_be_slice:
            self._streak.extend()
        if self._consumed > size and self._streak.is_on:  # The first read may be for the header alone.
            ahead = self._most
        elif may_be_slice:
            limit = self._most if self._consumed > TRIAL_BYTES else TRIAL_BYTES
            return end, min(limit, GROWTH * run, self._size // SLICE_AHEAD)
        elif self._consumed > TRIAL_BYTES:
            ahead = min(self._most, GROWTH * self._consumed)
        else:
            return end, min(TRIAL_BYTES, GROWTH * run)
        # Tensors are not always loaded in the order of the file.
        return (0, self._size) if ahead >= 2 * self._size else (end, ahead)
