"""Transactions and locks, on whichever database holds the catalog."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ckptfs.catalog.events import Events
from ckptfs.catalog.locks import Lock, in_order
from ckptfs.catalog.sqlite import Sqlite
from ckptfs.catalog.state import Key
from ckptfs.catalog.transaction import Engine, Transaction
from ckptfs.errors import Interrupted

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres

T = TypeVar("T")
_ATTEMPTS = 10


def retrying(work: Callable[[], T]) -> T:
    """Do again what a dropped connection cut short. Each attempt waits for the server to be back."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return work()
        except Interrupted:
            continue
    return work()


class Database:
    """Threads and processes share it, and with a `server` nodes. A transaction inside another joins it."""

    def __init__(self, directory: Path, server: "Postgres | None" = None) -> None:
        self.directory, self.server = directory, server
        self._engine: Engine = server or Sqlite(directory / "catalog.db")
        self.node = self._engine.node
        self.shared = server is not None
        self.events = Events(self._engine.listen)
        self._current = threading.local()
        self._one_writer = threading.RLock()

    def read(self) -> AbstractContextManager[Transaction]:
        """A consistent view, which holds up no writer."""
        outer = getattr(self._current, "tx", None)
        return nullcontext(outer) if outer else self._transaction(write=False)

    def write(self) -> AbstractContextManager[Transaction]:
        """The one transaction that may write. Keep it short: saves wait for it."""
        outer = getattr(self._current, "tx", None)
        assert not outer or self._current.writing, "a read transaction cannot become a write"
        return nullcontext(outer) if outer else self._transaction(write=True)

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Transaction]:
        with self._one_writer if write else nullcontext(), self._engine.transaction(write=write) as tx:
            self._current.tx, self._current.writing = tx, write
            try:
                yield tx
                self.events.throttle(tx.topics)
            finally:
                self._current.tx = None

    @contextmanager
    def writing_at_once(self) -> Iterator[bool]:
        """Say whether this thread's writes in the block will wait for nothing, and if so keep others out.

        A server's commits always wait. Some writes must be made outside, or SQLite's WAL grows without end.
        """
        if not (isinstance(self._engine, Sqlite) and self._one_writer.acquire(blocking=False)):
            yield False
            return
        with ExitStack() as stack:
            stack.callback(self._one_writer.release)
            if is_seized := self._engine.seize():
                stack.callback(self._engine.release)
            yield is_seized

    @contextmanager
    def lock(self, lock: Lock, *, part: str = "", shared: bool = False, wait: bool = True) -> Iterator[None]:
        """Hold a lock on the whole volume, which ends with its holder. Without `wait`, raise BlockingIOError.

        `part` tells apart the locks of one kind. If the server takes the lock away, this thread's
        transactions fail until the block ends.
        """
        assert not (wait and getattr(self._current, "tx", None)), f"waited for {lock} inside a transaction"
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
        """Set disk space aside for the catalog, if there is room for it."""
        self._engine.keep_ballast()

    def close(self) -> None:
        self.events.close()
        with self._one_writer:
            self._engine.close()
