"""The catalog as a file in the store.

Writers queue on a file lock, not on SQLite's busy handler: that wakes them at once, and it avoids the
corruption that SQLite before 3.51.3 risks when two connections write or checkpoint a WAL together.
"""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from ckptfs.catalog import returning, schema
from ckptfs.catalog.event_sockets import EventSockets
from ckptfs.catalog.events import Receive
from ckptfs.catalog.transaction import Cursor, Mode, Transaction
from ckptfs.errors import BrokenCatalog, UsageError
from ckptfs.linux.locks import locked

BALLAST_BYTES = 32 << 20
WAL_PAGES = 8000
OLDEST = (3, 24, 0)
"""The first version of SQLite with ON CONFLICT in an INSERT."""
_BUSY_SECONDS = 60
_BEGUN = "SELECT 1 FROM sqlite_master WHERE name = 'counter'"
"""0.1.0 made the tables in one transaction and recorded their format in the next, if it lived that long."""
_FAULTS_OF_THE_FILE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR)


def check_library() -> None:
    if sqlite3.sqlite_version_info < OLDEST:
        raise UsageError(
            f"This Python uses SQLite {sqlite3.sqlite_version}, and a store needs {OLDEST[0]}.{OLDEST[1]} "
            "or newer. Upgrade the system's SQLite, or install ckptfs in a Python from conda or uv."
        )


def broken(path: Path, fault: object) -> BrokenCatalog:
    return BrokenCatalog(
        f"The catalog {path} cannot be read ({fault}). Check the disk. If the file is damaged, mount the "
        "remote on a new store, and keep this one, whose hot/ may hold saves that are not durable."
    )


@lru_cache(512)
def _translate(sql: str) -> str:
    return sql.replace("@node", "0").replace("@unless_locked", "")


def _execute(connection: sqlite3.Connection, sql: str, args: Sequence[object]) -> Cursor:
    if "RETURNING" in sql:
        return returning.execute(connection, _translate(sql), args)
    return connection.execute(_translate(sql), args)


def _apply_steps(connection: sqlite3.Connection, found: int) -> None:
    steps = schema.sqlite_script(found)
    connection.executescript(f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {schema.newest()}; COMMIT")


class Sqlite:
    node = 0

    def __init__(self, path: Path) -> None:
        check_library()
        self._path, self._directory = path, os.fspath(path.parent)
        self._ballast = path.with_suffix(".ballast")
        with locked(path.with_suffix(".lock")):
            try:
                self._idle = [self._open()]
            except sqlite3.DatabaseError as error:
                self._explain(error)
                raise broken(path, error) from error
        self._lock_fd = os.open(path.with_suffix(".lock"), os.O_RDWR)
        self._quick: sqlite3.Connection | None = None
        self._has_write_lock = False
        self._sockets = EventSockets(path.parent)

    def _connect(self) -> sqlite3.Connection:
        self._make_room()
        connection = sqlite3.connect(
            self._path,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint = {WAL_PAGES}")
        return connection

    def _open(self) -> sqlite3.Connection:
        """Open the first connection, and create or upgrade the tables. A failure rolls that back."""
        connection = self._connect()
        try:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            if not found and connection.execute(_BEGUN).fetchone():
                found = 1
                connection.execute("PRAGMA user_version = 1")
            if not found:
                _apply_steps(connection, 0)
            elif not schema.is_current(found, str(self._path)):
                self._upgrade(connection, found)
        except BaseException:
            connection.close()
            raise
        return connection

    def _upgrade(self, connection: sqlite3.Connection, found: int) -> None:
        """Apply the missing schema steps, unless another process has the catalog open.

        This locks the whole file, which SQLite refuses while any other connection is open, even an idle one.
        It does not wait, because an older mount's saves are waiting for the lock that the caller holds.
        """
        connection.executescript("PRAGMA busy_timeout = 0; PRAGMA locking_mode = EXCLUSIVE")
        try:
            _apply_steps(connection, found)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                raise schema.in_use(found, str(self._path), "on this machine") from None
            raise schema.failed(found, str(self._path), str(error)) from error
        connection.executescript(
            f"PRAGMA locking_mode = NORMAL; BEGIN IMMEDIATE; COMMIT; PRAGMA busy_timeout = {_BUSY_SECONDS}000"
        )

    def _make_room(self) -> None:
        """Free some reserved space when the disk is nearly full, so that deleting files still works."""
        disk = os.statvfs(self._directory)
        if disk.f_bavail * disk.f_frsize < BALLAST_BYTES // 8:
            with suppress(FileNotFoundError):
                left = self._ballast.stat().st_size
                os.truncate(self._ballast, max(0, left - BALLAST_BYTES // 8))

    def keep_ballast(self) -> None:
        disk = os.statvfs(self._directory)
        if disk.f_bavail * disk.f_frsize > 2 * BALLAST_BYTES:
            with suppress(OSError), self._ballast.open("ab") as file:
                if file.tell() < BALLAST_BYTES:
                    os.posix_fallocate(file.fileno(), 0, BALLAST_BYTES)

    def _explain(self, error: sqlite3.DatabaseError) -> None:
        """Raise an error a user can act on, unless this is a bug. A broken page can show in any query."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            raise OSError(errno.ENOSPC, "No space left for the catalog", str(self._path)) from error
        if code in _FAULTS_OF_THE_FILE:
            raise broken(self._path, error) from error

    def _take(self) -> sqlite3.Connection:
        with suppress(IndexError):
            return self._idle.pop()
        try:
            return self._connect()
        except sqlite3.DatabaseError as error:
            self._explain(error)
            raise

    def try_write_lock(self) -> bool:
        """Take the write lock if it is free. While it is held, commits run no WAL checkpoint."""
        if self._quick is None:
            self._quick = self._take()
            self._quick.execute("PRAGMA wal_autocheckpoint = 0")
        with suppress(BlockingIOError):
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._has_write_lock = True
        return self._has_write_lock

    def release_write_lock(self) -> None:
        self._has_write_lock = False
        fcntl.flock(self._lock_fd, fcntl.LOCK_UN)

    @contextmanager
    def transaction(self, mode: Mode) -> Iterator[Transaction]:
        write = mode.writes
        quick = self._quick if write and self._has_write_lock else None
        connection = quick or self._take()
        try:
            if write and not quick:
                fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
            if write:
                self._make_room()
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            tx = Transaction(
                partial(_execute, connection),
                lambda sql, rows: connection.executemany(_translate(sql), rows),
                self.node,
            )
            yield tx
            if tx.counted:
                connection.execute("UPDATE counter SET last = ?", (tx.counted,))
            connection.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            self._explain(error)
            raise
        finally:
            try:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")
                if not quick:
                    self._idle.append(connection)
            finally:
                if write and not quick:
                    fcntl.flock(self._lock_fd, fcntl.LOCK_UN)
        if tx.topics:
            self._sockets.send(tx.topics)

    def listen(self) -> AbstractContextManager[Receive]:
        return self._sockets.listen()

    def lock(self, name: str, *, shared: bool, wait: bool) -> AbstractContextManager[object]:
        return locked(self._path.with_name(f"{name}.lock"), shared=shared, wait=wait)

    def sync(self) -> None:
        """Sync the WAL. SQLite syncs the main file itself, at each WAL checkpoint."""
        fd = os.open(f"{self._path}-wal", os.O_RDONLY)
        try:
            os.fdatasync(fd)
        finally:
            os.close(fd)

    def close(self) -> None:
        fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
        try:
            if self._quick:
                self._quick.close()
            while self._idle:
                self._idle.pop().close()
        finally:
            os.close(self._lock_fd)
