"""Running the rules that change things: one at a time, in the order of their requests.

Any of them may have to wait, for the catalog's write lock or for a disk, and lookups must be answered
meanwhile. The plain answer is a thread, but the trip there adds a fifth to the cost of a small file.
So a light rule runs on the loop if it can have the lock at once, and only the others make the trip.
"""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import trio

from ckptfs.catalog.db import Database

T = TypeVar("T")
_STAND_BY_SECONDS = 0.002
"""How long the loop waits for the thread before it leaves, since being called back costs more."""
_CHECKPOINT_TURN = 64
"""One turn in so many goes to the thread regardless, where a commit may checkpoint SQLite's WAL."""


class Turns:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog
        self._count = itertools.count(1)
        self._turn = trio.StrictFIFOLock()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._ended = threading.Lock()
        self._ended.acquire()
        threading.Thread(target=self._work, name="rules", daemon=True).start()

    def _work(self) -> None:
        while True:
            rule, outcome = self._jobs.get()
            try:
                outcome.set_result(rule())
            except BaseException as error:
                outcome.set_exception(error)
            self._ended.release()

    async def run(self, rule: Callable[[], T], *, light: bool) -> T:
        """A `light` rule waits for nothing but the catalog.

        The next rule begins only once this one's caller has gone on to its reply, or to its next `await`.
        """
        try:
            self._turn.acquire_nowait()  # To yield here would let a later request overtake this one.
        except trio.WouldBlock:
            await self._turn.acquire()
        try:
            if light and next(self._count) % _CHECKPOINT_TURN:
                with self._catalog.writing_at_once() as is_free:
                    if is_free:
                        return rule()
            outcome: Future[T] = Future()
            self._jobs.put((rule, outcome))
            if not self._ended.acquire(timeout=_STAND_BY_SECONDS):
                await trio.to_thread.run_sync(self._ended.acquire, abandon_on_cancel=True)
            return outcome.result()
        finally:
            self._turn.release()
