"""Emulates RETURNING, which SQLite lacks before 3.35, with several statements.

PostgreSQL gets each statement as it is written, in one round trip. Every SQLite gets it in parts, so that an
old one runs the code that is tested. The parts are atomic together, since one transaction writes at a time.
"""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

_DELETE = re.compile(r"DELETE FROM (\w+) WHERE (.+) RETURNING ([\w, ]+)")
_UPDATE = re.compile(r"UPDATE (\w+) SET ((?:(?!SELECT).)+?) WHERE (.+) RETURNING ([\w, ]+)")


class Returned:
    """A cursor over rows that have been fetched."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows, self.rowcount = rows, len(rows)

    def fetchall(self) -> list[Any]:
        return self._rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)


@lru_cache(512)
def _parts(sql: str) -> tuple[str, ...]:
    found = _DELETE.fullmatch(sql) or _UPDATE.fullmatch(sql)
    assert found, f"RETURNING takes columns, after a DELETE or an UPDATE with no subquery in its SET: {sql}"
    return found.groups()


def execute(connection: sqlite3.Connection, sql: str, args: Sequence[object]) -> Returned:
    run = _delete if sql.startswith("DELETE") else _update
    return Returned(run(connection, args, *_parts(sql)))


def _delete(connection: sqlite3.Connection, args: Sequence[object], *parts: str) -> list[Any]:
    table, condition, columns = parts
    rows = connection.execute(f"SELECT {columns} FROM {table} WHERE {condition}", args).fetchall()
    if rows:
        connection.execute(f"DELETE FROM {table} WHERE {condition}", args)
    return rows


def _update(connection: sqlite3.Connection, args: Sequence[object], *parts: str) -> list[Any]:
    """Find the rows first and then update each, since the update may make its own condition false."""
    table, assignments, condition, columns = parts
    count, rows = assignments.count("?"), list[Any]()
    for row in connection.execute(f"SELECT rowid FROM {table} WHERE {condition}", args[count:]).fetchall():
        connection.execute(f"UPDATE {table} SET {assignments} WHERE rowid = ?", (*args[:count], *row))
        rows += connection.execute(f"SELECT {columns} FROM {table} WHERE rowid = ?", row)
    return rows
