"""Connections and transactions.

Writers queue on a file lock, not on SQLite's busy handler: that wakes them at once, and it avoids the
corruption that SQLite before 3.51.3 risks when two connections write or checkpoint a WAL together.
"""

import errno
import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ckptfs.catalog import schema
from ckptfs.errors import Damaged
from ckptfs.locks import locked

BALLAST_BYTES = 32 << 20
WAL_PAGES = 8000


class Transaction:
    """One connection, inside a transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, sql: str, *args: object) -> int:
        """Run a statement and return how many rows it changed."""
        return self._connection.execute(sql, args).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(sql, rows)

    def rows(self, sql: str, *args: object) -> list[Any]:
        return self._connection.execute(sql, args).fetchall()

    def stream(self, sql: str, *args: object) -> Iterator[Any]:
        """Like `rows`, for results that may not fit in memory."""
        return self._connection.execute(sql, args)

    def row(self, sql: str, *args: object) -> Any:
        """The first row, or None."""
        found = self.rows(sql, *args)
        return found[0] if found else None

    def value(self, sql: str, *args: object) -> Any:
        """The first column of the first row, or None."""
        found = self.rows(sql, *args)
        return found[0][0] if found else None

    def column(self, sql: str, *args: object) -> list[Any]:
        return [row[0] for row in self._connection.execute(sql, args)]

    def next_id(self) -> int:
        """A number never handed out before. All ids come from here, so they also order events."""
        return int(self.value("UPDATE counter SET last = last + 1 RETURNING last"))

    def last_id(self) -> int:
        return int(self.value("SELECT last FROM counter"))

    def get(self, key: str, default: Any = None) -> Any:
        """Read one of the store's small facts."""
        text = self.value("SELECT value FROM facts WHERE key = ?", key)
        return default if text is None else json.loads(text)

    def set(self, key: str, value: object) -> None:
        self.run(
            "INSERT INTO facts VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value",
            key,
            json.dumps(value),
        )

    def changed(self, kind: str, name: bytes) -> None:
        """Note that the next snapshot must look at this record again."""
        self.run(
            "INSERT INTO changes VALUES (?, ?, ?) ON CONFLICT (kind, name) DO UPDATE SET id = excluded.id",
            kind,
            name,
            self.next_id(),
        )


class Database:
    """The catalog file, shared by threads and processes. A transaction inside another joins it."""

    def __init__(self, path: Path, *, scratch: bool = False) -> None:
        self.path = path
        self._lock_path = path.with_suffix(".lock")
        self._ballast = path.with_suffix(".ballast")
        self._idle: list[sqlite3.Connection] = []
        self._current = threading.local()
        self._thread_lock = threading.Lock()
        with locked(self._lock_path):
            try:
                self._idle.append(self._connect())
                schema.upgrade(self._idle[0], path, scratch=scratch)
            except sqlite3.DatabaseError as error:
                raise Damaged(
                    f"The catalog {path} cannot be read ({error}). Check the disk; "
                    "if the file is broken, mount the remote on a new store."
                ) from error
        self._lock_fd = os.open(self._lock_path, os.O_RDWR)

    def _connect(self) -> sqlite3.Connection:
        self._make_room()
        connection = sqlite3.connect(
            self.path, timeout=60, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint = {WAL_PAGES}")
        return connection

    def _make_room(self) -> None:
        """Give up the ballast when the disk is nearly full, so that deleting files still works."""
        disk = os.statvfs(self.path.parent)
        if disk.f_bavail * disk.f_frsize < BALLAST_BYTES // 8:
            with suppress(FileNotFoundError):
                left = self._ballast.stat().st_size
                os.truncate(self._ballast, max(0, left - BALLAST_BYTES // 8))

    def keep_ballast(self) -> None:
        """Set disk space aside for the catalog, if there is room for it."""
        disk = os.statvfs(self.path.parent)
        if disk.f_bavail * disk.f_frsize > 2 * BALLAST_BYTES:
            with suppress(OSError), self._ballast.open("ab") as file:
                if file.tell() < BALLAST_BYTES:
                    os.posix_fallocate(file.fileno(), 0, BALLAST_BYTES)

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Transaction]:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            connection.execute(begin)
            self._current.tx = tx = Transaction(connection)
            yield tx
            connection.execute("COMMIT")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, "No space left for the catalog", str(self.path)) from error
            raise
        finally:
            self._current.tx, self._current.writing = None, False
            if connection.in_transaction:
                connection.execute("ROLLBACK")
            self._idle.append(connection)

    def read(self) -> AbstractContextManager[Transaction]:
        """A consistent view, which holds up no writer."""
        outer = getattr(self._current, "tx", None)
        return nullcontext(outer) if outer else self._transaction("BEGIN")

    def write(self) -> AbstractContextManager[Transaction]:
        """The one transaction that may write. Keep it short: saves wait for it."""
        outer = getattr(self._current, "tx", None)
        assert not outer or self._current.writing, "a read transaction cannot become a write"
        return nullcontext(outer) if outer else self._writing()

    @contextmanager
    def _writing(self) -> Iterator[Transaction]:
        with self._exclusive():
            self._make_room()
            with self._transaction("BEGIN IMMEDIATE") as tx:
                self._current.writing = True
                yield tx

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._thread_lock:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._lock_fd, fcntl.LOCK_UN)

    def get(self, key: str, default: Any = None) -> Any:
        with self.read() as tx:
            return tx.get(key, default)

    def set(self, key: str, value: object) -> None:
        with self.write() as tx:
            tx.set(key, value)

    def sync(self) -> None:
        """Make every commit so far survive power loss. Checkpoints sync the main file themselves."""
        fd = os.open(f"{self.path}-wal", os.O_RDONLY)
        try:
            os.fdatasync(fd)
        finally:
            os.close(fd)

    def close(self) -> None:
        with self._exclusive():
            while self._idle:
                self._idle.pop().close()
        os.close(self._lock_fd)
