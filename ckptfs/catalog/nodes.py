"""The nodes of a cluster: which are alive, by the server's clock, and what a dead one leaves behind."""

import socket
import time
from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from ckptfs.catalog.db import Database
from ckptfs.catalog.state import LOSSES
from ckptfs.catalog.versions import IMPORT_HOLDER, TO_UPLOAD
from ckptfs.errors import DeclaredDead
from ckptfs.model import split

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres

_NOW = "EXTRACT(EPOCH FROM clock_timestamp())::float8"
_LIVE = "state IN ('joining', 'joined')"
_ANY_ID = 1 << 62
_MAX_LOSSES = 256
_WEEK = 7 * 24 * 3600
_OVERDUE = (
    f"id <> @node AND ((state = 'left' AND seen_at > 0 AND seen_at < {_NOW} - {_WEEK}) OR "
    f"({_LIVE} AND seen_at < {_NOW} - lease AND EXISTS (SELECT 1 FROM nodes me WHERE me.id = @node "
    f"AND me.{_LIVE} AND me.steady_at < {_NOW} - nodes.lease AND me.seen_at > {_NOW} - me.lease / 2)))"
)
"""The nodes that this one may declare dead.

This node's own heartbeats must have arrived all along, or else the server may have been down.
"""


class State(StrEnum):
    JOINING = "joining"
    JOINED = "joined"
    LEFT = "left"
    DEAD = "dead"


class Node(NamedTuple):
    id: int
    host: str
    state: str
    mounted: bool
    since: int
    seen_at: float
    silent: float
    """Seconds since its last heartbeat."""

    @property
    def is_live(self) -> bool:
        return self.state in (State.JOINING, State.JOINED)


class Nodes:
    """The nodes that share the catalog. A catalog on the local disk has none, so these methods do nothing."""

    def all(self) -> list[Node]:
        """Return the live nodes, and those that died in the last day, in the order in which they joined."""
        return []

    def others(self) -> list[Node]:
        """Return the live nodes besides this one."""
        return []

    def host(self, node: int | None) -> str:
        """Return a node's host name, for a message."""
        return "another node"

    def check(self) -> None:
        """Raise DeclaredDead if another node has declared this one dead."""

    def note_loss(self, message: str, paths: Iterable[bytes], node: int | None = None) -> None:
        """Fail the syncs that wait for these files. A cluster heals by itself, and they would see no loss.

        `node` wrote the files, and is by default this one.
        """

    def now(self) -> float:
        """Return the time by the clock that heartbeats are measured with."""
        return time.time()

    def act_as_member(self, member: bool) -> None:
        """Set whether this process's writes fail from the moment that this node is declared dead."""

    def join(self, lease: float, *, impatient: bool) -> None:
        """Begin to join. An `impatient` node may declare another dead before it has been up for a lease."""

    def set_state(self, state: State) -> None:
        """Set this node's state."""

    def mark(self) -> None:
        """Note that no job on this node is still working on what the node has written so far."""

    def beat(self, lease: float, *, mounted: bool) -> int | None:
        """Send a heartbeat. Return how many live mounts joined earlier, up to 2, or None if not a member."""
        return 0

    def disconnect_overdue(self) -> list[int]:
        """Disconnect the nodes that have been silent too long, which frees their locks. Return their ids."""
        return []

    def declare_dead(self, node: int) -> bool:
        """Declare a silent node dead. Return False if it has sent a heartbeat after all."""
        return False

    def open_files(self, node: int) -> list[tuple[int, int]]:
        """Return the inodes that another node is writing, each with its hot file."""
        return []

    def backlogs(self, last: int = _ANY_ID, *, of_ended_jobs: bool = False) -> dict[int, int]:
        """Return the bytes that each node has yet to upload, in versions up to the id `last`."""
        return {}


