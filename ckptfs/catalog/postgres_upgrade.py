"""Applies the schema's steps to a catalog in PostgreSQL."""

from typing import Any

import psycopg

from ckptfs.catalog import schema
from ckptfs.catalog.address import first_line
from ckptfs.catalog.postgres_transaction import WRITERS_LOCK

APPLICATION = "ckptfs"
"""A session's application name. Once it has found the catalog current, its node's name is added."""
_EXISTS = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema AND tablename = 'ckptfs_format'"
_FORMAT = "SELECT version, 'ckptfs_format'::regclass::oid::int FROM ckptfs_format"
IN_USE = (
    f"'{APPLICATION} ' || name IN (SELECT application_name FROM pg_stat_activity) "
    "OR (state IN ('joining', 'joined') AND EXTRACT(EPOCH FROM clock_timestamp()) "
    "< lease + GREATEST(seen_at, EXTRACT(EPOCH FROM pg_postmaster_start_time())))"
)
"""The nodes that use the catalog. One with no session may reconnect until the server has been up a lease."""
_USERS = f"SELECT DISTINCT host FROM nodes WHERE {IN_USE} ORDER BY host"


def upgrade(connection: psycopg.Connection[Any], address: str) -> int:
    """Apply the missing steps. Return the number that sets this volume's locks apart from other volumes'.

    The caller's transaction holds the lock that every process takes to open a catalog.
    """
    if not connection.execute(_EXISTS).fetchone():
        _apply(connection, 0, "INSERT INTO ckptfs_format VALUES")
    ((found, space),) = connection.execute(_FORMAT).fetchall()
    if not schema.is_current(found, address):
        if hosts := [host for (host,) in connection.execute(_USERS)]:
            more = f" and {len(hosts) - 3} more" if len(hosts) > 3 else ""
            raise schema.in_use(found, address, f"on {', '.join(hosts[:3])}{more}")
        connection.execute("SELECT pg_advisory_xact_lock($1::int, $2::int)", [space, WRITERS_LOCK])
        try:
            _apply(connection, found, "UPDATE ckptfs_format SET version =")
        except psycopg.Error as error:
            if connection.closed:
                raise  # The caller connects again.
            raise schema.failed(found, address, first_line(error)) from None
    return int(space)


def _apply(connection: psycopg.Connection[Any], found: int, recording: str) -> None:
    script = f"{schema.postgres_script(found)}{recording} ({schema.newest()})"
    connection.execute(script.encode(), prepare=False)
