"""A transaction in PostgreSQL: its locks, its ids, and the tables that its mode lets it change.

A volume has two advisory locks for its transactions. The *writers' lock* is exclusive for `Mode.WRITE`, and
shared for `Mode.OWN_FILES`. The *packs' lock* is shared for `Mode.PACKS`, and exclusive for a `Mode.WRITE`
from its first change to a pack or a chunk.

Ids come from a sequence, and are drawn once the lock is held. So they order any two transactions of which one
began after the other had ended. `counter` has the last id of the last exclusive writer.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import psycopg

from ckptfs.catalog.transaction import Conflict, Cursor, Mode, Transaction

Connection = psycopg.Connection[Any]
WRITERS_LOCK, PACKS_LOCK = 0, 1
_FIRST_IDS, _MAX_IDS = 6, 4096
_DRAW = "ARRAY(SELECT nextval('ids') FROM generate_series(1, {}))"
_CHANGE = re.compile(r"\b(?:INSERT INTO|UPDATE|DELETE FROM) ([a-z_]+)")
_PACK_TABLES = {"packs", "chunks"}
_TABLES = {
    Mode.OWN_FILES: {
        *("inodes", "entries", "handles", "replies", "jobs", "changes"),
        *("versions", "extents", "unloaded", "loose", "residents", "hot_files", "trash"),
    },
    Mode.PACKS: {*_PACK_TABLES, "changes"},
}
"""What a concurrent transaction may change. One that tries more is run again under the writers' lock."""


@lru_cache(1024)
def translate(sql: str, node: int) -> tuple[bytes, str | None]:
    """Return a statement as the server takes it, and the table that it changes."""
    numbers, change = itertools.count(1), _CHANGE.search(sql)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql).replace("@node", str(node))
    return sql.replace("@unless_locked", "FOR UPDATE SKIP LOCKED").encode(), change and change[1]


class PostgresTransaction(Transaction):
    max_parameters = 8192

    def __init__(self, connection: Connection, mode: Mode, space: int, node: int) -> None:
        super().__init__(self._one, self._many, node)
        self._connection, self._mode, self._space = connection, mode, space
        self._ids, self._drawn = deque[int](), _FIRST_IDS
        self._has_packs_lock, self._signers = False, "{}"

    def _script(self, script: str) -> list[Any]:
        """Run statements in one round trip, and return the rows of the last."""
        cursor = self._connection.execute(script.encode(), prepare=False)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.description else []

    def begin_reading(self) -> None:
        begin, lock = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", f"({self._space}, {WRITERS_LOCK})"
        if self._mode is Mode.READ:
            self._script(begin)
            return
        ((self._last_id, _),) = self._script(
            f"BEGIN; SELECT pg_advisory_lock{lock}; COMMIT; "
            f"{begin}; SELECT last_value, pg_advisory_unlock{lock} FROM ids"
        )

    def begin_writing(self, idle_ms: int) -> tuple[str, int]:
        """Take the mode's lock, and return this node's state and the catalog's format.

        The server ends a writer that stops for `idle_ms` in mid-transaction, since others would wait for it.
        """
        kind = "" if self._mode is Mode.WRITE else "_shared"
        lock = PACKS_LOCK if self._mode is Mode.PACKS else WRITERS_LOCK
        ((ids, state, found),) = self._script(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SELECT set_config('idle_in_transaction_session_timeout', '{idle_ms}', true), "
            f"pg_advisory_xact_lock{kind}({self._space}, {lock}); "
            f"SELECT {_DRAW.format(_FIRST_IDS)}, (SELECT state FROM nodes WHERE id = {self._node}), version "
            "FROM ckptfs_format"
        )
        self._ids += ids
        self._last_id = ids[0] - 1
        return state, found

    def commit(self) -> None:
        counts = self.counted and self._mode is Mode.WRITE
        self._script(f"UPDATE counter SET last = {self.counted}; COMMIT" if counts else "COMMIT")

    def require_alone(self) -> None:
        if self._mode is not Mode.WRITE:
            raise Conflict()

    def sign(self) -> None:
        self._signers = f"{{{self._node}}}"

    def changed(self, kind: str, *names: bytes) -> None:
        self.insert(
            "INSERT INTO changes AS c VALUES {} ON CONFLICT (kind, name) DO UPDATE SET id = excluded.id, "
            "nodes = CASE WHEN c.nodes @> excluded.nodes THEN c.nodes ELSE c.nodes || excluded.nodes END",
            [(kind, name, self.next_id(), self._signers) for name in names],
        )

    def _take_packs_lock(self) -> None:
        if not self._has_packs_lock:
            self._script(f"SELECT pg_advisory_xact_lock({self._space}, {PACKS_LOCK})")
            self._has_packs_lock = True

    def _permitted(self, sql: str) -> bytes:
        statement, table = translate(sql, self._node)
        if self._mode is Mode.WRITE and table in _PACK_TABLES:
            self._take_packs_lock()
        elif table and self._mode in _TABLES and table not in _TABLES[self._mode]:
            raise Conflict()
        return statement

    def _one(self, sql: str, args: Sequence[object]) -> Cursor:
        return self._connection.execute(self._permitted(sql), args)

    def _many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        if rows := list(rows):
            self._connection.cursor().executemany(self._permitted(sql), rows)

    def rows_for_each(self, sql: str, arguments: Sequence[Sequence[object]]) -> list[list[Any]]:
        found: list[list[Any]] = [[] for _ in arguments]
        if columns := [list(column) for column in zip(*arguments, strict=True)]:
            arrays = ", ".join(f"?::{'bytea' if isinstance(c[0], bytes) else 'bigint'}[]" for c in columns)
            names = [f"a{number}" for number in range(len(columns))]
            query = (
                f"SELECT n, q.* FROM unnest({arrays}) WITH ORDINALITY given ({', '.join(names)}, n), "
                f"LATERAL ({sql.replace('?', '{}').format(*names)}) q"
            )
            for number, *row in self.rows(query, *columns):
                found[number - 1].append(row)
        return found

    def _following_id(self) -> int:
        if not self._ids:
            self._drawn = min(_MAX_IDS, 4 * self._drawn)
            self._ids += self.value(f"SELECT {_DRAW.format('?')}", self._drawn)
        return self._ids.popleft()

    def skip_ids(self, last: int) -> None:
        self.require_alone()
        self._take_packs_lock()  # Now nobody else draws ids.
        super().skip_ids(self.value("SELECT setval('ids', GREATEST(last_value, ?)) FROM ids", last))
        self._ids.clear()
