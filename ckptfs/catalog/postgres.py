"""The catalog in PostgreSQL, shared by the nodes of a cluster.

postgres_transaction.py says how transactions are kept apart.

A lock on the volume is an advisory lock of a session. Its holder could lose the session without noticing, and
go on beside the next holder. So a thread that holds such a lock runs all its transactions on that session.
"""

import select
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.types.numeric import Int8Dumper, IntLoader

from ckptfs.catalog import schema
from ckptfs.catalog.address import first_line, parse_address, unreachable
from ckptfs.catalog.events import Receive
from ckptfs.catalog.postgres_transaction import Connection, PostgresTransaction, translate
from ckptfs.catalog.postgres_upgrade import APPLICATION, upgrade
from ckptfs.catalog.transaction import Conflict, Mode, Transaction
from ckptfs.errors import CkptfsError, DeclaredDead, Interrupted, UsageError

T = TypeVar("T")
_SPARE_CONNECTIONS = 2
_TCP = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "5", "keepalives_count": "3"}
_SESSION = (
    "SET enable_seqscan = off; SET jit = off; SET statement_timeout = 0; SET lock_timeout = 0; "
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3; "
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
)
"""Sequential scans are off: every query has an index, and statistics lag behind each save."""


class _Integer(Int8Dumper):
    """Sends every integer and boolean as BIGINT, so that a statement is prepared only once."""

    def dump(self, obj: int) -> bytes:
        return b"%d" % obj


class _Reserved(list[Connection]):
    """One thread's own connections, which are closed when the thread ends."""

    def __del__(self) -> None:
        for connection in self:
            connection.close()


