"""The catalog as a file in the store.

Writers queue on a file lock, not on SQLite's busy handler: that wakes them at once, and it avoids the
corruption that SQLite before 3.51.3 risks when two connections write or checkpoint a WAL together.
"""

import errno
import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from ckptfs.catalog import schema
from ckptfs.catalog.transaction import Transaction
from ckptfs.errors import BrokenCatalog
from ckptfs.locks import locked

BALLAST_BYTES = 32 << 20
WAL_PAGES = 8000
_FAULTS_OF_THE_FILE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR)


def broken(path: Path, fault: object) -> BrokenCatalog:
    return BrokenCatalog(
        f"The catalog {path} cannot be read ({fault}). Check the disk. If the file is damaged, mount the "
        "remote on a new store, and keep this one, whose hot/ may hold saves that are not durable."
    )


@lru_cache(512)
def _translate(sql: str) -> str:
    return sql.replace("@node", "0")


class Sqlite:
    node = 0

    def __init__(self, path: Path, *, scratch: bool) -> None:
        """A `scratch` catalog ends with its command, so it needs no record of migrations."""
        self._path = path
        self._ballast = path.with_suffix(".ballast")
        self._idle: list[sqlite3.Connection] = []
        with locked(path.with_suffix(".lock")):
            try:
                self._idle.append(self._connect())
                self._upgrade(self._idle[0], scratch=scratch)
            except sqlite3.DatabaseError as error:
                raise broken(path, error) from error
        self._lock_fd = os.open(path.with_suffix(".lock"), os.O_RDWR)

    def _connect(self) -> sqlite3.Connection:
        self._make_room()
        connection = sqlite3.connect(
            self._path, timeout=60, isolation_level=None, check_same_thread=False, cached_statements=512
        )
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint = {WAL_PAGES}")
        return connection

    def _upgrade(self, connection: sqlite3.Connection, *, scratch: bool) -> None:
        if schema.is_current(connection.execute("PRAGMA user_version").fetchone()[0], str(self._path)):
            return
        if scratch:
            connection.executescript(";".join(["BEGIN", *schema.statements(), "COMMIT"]))
        else:
            _migrate(connection)
        connection.execute(f"PRAGMA user_version = {schema.VERSION}")

    def _make_room(self) -> None:
        """Give up the ballast when the disk is nearly full, so that deleting files still works."""
        disk = os.statvfs(self._path.parent)
        if disk.f_bavail * disk.f_frsize < BALLAST_BYTES // 8:
            with suppress(FileNotFoundError):
                left = self._ballast.stat().st_size
                os.truncate(self._ballast, max(0, left - BALLAST_BYTES // 8))

    def keep_ballast(self) -> None:
        disk = os.statvfs(self._path.parent)
        if disk.f_bavail * disk.f_frsize > 2 * BALLAST_BYTES:
            with suppress(OSError), self._ballast.open("ab") as file:
                if file.tell() < BALLAST_BYTES:
                    os.posix_fallocate(file.fileno(), 0, BALLAST_BYTES)

    def _explain(self, error: sqlite3.DatabaseError) -> None:
        """Raise what a user can act on, unless the error is a bug. A broken page can show in any query."""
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

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[Transaction]:
        connection = self._take()
        try:
            if write:
                fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
                self._make_room()
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            tx = Transaction(
                lambda sql, args: connection.execute(_translate(sql), args),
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
                self._idle.append(connection)
            finally:
                if write:
                    fcntl.flock(self._lock_fd, fcntl.LOCK_UN)

    def lock(self, name: str, *, shared: bool, wait: bool) -> AbstractContextManager[object]:
        return locked(self._path.with_name(f"{name}.lock"), shared=shared, wait=wait)

    def sync(self) -> None:
        """Checkpoints sync the main file themselves."""
        fd = os.open(f"{self._path}-wal", os.O_RDONLY)
        try:
            os.fdatasync(fd)
        finally:
            os.close(fd)

    def close(self) -> None:
        fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
        try:
            while self._idle:
                self._idle.pop().close()
        finally:
            os.close(self._lock_fd)


def _migrate(connection: sqlite3.Connection) -> None:
    import sqlite_utils  # Slow to import, and rarely needed.

    migrations = sqlite_utils.Migrations("ckptfs")

    @migrations()
    def create_tables(db: sqlite_utils.Database) -> None:
        for statement in schema.statements():
            db.execute(statement)

    migrations.apply(sqlite_utils.Database(connection, recursive_triggers=False, execute_plugins=False))
