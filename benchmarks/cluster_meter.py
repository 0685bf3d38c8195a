"""What a stretch of work costs a PostgreSQL catalog, for cluster_catalog.py."""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psycopg

from ckptfs.catalog.postgres import Postgres
from ckptfs.catalog.transaction import Mode, Transaction
from ckptfs.remote.directory import DirectoryRemote

_STATEMENTS = (
    "SELECT calls, rows, shared_blks_hit + shared_blks_read, query FROM pg_stat_statements "
    "WHERE query NOT LIKE '%pg_stat_%' ORDER BY 3 DESC"
)


def _cpu(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock for the CPU time of a process.


class Meter:
    """The server counts statements, rows and pages. This process counts the rest, inside `watching`."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._counts: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()
        self.costs: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.queries: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        server.sql("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")

    def _server_cpu(self) -> float:
        """Of its live processes, and of those that have ended."""
        pid = self._server.process.pid
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[13:15]
        seconds = sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(OSError):
                seconds += _cpu(int(child))
        return seconds

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._server.sql("SELECT pg_stat_statements_reset()")
        self._counts = cost = self.costs[name]
        server, client = self._server_cpu(), time.process_time()
        yield
        self._counts = defaultdict(float)
        cost["client"] += time.process_time() - client
        cost["server"] += self._server_cpu() - server
        for calls, rows, pages, query in self._server.sql(_STATEMENTS):
            for what, count in (("statements", calls), ("rows", rows), ("pages", pages)):
                cost[what] += count
                self.queries[name][query][what] += count

    def _counting(self, what: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            with self._lock:
                self._counts[what] += 1
            return call(*arguments)

        return counted

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Count round trips and GETs, and what is spent while the writers' lock is held exclusively."""
        wait, transaction, held = psycopg.Connection.wait, Postgres.transaction, threading.local()

        def trip(*arguments: Any, **named: Any) -> Any:
            with self._lock:
                self._counts["trips"] += 1
                self._counts["locked trips"] += getattr(held, "now", False)
            return wait(*arguments, **named)

        @contextmanager
        def timed(server: Postgres, mode: Mode) -> Iterator[Transaction]:
            with transaction(server, mode) as tx:
                held.now, pid = mode is Mode.WRITE, vars(tx)["_connection"].info.backend_pid
                since = time.thread_time() + _cpu(pid)
                try:
                    yield tx
                finally:
                    held.now = False
                    with self._lock:
                        self._counts["writes"] += mode.writes
                        if mode is Mode.WRITE:
                            self._counts["lock"] += time.thread_time() + _cpu(pid) - since
                            self._counts["locked writes"] += 1
                            self._counts["locked trips"] += 1  # The commit.

        with (
            patch.object(psycopg.Connection, "wait", trip),
            patch.object(Postgres, "transaction", timed),
            patch.object(DirectoryRemote, "get", self._counting("gets", DirectoryRemote.get)),
        ):
            yield
