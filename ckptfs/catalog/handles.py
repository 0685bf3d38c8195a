"""What a mount must remember when its worker restarts: open handles, and the results of recent requests."""

from ckptfs.catalog.db import Database
from ckptfs.model import Handle

HOT_SHIFT = 20
"""A handle's id is its hot file's id shifted by this, plus a serial number, so the relay needs no lookup."""
_REPLY_SLOTS = 1 << 14


class Handles:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, inode: int, hot: int, writable: bool, seen_as: int | None = None) -> int:
        with self._db.write() as tx:
            while True:
                handle = hot << HOT_SHIFT | tx.next_id() % (1 << HOT_SHIFT)
                query = "INSERT INTO handles VALUES (?, @node, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
                if tx.run(query, handle, inode, hot, int(writable), seen_as or inode):
                    return handle

    def add_placeholder(self, inode: int) -> int:
        """Add a handle on no hot file, which only keeps an inode that is losing its name from deletion."""
        return self.add(inode, 0, False)

    def placeholders(self) -> list[int]:
        with self._db.read() as tx:
            return tx.column("SELECT id FROM handles WHERE node = @node AND hot = 0")

    def _where(self, condition: str, *args: object) -> list[Handle]:
        with self._db.read() as tx:
            query = f"SELECT id, inode, hot, writable, seen_as FROM handles WHERE {condition}"
            return [Handle(*row) for row in tx.rows(query, *args)]

    def find(self, handle: int) -> Handle | None:
        return next(iter(self._where("id = ?", handle)), None)

    def on(self, inode: int) -> list[Handle]:
        """Return this node's handles on an inode."""
        return self._where("inode = ? AND node + 0 = @node AND hot <> 0", inode)  # The + 0 picks the index.

    def seen_as(self, number: int) -> list[Handle]:
        return self._where("node = @node AND seen_as = ? AND hot <> 0", number)

    def all(self) -> list[Handle]:
        return self._where("node = @node AND hot <> 0")

    def remove(self, handle: int) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM handles WHERE id = ?", handle)

    def clear(self, node: int) -> set[int]:
        """Delete the handles and replies of a mount that has ended. Return the inodes that it had open."""
        with self._db.write() as tx:
            slots = node * _REPLY_SLOTS, (node + 1) * _REPLY_SLOTS
            tx.run("DELETE FROM replies WHERE slot >= ? AND slot < ?", *slots)
            return set(tx.column("DELETE FROM handles WHERE node = ? RETURNING inode", node))

    def _slot(self, request: int) -> int:
        return self._db.node * _REPLY_SLOTS + request % _REPLY_SLOTS

    def reply(self, request: int) -> int | None:
        """Return the result of a request that was already carried out, or None."""
        with self._db.read() as tx:
            query = "SELECT result FROM replies WHERE slot = ? AND request = ?"
            result: int | None = tx.value(query, self._slot(request), request)
        return result

    def record_reply(self, request: int, result: int) -> None:
        with self._db.write() as tx:
            tx.run(
                "INSERT INTO replies VALUES (?, ?, ?) "
                "ON CONFLICT (slot) DO UPDATE SET request = excluded.request, result = excluded.result",
                *(self._slot(request), request, result),
            )
