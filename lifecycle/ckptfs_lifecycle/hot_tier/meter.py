"""Measures the disk space of the hot files, at a cost in proportion to what changed.

Writes bypass ckptfs, so sizes come from stat. A sealed file is measured once.
"""

import os
import threading

from ckptfs.catalog.hot import HotIndex
from ckptfs.store.hot_files import HotFiles


class Meter:
    def __init__(self, hot_files: HotFiles) -> None:
        self._hot_files = hot_files
        self._index = HotIndex(hot_files.catalog)
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}
        self._total = 0
        self._counted = 0
        self._seen = 0
        self._changing: list[int] = []
        self._promised = 0

    def size(self, hot: int) -> int:
        return self._sizes.get(hot) or self.taken(hot)

    def taken(self, hot: int) -> int:
        return self._stat(hot)[0]

    def promised(self) -> int:
        """Return the bytes that running downloads have yet to write. They are part of the total."""
        if self._promised:
            self.at_most()
        return self._promised

    def at_most(self) -> int:
        """Return an upper bound quickly. It still counts the files removed since the last `exactly`."""
        if len(self._sizes) > 2 * self._counted + 1000:
            return self.exactly()
        with self._lock:
            self._update()
            return self._total

    def at_most_now(self) -> int | None:
        """Return `at_most`, or None if the answer would take a while."""
        if not self._seen or not self._lock.acquire(blocking=False):
            return None
        try:
            self._update()
            return self._total
        finally:
            self._lock.release()

    def exactly(self) -> int:
        with self._lock:
            self._update()
            self._sizes = {hot: self.size(hot) for hot in self._index.all()}
            self._total, self._counted = sum(self._sizes.values()), len(self._sizes)
            return self._total

    def _update(self) -> None:
        self._seen, touched = self._index.touched(self._seen, self._changing)
        self._changing = [hot.id for hot in touched if hot.growing or not hot.complete]
        promised = 0
        for hot in touched:
            taken, length = self._stat(hot.id)
            size = taken if hot.complete else max(taken, length)
            promised += size - taken
            self._total += size - self._sizes.get(hot.id, 0)
            self._sizes[hot.id] = size
        self._promised = promised

    def _stat(self, hot: int) -> tuple[int, int]:
        try:
            found = os.stat(f"{self._hot_files.dir}/{hot}")
        except FileNotFoundError:
            return 0, 0
        return found.st_blocks * 512, found.st_size
