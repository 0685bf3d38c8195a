"""The queries of the hot tier. Only `all` and `evictable` get slower as the hot files grow in number."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ckptfs.catalog.db import Database
from ckptfs.catalog.generations import holder_of
from ckptfs.catalog.hot_usage import BEING_WRITTEN, HAS_VERSION, IDLE
from ckptfs.catalog.state import RECORDING, SNAPSHOT
from ckptfs.repository.generation import State

_SHOWN = "EXISTS (SELECT 1 FROM inodes WHERE version = v.id)"
_HERE = (
    "FROM versions v JOIN residents r ON r.version = v.id AND r.node + 0 = @node "
    "JOIN hot_files ON hot_files.id = r.hot"
)
_PENDING = f"{_HERE} WHERE v.durable = 0"
_STATES = f"SELECT id, complete, {BEING_WRITTEN} OR NOT {HAS_VERSION} FROM hot_files WHERE node = @node"


class HotState(NamedTuple):
    id: int
    complete: bool
    growing: bool


class Evictable(NamedTuple):
    id: int
    used_at: float
    complete: bool
    version: int
    """The latest version in the file."""


class Saved(NamedTuple):
    id: int
    series: tuple[bytes, str]
    size: int


class HotIndex:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._shares: dict[int, int] = {}

    def all(self) -> list[int]:
        with self._db.read() as tx:
            return tx.column("SELECT id FROM hot_files WHERE node = @node")

    def touched(self, since: int, also: Iterable[int]) -> tuple[int, list[HotState]]:
        """Return the latest id, and the hot files in `also` or made or written after the id `since`."""
        with self._db.read() as tx:
            written = tx.column(
                "SELECT hot FROM residents WHERE version > ? AND node + 0 = @node UNION ALL "
                "SELECT work FROM inodes WHERE work IS NOT NULL AND worker = @node",
                since,
            )
            rows = tx.rows(f"{_STATES} AND id > ?", since)
            for hot in {*written, *also}:
                rows += tx.rows(f"{_STATES} AND id = ?", hot) if hot and hot <= since else []
            return tx.last_id(), [HotState(*row) for row in rows]

    def evictable(self) -> list[Evictable]:
        """Return the hot files that are not open and whose versions are all durable, oldest first."""
        with self._db.read() as tx:
            rows = tx.rows(
                f"SELECT hot_files.id, used_at, complete, MAX(v.id) {_HERE} WHERE {IDLE} "
                "GROUP BY hot_files.id HAVING MIN(v.durable) = 1 ORDER BY used_at, hot_files.id"
            )
        return [Evictable(*row) for row in rows]

    def pending_bytes(self) -> int:
        """Return the bytes that could be evicted once they were uploaded."""
        with self._db.read() as tx:
            return int(tx.value(f"SELECT SUM(v.size) {_PENDING} AND v.damaged = 0 AND {IDLE}") or 0)

    def unnamed_pending(self) -> dict[int, int]:
        """Return the size of each hot version that is neither durable nor the content of any file."""
        with self._db.read() as tx:
            return dict(tx.rows(f"SELECT v.id, v.size {_PENDING} AND NOT {_SHOWN}"))

    def bytes_sealed_since(self, since: int) -> int:
        with self._db.read() as tx:
            query = f"SELECT SUM(size) FROM versions v WHERE id > ? AND node = @node AND {_SHOWN}"
            return int(tx.value(query, since) or 0)

    def recent_saves(self, limit: int) -> list[Saved]:
        """Return the latest whole checkpoints, newest first. In a cluster, a size is this node's part."""
        with self._db.read() as tx:
            rows = [
                row
                for state in (State.CURRENT, State.DELETED)
                for row in tx.rows(
                    "SELECT id, run, info FROM generations WHERE state = ? ORDER BY id DESC LIMIT ?",
                    *(state.value, limit),
                )
            ]
        infos = [(number, run, json.loads(info)) for number, run, info in sorted(rows, reverse=True)]
        if self._db.shared:
            self._shares = {n: self._shares[n] if n in self._shares else self._share(n) for n, _, _ in infos}
        saves = (Saved(n, (run, i["series"]), self._shares.get(n, i["size"])) for n, run, i in infos)
        return [save for save in saves if save.size][:limit]

    def _share(self, generation: int) -> int:
        with self._db.read() as tx:
            query = (
                "SELECT SUM(size) FROM holds JOIN versions ON id = version WHERE holder = ? AND node = @node"
            )
            return int(tx.value(query, holder_of(generation, keeps=True)) or 0)

    def hot_versions(self, generation: int) -> list[int]:
        """Return the versions of a whole generation that have a hot file on this node."""
        with self._db.read() as tx:
            query = (
                "SELECT version FROM holds JOIN residents USING (version) WHERE holder = ? AND node = @node"
            )
            return tx.column(query, holder_of(generation, keeps=True))

    def deleted_generations(self) -> set[int]:
        with self._db.read() as tx:
            return set(tx.column("SELECT id FROM generations WHERE state = ?", State.DELETED.value))

    def change_token(self) -> tuple[object, ...]:
        """Return a value that changes whenever a snapshot or a close may have made a file evictable."""
        with self._db.read() as tx:
            handles = tx.row("SELECT COUNT(*), MAX(id) FROM handles WHERE node = @node")
            return tx.get(SNAPSHOT), tx.get(RECORDING), handles
