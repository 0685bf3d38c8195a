"""Bounded series of small numbered records, kept in the `facts` table. They are in no snapshot."""

import json
from typing import Any

from ckptfs.catalog.db import Database
from ckptfs.catalog.state import Key
from ckptfs.repository.generation import State


class EventLog:
    def __init__(self, db: Database, series: str, limit: int) -> None:
        self._db, self._prefix, self._limit = db, f"{series}/", limit

    def _key(self, number: int) -> str:
        return f"{self._prefix}{number:020}"

    def numbers(self) -> list[int]:
        with self._db.read() as tx:
            keys = tx.column("SELECT key FROM facts WHERE key BETWEEN ? AND ?", *self._range())
        return sorted(int(key.removeprefix(self._prefix)) for key in keys)

    def _range(self) -> tuple[str, str]:
        return self._key(0), self._key(10**20 - 1)

    def get(self, number: int) -> Any:
        return self._db.get(Key[Any](self._key(number), None))

    def last(self, count: int | None = None) -> list[Any]:
        """Return the newest records, oldest first."""
        with self._db.read() as tx:
            query = "SELECT value FROM facts WHERE key BETWEEN ? AND ? ORDER BY key DESC LIMIT ?"
            texts = tx.column(query, *self._range(), count or self._limit)
        return [json.loads(text) for text in reversed(texts)]

    def starting_at(self, number: int) -> list[Any]:
        with self._db.read() as tx:
            query = "SELECT value FROM facts WHERE key BETWEEN ? AND ? ORDER BY key"
            return [json.loads(text) for text in tx.column(query, self._key(number), self._range()[1])]

    def put(self, number: int, record: object) -> None:
        self._db.set(Key[Any](self._key(number), None), record)

    def remove(self, number: int) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM facts WHERE key = ?", self._key(number))

    def trim(self) -> int:
        """Delete the oldest records beyond the limit. Return the highest number deleted, or 0."""
        if not (excess := self.numbers()[: -self._limit]):
            return 0
        with self._db.write() as tx:
            tx.run("DELETE FROM facts WHERE key BETWEEN ? AND ?", self._key(0), self._key(excess[-1]))
        return excess[-1]


def whole_generations(db: Database, after: int = 0) -> list[int]:
    """Return the ids of the whole generations, without the cost of reading their lists of files."""
    with db.read() as tx:
        query = "SELECT id FROM generations WHERE state IN (?, ?) AND id > ? ORDER BY id"
        return tx.column(query, State.CURRENT.value, State.DELETED.value, after)
