"""Transactions, locks and events, on whichever database holds the catalog."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ckptfs.catalog.events import Events
from ckptfs.catalog.locks import Lock, in_order
from ckptfs.catalog.sqlite import Sqlite
from ckptfs.catalog.state import Key
from ckptfs.catalog.transaction import Conflict, Engine, Mode, Transaction
from ckptfs.errors import Interrupted

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres

T = TypeVar("T")
_ATTEMPTS = 10
_CONCURRENT_ATTEMPTS = {Mode.OWN_FILES: 1, Mode.PACKS: 3}
"""Packs conflict when nodes store the same chunk at once, and the next attempt finds it there."""


def retrying(work: Callable[[], T]) -> T:
    """Call `work`, and again if a dropped connection interrupts it. Each attempt waits for the server."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return work()
        except Interrupted:
            continue
    return work()


class _Current(threading.local):
    """A thread's open transaction, as a context that nested ones join."""

    joined: "nullcontext[Transaction] | None" = None
    writing = False


class Database:
    """Shared by threads and processes, and with a `server` by nodes. A nested transaction joins the outer."""

    def __init__(self, directory: Path, server: "Postgres | None" = None) -> None:
        self.directory, self.server = directory, server
        self._engine: Engine = server or Sqlite(directory / "catalog.db")
        self.node = self._engine.node
        self.shared = server is not None
        self.events = Events(self._engine.listen)
        self._current = _Current()
        self._one_writer = threading.RLock()

    def read(self, *, exact: bool = False) -> AbstractContextManager[Transaction]:
        """Open a consistent view, which blocks no writer. An `exact` one is as of its `last_id`."""
        return self._current.joined or self._transaction(Mode.EXACT_READ if exact else Mode.READ)

    def write(self) -> AbstractContextManager[Transaction]:
        """Open a write transaction. Only one runs at a time, so keep it short: saves wait for it."""
        outer = self._current.joined
        assert not outer or self._current.writing, "a read transaction cannot become a write"
        return outer or self._transaction(Mode.WRITE)

    def concurrently(self, work: Callable[[], T], mode: Mode = Mode.OWN_FILES) -> T:
        """Call `work` in a write transaction for which no other node's save waits.

        Each statement may see what others have committed since the last. If that causes a conflict, `work` is
        called again, in the end under the writers' lock. docs/internals/format.md says what may run this way.
        """
        for _ in range(_CONCURRENT_ATTEMPTS[mode] if self.shared and not self._current.joined else 0):
            with suppress(Conflict), self._transaction(mode):
                return work()
        with self.write():
            return work()

    def require_alone(self) -> None:
        """Have the write transaction start again under the writers' lock, unless it has that."""
        with self.write() as tx:
            tx.require_alone()

    def outside(self, work: Callable[[], T]) -> T:
        """Call `work` outside this thread's read transaction, if it has one, so that `work` may write."""
        if not self._current.joined:
            return work()
        assert not self._current.writing, "waited for the remote inside a write transaction"
        with ThreadPoolExecutor(1, "outside") as pool:
            return pool.submit(work).result()

    @contextmanager
    def _transaction(self, mode: Mode) -> Iterator[Transaction]:
        in_turn = self._one_writer if mode in (Mode.WRITE, Mode.OWN_FILES) else nullcontext()
        with in_turn, self._engine.transaction(mode) as tx:
            self._current.joined, self._current.writing = nullcontext(tx), mode.writes
            try:
                yield tx
                self.events.throttle(tx.topics)
            finally:
                self._current.joined = None

    def try_write_lock(self) -> bool:
        """Take the write lock if that needs no wait, and keep it across transactions until it is released.

        With PostgreSQL it is never taken, because commits wait for the server. With SQLite, commits under it
        run no WAL checkpoint, so some writes must be made without it, or the WAL grows without end.
        """
        has_lock = False
        if isinstance(self._engine, Sqlite) and self._one_writer.acquire(blocking=False):
            try:
                has_lock = self._engine.try_write_lock()
            finally:
                if not has_lock:
                    self._one_writer.release()
        return has_lock

    def release_write_lock(self) -> None:
        assert isinstance(self._engine, Sqlite)
        try:
            self._engine.release_write_lock()
        finally:
            self._one_writer.release()

    @contextmanager
    def lock(self, lock: Lock, *, part: str = "", shared: bool = False, wait: bool = True) -> Iterator[None]:
        """Hold a lock on the whole volume, which ends with its holder. Without `wait`, raise BlockingIOError.

        `part` tells apart the locks of one kind. If the server takes the lock away, this thread's
        transactions fail until the block ends.
        """
        assert not (wait and self._current.joined), f"waited for {lock} inside a transaction"
        with (
            in_order(self.directory, lock, waits=wait, shared=shared),
            self._engine.lock(lock.name_of(part), shared=shared, wait=wait),
        ):
            yield

    def get(self, key: Key[T]) -> T:
        def read() -> T:
            with self.read() as tx:
                return tx.get(key)

        return retrying(read)

    def set(self, key: Key[T], value: T | None) -> None:
        def write() -> None:
            with self.write() as tx:
                tx.set(key, value)

        retrying(write)

    def sync(self) -> None:
        """Make every commit so far survive power loss."""
        self._engine.sync()

    def keep_ballast(self) -> None:
        """Reserve disk space for the catalog, if there is room, so that it still works on a full disk."""
        self._engine.keep_ballast()

    def close(self) -> None:
        self.events.close()
        with self._one_writer:
            self._engine.close()