class ClusterNodes(Nodes):
    """The `nodes` table of a catalog in PostgreSQL."""

    def __init__(self, db: Database, server: "Postgres") -> None:
        self._db, self._server = db, server

    def _where(self, condition: str, *args: object) -> list[Node]:
        with self._db.read() as tx:
            columns = f"id, host, state, mounted, since, seen_at, {_NOW} - seen_at"
            query = f"SELECT {columns} FROM nodes WHERE {condition} ORDER BY joined"
            return [Node(*row) for row in tx.rows(query, *args)]

    def all(self) -> list[Node]:
        return self._where(f"{_LIVE} OR (state = 'dead' AND seen_at > {_NOW} - 86400)")

    def others(self) -> list[Node]:
        return self._where(f"{_LIVE} AND id <> @node")

    def host(self, node: int | None) -> str:
        return next((found.host for found in self._where("id = ?", node)), super().host(node))

    def check(self) -> None:
        if self._where("id = @node AND state = 'dead'"):
            raise DeclaredDead()

    def note_loss(self, message: str, paths: Iterable[bytes], node: int | None = None) -> None:
        directories = sorted({split(path)[0].hex() for path in paths})
        with self._db.write() as tx:
            loss = tx.next_id(), message, node or self._db.node, directories
            tx.set(LOSSES, [*tx.get(LOSSES), loss][-_MAX_LOSSES:])

    def now(self) -> float:
        return float(self._server.aside(f"SELECT {_NOW}")[0][0])

    def act_as_member(self, member: bool) -> None:
        self._server.member = member

    def join(self, lease: float, *, impatient: bool) -> None:
        self.act_as_member(False)
        with self._db.write() as tx:
            tx.run(
                "UPDATE nodes SET state = 'joining', mounted = 0, host = ?, lease = ?, joined = ?, "
                f"since = ?, seen_at = {_NOW}, steady_at = {'0' if impatient else _NOW} WHERE id = @node",
                *(socket.gethostname(), lease, tx.next_id(), tx.last_id()),
            )
        self.act_as_member(True)

    def set_state(self, state: State) -> None:
        with self._db.write() as tx:
            tx.run("UPDATE nodes SET state = ? WHERE id = @node", state.value)

    def mark(self) -> None:
        with self._db.write() as tx:
            tx.run("UPDATE nodes SET since = ? WHERE id = @node", tx.next_id())

    def beat(self, lease: float, *, mounted: bool) -> int | None:
        self._server.reserve_connection()
        rows = self._server.aside(
            f"UPDATE nodes me SET mounted = ?, lease = ?, seen_at = {_NOW}, "
            f"steady_at = CASE WHEN seen_at < {_NOW} - lease / 2 THEN {_NOW} ELSE steady_at END "
            f"WHERE id = @node AND {_LIVE} RETURNING (SELECT COUNT(*) FROM "
            f"(SELECT 1 FROM nodes WHERE {_LIVE} AND mounted = 1 AND joined < me.joined LIMIT 2) ahead)",
            *(mounted, lease),
        )
        return int(rows[0][0]) if rows else None

    def disconnect_overdue(self) -> list[int]:
        overdue = self._server.aside(f"SELECT id, name FROM nodes WHERE {_OVERDUE}")
        for _, name in overdue:
            self._server.disconnect(name)
        return [node for node, _ in overdue]

    def declare_dead(self, node: int) -> bool:
        with self._db.write() as tx:
            return bool(tx.run(f"UPDATE nodes SET state = 'dead' WHERE id = ? AND {_OVERDUE}", node))

    def open_files(self, node: int) -> list[tuple[int, int]]:
        with self._db.read() as tx:
            return tx.rows("SELECT id, work FROM inodes WHERE work IS NOT NULL AND worker = ?", node)

    def backlogs(self, last: int = _ANY_ID, *, of_ended_jobs: bool = False) -> dict[int, int]:
        ended = "AND v.id < (SELECT since FROM nodes WHERE id = v.node)" if of_ended_jobs else ""
        with self._db.read() as tx:
            query = (
                f"SELECT node, SUM(size) FROM versions v WHERE {TO_UPLOAD} AND id <= ? {ended} GROUP BY node"
            )
            return dict(tx.rows(query, IMPORT_HOLDER, last))