class Postgres:
    def __init__(
        self,
        url: str,
        name: str,
        *,
        lease: float,
        retry_timeout: float,
        patient: bool = False,
        advice: str | None = None,
    ) -> None:
        """Connect as the node `name`.

        A server that is lost later is waited for. One that is unreachable now is waited for only if
        `patient`. `advice` says what to do about one that stays away.
        """
        self._advice = advice
        parameters, self.address = parse_address(url)
        self._parameters: dict[str, Any] = _TCP | {"tcp_user_timeout": "25000"} | parameters
        self._parameters["application_name"] = APPLICATION
        self._idle_ms = int(1000 * max(2, lease / 3))
        self._spare: list[Connection] = []
        self._held = threading.local()
        self._away_since: float | None = None
        self._retry_timeout = retry_timeout if patient else 0
        self.member = False
        """Whether this process works as one of the cluster's nodes, and so must stop once declared dead."""
        try:
            with self._session(lambda connection: self._prepare(connection, name)) as (_, found):
                self._space, self.node = found
        except psycopg.Error as error:
            raise UsageError(
                f"The catalog {self.address} cannot be used: {first_line(error)}. "
                "Give ckptfs an empty database or schema in which it may create tables."
            ) from None
        self._retry_timeout = retry_timeout
        self._parameters["application_name"] = _application(name)

    def _connect(self) -> Connection:
        connection = psycopg.connect(
            **self._parameters, autocommit=True, prepare_threshold=1, cursor_factory=psycopg.RawCursor
        )
        connection.prepared_max = 512
        for kind in (int, bool):
            connection.adapters.register_dumper(kind, _Integer)
        connection.adapters.register_loader("numeric", IntLoader)
        connection.execute(_SESSION, prepare=False)
        return connection

    def _prepare(self, connection: Connection, name: str) -> tuple[int, int]:
        """Create or upgrade the tables. Return the volume's namespace for locks, and the node's number."""
        with connection.transaction():
            timeout = f"SET LOCAL idle_in_transaction_session_timeout = {self._idle_ms}"
            connection.execute(
                f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {timeout}".encode(), prepare=False
            )
            connection.execute("SELECT pg_advisory_xact_lock(0, $1::int)", [_number("create")])
            space = upgrade(connection, self.address)
            connection.execute("SELECT set_config('application_name', $1, false)", [_application(name)])
            row = connection.execute("SELECT id FROM nodes WHERE name = $1", [name]).fetchone()
            if row is None:
                (row,) = connection.execute(
                    "INSERT INTO nodes (id, name, host) SELECT COALESCE(MAX(id), 0) + 1, $1, $2 FROM nodes "
                    "RETURNING id",
                    [name, socket.gethostname()],
                ).fetchall()
        return space, row[0]

    def _begin(self, first: Callable[[Connection], T]) -> tuple[Connection, T]:
        """Return a connection on which `first` has succeeded, and its result. Only `first` is retried."""
        while True:
            connection = None
            with suppress(IndexError):
                connection = self._spares().pop()
            was_spare = connection is not None
            try:
                connection = connection or self._connect()
                result, self._away_since = first(connection), None
                return connection, result
            except BaseException as error:
                lost = isinstance(error, psycopg.Error) and (connection is None or connection.closed)
                if connection:
                    connection.close()
                if not lost:
                    raise
                if not was_spare:
                    self._wait_for_server(error)

    def _wait_for_server(self, error: BaseException) -> None:
        """Pause before a retry, or raise. Calls queue behind one another, so they share one timeout."""
        since = self._away_since = self._away_since or time.monotonic()
        if time.monotonic() - since >= self._retry_timeout:
            raise unreachable(self.address, error, self._advice) from None
        time.sleep(0.2)

    def _spares(self) -> list[Connection]:
        spares: list[Connection] = getattr(self._held, "spare", self._spare)
        return spares

    def reserve_connection(self) -> None:
        """Keep this thread's connection for it alone, so that a server that is full cannot shut it out."""
        vars(self._held).setdefault("spare", _Reserved())

    @contextmanager
    def _session(self, first: Callable[[Connection], T]) -> Iterator[tuple[Connection, T]]:
        held: Connection | None = getattr(self._held, "connection", None)
        connection, result = (held, None) if held else self._begin(first)
        try:
            yield connection, first(connection) if held else result  # type: ignore[misc]
        except psycopg.Error as error:
            if connection.closed:
                raise Interrupted(
                    f"The connection to the catalog {self.address} was lost. Try again."
                ) from None
            if isinstance(error, psycopg.OperationalError):
                raise CkptfsError(f"The catalog {self.address} failed: {first_line(error)}.") from None
            raise
        finally:
            if not held:
                is_clean = connection.info.transaction_status == TransactionStatus.IDLE
                if is_clean and len(self._spares()) < _SPARE_CONNECTIONS:
                    self._spares().append(connection)
                else:
                    connection.close()

    def _begin_transaction(self, connection: Connection, mode: Mode) -> PostgresTransaction:
        """A writer checks the format too: the catalog may have been upgraded while this node was cut off."""
        tx = PostgresTransaction(connection, mode, self._space, self.node)
        if not mode.writes:
            tx.begin_reading()
            return tx
        state, found = tx.begin_writing(self._idle_ms)
        if found != schema.newest() or (self.member and state == "dead"):
            connection.pgconn.exec_(b"ROLLBACK")
            raise DeclaredDead() if found == schema.newest() else schema.unknown_format(found, self.address)
        return tx

    @contextmanager
    def transaction(self, mode: Mode) -> Iterator[Transaction]:
        with self._session(lambda connection: self._begin_transaction(connection, mode)) as (connection, tx):
            try:
                yield tx
                tx.commit()
                if tx.topics:  # Inside the transaction, a full notification queue would fail the commit.
                    with suppress(psycopg.Error):
                        notify = f"NOTIFY {self._channel}, '{' '.join(tx.topics)}'"
                        connection.execute(notify.encode(), prepare=False)
            except (psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected) as error:
                if mode is not Mode.WRITE:
                    raise Conflict() from None
                if isinstance(error, psycopg.errors.DeadlockDetected):
                    raise Interrupted(f"The catalog {self.address} was too busy. Try again.") from None
                raise
            finally:
                if connection.info.transaction_status in (
                    TransactionStatus.INTRANS,
                    TransactionStatus.INERROR,
                ):
                    # psycopg forgets its prepared statements at a ROLLBACK that it sees.
                    with suppress(psycopg.Error):
                        connection.pgconn.exec_(b"ROLLBACK")

    @property
    def _channel(self) -> str:
        return f'"ckptfs {self._space}"'

    @contextmanager
    def listen(self) -> Iterator[Receive]:
        """Listen on a connection of its own. Raises Interrupted when that cannot be made, or is lost."""
        try:
            with self._connect() as connection:
                connection.execute(f"LISTEN {self._channel}".encode(), prepare=False)
                readable = select.poll()  # `Connection.notifies` would wake ten times a second.
                readable.register(connection, select.POLLIN)

                def receive(seconds: float) -> list[str]:
                    readable.poll(1000 * seconds)
                    connection.pgconn.consume_input()
                    payloads = (each.extra for each in iter(connection.pgconn.notifies, None))
                    return b" ".join(payloads).decode(errors="replace").split()

                yield receive
        except psycopg.Error as error:
            raise Interrupted(
                f"The catalog {self.address} cannot send events: {first_line(error)}."
            ) from None

    def aside(self, sql: str, *args: object) -> Sequence[Any]:
        """Run a statement without waiting for the writers' lock, which a stopped node may hold."""
        statement, _ = translate(sql, self.node)
        with self._session(lambda connection: connection.execute(statement, args).fetchall()) as (_, rows):
            return rows

    def disconnect(self, node: str) -> None:
        """End every session of the node with this name."""
        query = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = ?"
        self.aside(query, _application(node))

    @contextmanager
    def lock(self, name: str, *, shared: bool, wait: bool) -> Iterator[None]:
        call = f"lock{'_shared' * shared}({self._space}, {_number(name)})"

        def take(connection: Connection) -> bool:
            query = f"SELECT pg_advisory_{call} IS NOT NULL" if wait else f"SELECT pg_try_advisory_{call}"
            return bool(connection.execute(query.encode()).fetchall()[0][0])

        names: tuple[str, ...] = getattr(self._held, "names", ())
        if name in names and not (wait or shared):  # The server would grant a session its own lock.
            raise BlockingIOError(name)
        with self._session(take) as (connection, taken):
            if not taken:
                raise BlockingIOError(name)
            self._held.connection, self._held.names = connection, (*names, name)
            try:
                yield
            finally:
                self._held.connection, self._held.names = connection if names else None, names
                try:
                    connection.execute(f"SELECT pg_advisory_un{call}".encode())
                except psycopg.Error:
                    connection.close()

    def sync(self) -> None:
        """Do nothing: a commit returns only once it is on the server's disk."""

    def keep_ballast(self) -> None:
        """Do nothing: the store's disk holds no part of this catalog."""

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()


def _application(node: str) -> str:
    """Return the `application_name` by which the server knows a node's sessions."""
    return f"{APPLICATION} {node}"


def _number(lock: str) -> int:
    return zlib.crc32(lock.encode()) >> 1
