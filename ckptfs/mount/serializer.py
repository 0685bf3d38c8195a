"""Runs the mutating operations one at a time, in the order of their requests.

Any of them may have to wait, for the catalog's write lock or for a disk, and lookups must be answered
meanwhile. The obvious answer is a thread, but switching to it adds a fifth to the cost of a small file. So a
light operation runs on the event loop if the lock is free, and only the others use the thread.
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
_BLOCK_SECONDS = 0.002
"""How long the loop blocks for the thread's result before it awaits it, since awaiting costs more."""
_CHECKPOINT_EVERY = 64
"""One operation in this many always runs in the thread, where a commit may checkpoint SQLite's WAL."""


class Serializer:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog
        self._count = itertools.count(1)
        self._lock = trio.StrictFIFOLock()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._ended = threading.Lock()
        self._ended.acquire()
        threading.Thread(target=self._work, name="operations", daemon=True).start()

    def _work(self) -> None:
        while True:
            operation, outcome = self._jobs.get()
            try:
                outcome.set_result(operation())
            except BaseException as error:
                outcome.set_exception(error)
            self._ended.release()

    async def run(self, operation: Callable[[], T], *, light: bool) -> T:
        """Run an operation after the earlier ones. A `light` operation waits for nothing but the catalog.

        The next operation begins only once this one's caller has gone on to its reply, or to its next
        `await`.
        """
        try:
            self._lock.acquire_nowait()  # To yield here would let a later request overtake this one.
        except trio.WouldBlock:
            await self._lock.acquire()
        try:
            if light and next(self._count) % _CHECKPOINT_EVERY and self._catalog.try_write_lock():
                try:
                    return operation()
                finally:
                    self._catalog.release_write_lock()
            outcome: Future[T] = Future()
            self._jobs.put((operation, outcome))
            if not self._ended.acquire(timeout=_BLOCK_SECONDS):
                await trio.to_thread.run_sync(self._ended.acquire, abandon_on_cancel=True)
            return outcome.result()
        finally:
            self._lock.release()
