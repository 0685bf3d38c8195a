"""The transaction that the catalog's SQL runs in, and the interface that a database must provide.

SQL is written once for SQLite and PostgreSQL. `?` marks a parameter, and `@node` stands for this store's
number, which is 0 outside a cluster. `@unless_locked` ends a query that locks its rows, and skips
those that another transaction has locked. It must run on SQLite 3.24, but for the RETURNING that returning.py
provides.
"""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

from ckptfs.catalog.events import Receive, Topic
from ckptfs.catalog.limits import MAX_ID
from ckptfs.catalog.state import Key
from ckptfs.errors import CkptfsError

T = TypeVar("T")
_MAX_UNION = 8


class Mode(Enum):
    """What a transaction may do, and so which others may run beside it. In SQLite every writer is alone."""

    READ = auto()
    EXACT_READ = auto()
    """It sees everything with an id up to `last_id`, and nothing later. It first waits for the writers."""
    WRITE = auto()
    """No other transaction writes meanwhile, except to add packs."""
    OWN_FILES = auto()
    """It creates, overwrites, seals, renames, deletes or evicts a file, as other nodes do meanwhile."""
    PACKS = auto()
    """It adds packs, and waits only for a transaction that changes those that are there."""

    @property
    def writes(self) -> bool:
        return self not in (Mode.READ, Mode.EXACT_READ)


class Conflict(Exception):
    """A transaction cannot go on beside others. It has changed nothing, and is run again."""


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...

    def __iter__(self) -> Iterator[Any]: ...


class Transaction:
    """One connection, inside a transaction."""

    max_parameters = 512

    def __init__(
        self,
        execute: Callable[[str, Sequence[object]], Cursor],
        execute_many: Callable[[str, Iterable[Sequence[object]]], object],
        node: int,
    ) -> None:
        self._execute, self._execute_many, self._node = execute, execute_many, node
        self._last_id: int | None = None
        self.counted: int | None = None
        """The last id, if this transaction has moved it. The engine stores it at the commit."""
        self.topics: set[Topic] = set()
        """The events that the engine sends once this transaction has committed."""

    def require_alone(self) -> None:
        """Raise Conflict if other nodes may be changing names or files meanwhile."""

    def sign(self) -> None:
        """Note that the changes from here on are a job's. In a cluster, its node's syncs wait for them."""

    def _padded(self, values: Collection[object]) -> Iterator[list[object]]:
        listed = list(values)
        for start in range(0, len(listed), self.max_parameters):
            batch = listed[start : start + self.max_parameters]
            yield batch + batch[:1] * ((1 << (len(batch) - 1).bit_length()) - len(batch))

    def run(self, sql: str, *args: object) -> int:
        """Run a statement and return how many rows it changed."""
        return self._execute(sql, args).rowcount

    def run_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._execute_many(sql, rows)

    def rows(self, sql: str, *args: object) -> list[Any]:
        return self._execute(sql, args).fetchall()

    def rows_among(self, sql: str, values: Collection[object], *before: object) -> Iterator[Any]:
        """Yield the rows of a query with `IN ({})` in it. Lists are padded, to prepare few statements."""
        for batch in self._padded(values):
            yield from self.rows(sql.format(", ".join("?" * len(batch))), *before, *batch)

    def rows_for_each(self, sql: str, arguments: Sequence[Sequence[object]]) -> list[list[Any]]:
        """Return a query's rows for each list of arguments, in few statements. Unlike `IN`, it keeps a LIMIT.

        The order of each one's rows is not kept.
        """
        found: list[list[Any]] = [[] for _ in arguments]
        for start in range(0, len(arguments), _MAX_UNION):
            batch = arguments[start : start + _MAX_UNION]
            union = " UNION ALL ".join(f"SELECT {n}, q.* FROM ({sql}) q" for n in range(len(batch)))
            for number, *row in self.rows(union, *(value for each in batch for value in each)):
                found[start + number].append(row)
        return found

    def run_among(self, sql: str, values: Collection[object], *before: object) -> None:
        """Run an UPDATE or a DELETE with `IN ({})` in it."""
        for batch in self._padded(values):
            self.run(sql.format(", ".join("?" * len(batch))), *before, *batch)

    def insert(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        """Run a statement with `VALUES {}` in it, for many rows at a time."""
        listed, start = list(rows), 0
        while left := len(listed) - start:
            width = len(listed[start])
            count = 1 << (min(left, self.max_parameters // width).bit_length() - 1)
            values = ", ".join([f"({', '.join('?' * width)})"] * count)
            self.run(sql.format(values), *(value for row in listed[start : start + count] for value in row))
            start += count

    def row(self, sql: str, *args: object) -> Any:
        """Return the first row, or None."""
        found = self.rows(sql, *args)
        return found[0] if found else None

    def value(self, sql: str, *args: object) -> Any:
        """Return the first column of the first row, or None."""
        found = self.rows(sql, *args)
        return found[0][0] if found else None

    def column(self, sql: str, *args: object) -> list[Any]:
        return [row[0] for row in self._execute(sql, args)]

    def next_id(self) -> int:
        """Return a number never handed out before. All ids come from here, so they also order events."""
        if (number := self._following_id()) >= MAX_ID:
            raise CkptfsError("This volume has used up its ids. Restore it, and import that into a new one.")
        self._last_id = self.counted = number
        return number

    def _following_id(self) -> int:
        return self.last_id() + 1

    def skip_ids(self, last: int) -> None:
        """Hand out no id up to `last`."""
        self._last_id = self.counted = max(last, self.last_id())

    def last_id(self) -> int:
        """Return an id up to which all changes to names and files are seen.

        In a cluster, a plain read may see later ones too.
        """
        if self._last_id is None:
            self._last_id = int(self.value("SELECT last FROM counter"))
        return self._last_id

    def _name(self, key: Key[T], node: int | None) -> str:
        return f"{key.name}@{self._node if node is None else node}" if key.per_node else key.name

    def get(self, key: Key[T], node: int | None = None) -> T:
        """Read one of the values in `state`. `node` is by default this one."""
        value: T | None = json.loads(
            self.value("SELECT value FROM facts WHERE key = ?", self._name(key, node)) or "null"
        )
        return copy.copy(key.default) if value is None else value

    def set(self, key: Key[T], value: T | None, node: int | None = None) -> None:
        """Write one of the values in `state`. None clears it."""
        self.run(
            "INSERT INTO facts VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value",
            self._name(key, node),
            json.dumps(value),
        )
        if key.topic:
            self.topics.add(key.topic)

    def changed(self, kind: str, *names: bytes) -> None:
        """Note that the next snapshot must look at these records again."""
        self.insert(
            "INSERT INTO changes VALUES {} ON CONFLICT (kind, name) DO UPDATE SET id = excluded.id",
            [(kind, name, self.next_id()) for name in names],
        )


class Engine(Protocol):
    """A database. It keeps transactions apart as their modes say, in all processes on all nodes."""

    node: int

    def transaction(self, mode: Mode) -> AbstractContextManager[Transaction]: ...

    def lock(self, name: str, *, shared: bool, wait: bool) -> AbstractContextManager[object]: ...

    def listen(self) -> AbstractContextManager[Receive]: ...

    def sync(self) -> None: ...

    def keep_ballast(self) -> None: ...

    def close(self) -> None: ...
