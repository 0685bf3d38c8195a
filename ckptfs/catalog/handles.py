"""What a mount must remember when its worker restarts: open handles, and the requests it has done."""

from ckptfs.catalog.db import Database
from ckptfs.model import Handle

HOT_SHIFT = 20
"""A handle's id is its hot file's id shifted by this, plus a serial number, so the relay needs no lookup."""
_REPLY_SLOTS = 1 << 14


class Handles:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, inode: int, hot: int, writable: bool) -> int:
        with self._db.write() as tx:
            while True:
                handle = hot << HOT_SHIFT | tx.next_id() % (1 << HOT_SHIFT)
                query = "INSERT INTO handles VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
                if tx.run(query, handle, inode, hot, int(writable)):
                    return handle

    def add_ghost(self, inode: int) -> int:
        """A handle on no hot file, which only keeps an inode that is losing its name."""
        return self.add(inode, 0, False)

    def ghosts(self) -> list[int]:
        with self._db.read() as tx:
            return tx.column("SELECT id FROM handles WHERE hot = 0")

    def find(self, handle: int) -> Handle | None:
        with self._db.read() as tx:
            row = tx.row("SELECT id, inode, hot, writable FROM handles WHERE id = ?", handle)
        return Handle(*row) if row else None

    def on(self, inode: int) -> list[Handle]:
        with self._db.read() as tx:
            query = "SELECT id, inode, hot, writable FROM handles WHERE inode = ? AND hot <> 0"
            return [Handle(*row) for row in tx.rows(query, inode)]

    def remove(self, handle: int) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM handles WHERE id = ?", handle)

    def clear(self) -> set[int]:
        """Forget a mount that has ended. Return the inodes that it had open."""
        with self._db.write() as tx:
            tx.run("DELETE FROM replies")
            return set(tx.column("DELETE FROM handles RETURNING inode"))

    def reply(self, request: int) -> int | None:
        """The result of a request that was already carried out."""
        with self._db.read() as tx:
            query = "SELECT result FROM replies WHERE slot = ? AND request = ?"
            result: int | None = tx.value(query, request % _REPLY_SLOTS, request)
        return result

    def record_reply(self, request: int, result: int) -> None:
        with self._db.write() as tx:
            tx.run(
                "INSERT INTO replies VALUES (?, ?, ?) "
                "ON CONFLICT (slot) DO UPDATE SET request = excluded.request, result = excluded.result",
                *(request % _REPLY_SLOTS, request, result),
            )
