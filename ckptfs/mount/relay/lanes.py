"""Answers a piece of a long write() before it is in the hot file, so that the next piece travels meanwhile.

Without passthrough each byte is copied twice, to the relay and then to the hot file. The kernel sends a long
write() in pieces, one at a time, so the two copies would take turns. It does not say which piece is the last.
But a full piece has a rare size, so the last one is nearly always shorter. That one is answered only when all
are written, and so write() still returns with its bytes in the hot file, or with the error.

The rare write() that ends with a full piece is safe too. Later requests for the file's data queue behind the
piece, in its inode's *lane*, and all others wait until the lanes are empty. If the piece fails, so does each
further write, fsync and close of its handle.
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

_DEPTH = 3
"""A piece that finds this many requests in its lane is answered only when its turn comes."""
Work = Callable[[], None]


class Lanes:
    """Only the thread that is reading requests may call these methods."""

    def __init__(self) -> None:
        self._lanes: dict[int, deque[Work]] = {}
        self._changed = threading.Condition()

    def __contains__(self, node: int) -> bool:
        return node in self._lanes

    def has_room(self, node: int) -> bool:
        return len(self._lanes.get(node, ())) < _DEPTH

    def add(self, node: int, work: Work) -> Work | None:
        """Queue `work` in an inode's lane. If that opens the lane, return what the caller must run for it."""
        with self._changed:
            is_new = node not in self._lanes
            self._lanes.setdefault(node, deque()).append(work)
        return partial(self._work_off, node) if is_new else None

    def wait_until_empty(self) -> None:
        if self._lanes:
            with self._changed:
                self._changed.wait_for(lambda: not self._lanes)

    def _work_off(self, node: int) -> None:
        lane = self._lanes[node]
        while True:
            lane[0]()
            with self._changed:
                lane.popleft()
                if not lane:
                    del self._lanes[node]
                    self._changed.notify_all()
                    return
