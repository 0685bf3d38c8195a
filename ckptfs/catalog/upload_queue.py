"""What a node of a cluster has to upload, and what it found in those files. Only PostgreSQL has this."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ckptfs.catalog.changes import Change
from ckptfs.catalog.db import Database
from ckptfs.catalog.limits import MAX_ID
from ckptfs.catalog.versions import IMPORT_HOLDER, TO_UPLOAD

AWAITED_HOLDER = b"cut/"
"""Begins the name of each holder whose versions the leader is waiting for."""
_QUEUED = (
    "(SELECT id, wanted, EXISTS (SELECT 1 FROM holds WHERE version = v.id AND holder >= ? AND holder < ?) "
    f"AS awaited FROM versions v WHERE node = @node AND {TO_UPLOAD} AND {{}} ORDER BY {{}} LIMIT ?)"
)


class Queued(NamedTuple):
    version: int
    is_wanted: bool
    """A reader is waiting for it."""
    is_awaited: bool
    """The next snapshot is waiting for it."""


class UploadQueue:
    def __init__(self, db: Database) -> None:
        self._db = db

    def first(self, small: int, limit: int) -> list[Queued]:
        """Return some of each: the wanted versions, the oldest under `small` bytes, and the newest others."""
        kinds = {
            "wanted = 1": "id",
            f"wanted = 0 AND size < {small:d}": "id",
            f"wanted = 0 AND size >= {small:d}": "awaited DESC, id DESC",
        }
        query = " UNION ALL ".join(_QUEUED.format(*kind) for kind in kinds.items())
        arguments = AWAITED_HOLDER, AWAITED_HOLDER + b"\xff", IMPORT_HOLDER, limit
        with self._db.read() as tx:
            return [Queued(*row) for row in tx.rows(query, *arguments * len(kinds))]

    def any_left(self, *, up_to: int = MAX_ID, but: Collection[int] = ()) -> bool:
        with self._db.read() as tx:
            query = f"SELECT id FROM versions v WHERE node = @node AND {TO_UPLOAD} AND id <= ? LIMIT ?"
            return any(each not in but for each in tx.column(query, IMPORT_HOLDER, up_to, len(but) + 1))

    def wanted_among(self, versions: Collection[int]) -> set[int]:
        with self._db.read() as tx:
            query = "SELECT id FROM versions WHERE id IN ({}) AND wanted = 1"
            return {version for (version,) in tx.rows_among(query, versions)}

    def record_checks(self, checks: Mapping[tuple[int, int], str]) -> None:
        """Record each check of a version in a hot file, unless a writer has taken that file meanwhile."""

        def record() -> None:
            with self._db.write() as tx:
                tx.run_many(
                    "UPDATE versions SET checked = ? WHERE id = ? "
                    "AND EXISTS (SELECT 1 FROM residents WHERE version = id AND hot = ?)",
                    [(text, *place) for place, text in checks.items()],
                )

        self._db.concurrently(record)

    def checks(self, versions: Collection[int]) -> dict[int, str]:
        with self._db.read() as tx:
            query = "SELECT id, checked FROM versions WHERE id IN ({}) AND checked IS NOT NULL"
            return dict(tx.rows_among(query, versions))

    def signed(self) -> list[Change]:
        """Return the journal's entries that a job on this node has made."""
        with self._db.read() as tx:
            query = "SELECT kind, name, id FROM changes WHERE @node = ANY (nodes)"
            return [Change(*row) for row in tx.rows(query)]

    def directories_written(self) -> list[int]:
        """Return the directories with a file that this node wrote since it joined, or that is not durable."""
        with self._db.read() as tx:
            return tx.column(
                "SELECT DISTINCT e.parent FROM versions v JOIN inodes i ON i.version = v.id "
                "JOIN entries e ON e.inode = i.id WHERE v.node = @node AND (v.durable = 0 OR "
                "(v.job IS NOT NULL AND v.id > (SELECT joined FROM nodes WHERE id = @node)))"
            )
