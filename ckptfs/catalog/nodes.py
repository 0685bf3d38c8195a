"""The nodes of a cluster: who is alive, by the server's clock, and what a dead one leaves behind."""

import socket
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from ckptfs.catalog.db import Database
from ckptfs.catalog.state import LOSS
from ckptfs.catalog.versions import IMPORT_HOLDER, TO_UPLOAD
from ckptfs.errors import DeclaredDead

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres

_NOW = "EXTRACT(EPOCH FROM clock_timestamp())::float8"
_LIVE = "state IN ('joining', 'joined')"
_WEEK = 7 * 24 * 3600
_OVERDUE = (
    f"id <> @node AND ((state = 'left' AND seen_at > 0 AND seen_at < {_NOW} - {_WEEK}) OR "
    f"({_LIVE} AND seen_at < {_NOW} - lease AND EXISTS (SELECT 1 FROM nodes me WHERE me.id = @node "
    f"AND me.{_LIVE} AND me.steady_at < {_NOW} - nodes.lease AND me.seen_at > {_NOW} - me.lease / 2)))"
)
"""Only a node that has itself been heard all along may call another dead: the server may have been away."""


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
    """Outside a cluster there are none, and only `all`, `others`, `host`, `check` and `note_loss` work."""

    def __init__(self, db: Database) -> None:
        self._db = db

    @property
    def _server(self) -> "Postgres":
        assert self._db.server is not None
        return self._db.server

    def _where(self, condition: str, *args: object) -> list[Node]:
        if not self._db.shared:
            return []
        with self._db.read() as tx:
            columns = f"id, host, state, mounted, since, seen_at, {_NOW} - seen_at"
            query = f"SELECT {columns} FROM nodes WHERE {condition} ORDER BY joined"
            return [Node(*row) for row in tx.rows(query, *args)]

    def all(self) -> list[Node]:
        """The live ones, and those that died in the last day, in the order they joined."""
        return self._where(f"{_LIVE} OR (state = 'dead' AND seen_at > {_NOW} - 86400)")

    def others(self) -> list[Node]:
        """The live ones besides this."""
        return self._where(f"{_LIVE} AND id <> @node")

    def host(self, node: int | None) -> str:
        return next((found.host for found in self._where("id = ?", node)), "another node")

    def check(self) -> None:
        if self._where("id = @node AND state = 'dead'"):
            raise DeclaredDead()

    def note_loss(self, message: str) -> None:
        """Fail every sync that is waiting. A cluster heals by itself, after which none could tell."""
        if self._db.shared:
            with self._db.write() as tx:
                tx.set(LOSS, (tx.next_id(), message))

    def now(self) -> float:
        return float(self._server.aside(f"SELECT {_NOW}")[0][0])

    def act_as_member(self, member: bool) -> None:
        """Have this process's writes fail from the moment that this node is buried."""
        self._server.member = member

    def join(self, lease: float, *, impatient: bool) -> None:
        """An `impatient` node need not have been heard for a whole lease before it buries another."""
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
        """Note that no job on this node is still at work on what it has written so far."""
        with self._db.write() as tx:
            tx.run("UPDATE nodes SET since = ? WHERE id = @node", tx.next_id())

    def beat(self, lease: float, *, mounted: bool) -> int | None:
        """Return how many of the mounts that joined before this one are live, up to 2. None if it is not."""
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
        """End the sessions of nodes that have been silent too long, which frees their locks. Return those."""
        overdue = self._server.aside(f"SELECT id, name FROM nodes WHERE {_OVERDUE}")
        for _, name in overdue:
            self._server.disconnect(name)
        return [node for node, _ in overdue]

    def declare_dead(self, node: int) -> bool:
        """Return False if it has been heard from after all."""
        with self._db.write() as tx:
            return bool(tx.run(f"UPDATE nodes SET state = 'dead' WHERE id = ? AND {_OVERDUE}", node))

    def open_files(self, node: int) -> list[tuple[int, int]]:
        """The inodes that it is writing, each with its hot file."""
        with self._db.read() as tx:
            return tx.rows("SELECT id, work FROM inodes WHERE work IS NOT NULL AND worker = ?", node)

    def backlogs(self, last: int = 1 << 62, *, of_ended_jobs: bool = False) -> dict[int, int]:
        """The bytes that each node has yet to upload, in versions up to the id `last`."""
        ended = "AND v.id < (SELECT since FROM nodes WHERE id = v.node)" if of_ended_jobs else ""
        with self._db.read() as tx:
            query = (
                f"SELECT node, SUM(size) FROM versions v WHERE {TO_UPLOAD} AND id <= ? {ended} GROUP BY node"
            )
            return dict(tx.rows(query, IMPORT_HOLDER, last))
