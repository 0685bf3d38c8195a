"""Lists, removes and re-enters all hot files of a node, for when the catalog must drop them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ckptfs.catalog.db import Database


class HotFile(NamedTuple):
    id: int
    node: int
    complete: int
    used_at: float
    versions: list[int]
    """The versions in the file, oldest first. Each is a prefix of the next."""
    writer: int | None
    """The inode that is being written in it."""


class Inventory:
    def __init__(self, db: Database) -> None:
        self._db = db

    def files(self, node: int | None = None) -> list[HotFile]:
        """Return the hot files of one node, or of all, newest first."""
        where = "TRUE" if node is None else f"node = {node:d}"
        versions = defaultdict[int, list[int]](list)
        with self._db.read() as tx:
            for hot, version in tx.rows(f"SELECT hot, version FROM residents WHERE {where} ORDER BY version"):
                versions[hot].append(version)
            writers = dict(tx.rows("SELECT work, id FROM inodes WHERE work IS NOT NULL"))
            rows = tx.rows(
                f"SELECT id, node, complete, used_at FROM hot_files WHERE {where} ORDER BY id DESC"
            )
        return [HotFile._make((*row, versions[row[0]], writers.get(row[0]))) for row in rows]

    def enter(self, file: HotFile) -> None:
        """Put a forgotten hot file back, as the copy of `file.versions`."""
        with self._db.write() as tx:
            tx.run("INSERT INTO hot_files VALUES (?, ?, ?, ?)", *file[:4])
            tx.insert("INSERT INTO residents VALUES {}", [(v, file.node, file.id) for v in file.versions])

    def forget(self, file: HotFile) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM residents WHERE node = ? AND hot = ?", file.node, file.id)
            tx.run("DELETE FROM hot_files WHERE id = ?", file.id)

    def trash(self) -> list[tuple[int, int]]:
        """Return the id and the node of every hot file that is waiting to be unlinked."""
        with self._db.read() as tx:
            return tx.rows("SELECT hot, node FROM trash")

    def add_trash(self, rows: Iterable[tuple[int, int]]) -> None:
        with self._db.write() as tx:
            tx.insert("INSERT INTO trash VALUES {} ON CONFLICT DO NOTHING", rows)
