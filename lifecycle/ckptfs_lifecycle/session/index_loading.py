"""Loads the rest of the index in a writer's background, so that its next saves can use deltas."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from ckptfs.errors import CkptfsError
from ckptfs.store.store import Store

DELAY_SECONDS = 20.0
"""A job that has just started is reading its checkpoint, and needs the catalog for that."""
_PARTS_A_STEP = 4
_PAUSE_SECONDS = 0.1
_WAIT_SECONDS = 1.0


class IndexLoading:
    def __init__(self, store: Store, leads: Callable[[], bool]) -> None:
        self._catalog, self._leads, self._sources = store.catalog, leads, cache(store.sources)
        self._seen = 0

    def step(self) -> float | None:
        """Load a few parts, unless a save is under way. Return the pause, or None once all are loaded."""
        with suppress(CkptfsError):  # Whoever needs the part says what is wrong with it.
            if self._catalog.chunks.parts.is_whole():
                return None
            seen, self._seen = self._seen, self._catalog.changes.newest(urgent=True)
            if seen != self._seen or not self._leads():
                return _WAIT_SECONDS
            self._catalog.chunks.load_more(_PARTS_A_STEP, self._sources())
            return _PAUSE_SECONDS
        return DELAY_SECONDS
