"""The database's own checks."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.catalog.address import parse_address, unreachable
from ckptfs.catalog.db import Database
from ckptfs.errors import Damaged, UsageError


def _damaged(fault: object) -> Damaged:
    return Damaged(
        f"The catalog is damaged ({fault}). Mount the remote on a new store, and keep this one, "
        "whose hot/ may hold saves that are not durable."
    )


@contextmanager
def explained() -> Iterator[None]:
    """A broken page can show in any query."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise _damaged(error) from error


def check_server(url: str) -> str:
    """Connect, and create nothing. Return the URL without its password."""
    parameters, address = parse_address(url)
    import psycopg

    try:
        with psycopg.connect(**{"connect_timeout": 5, **parameters}) as connection:  # type: ignore[arg-type]
            query = "SELECT has_schema_privilege(current_schema, 'CREATE') AND NOT pg_is_in_recovery()"
            ((writable,),) = connection.execute(query).fetchall()
    except psycopg.Error as error:
        raise unreachable(address, error) from None
    if not writable:
        raise UsageError(f"{address} lets this user create no tables. Grant that, or name the primary.")
    return address


def check_pages(catalog: Database) -> None:
    """It reads every page, and holds up no writer. A server looks after its own."""
    if catalog.shared:
        return
    with explained(), catalog.read() as tx:
        if (verdict := tx.value("PRAGMA quick_check(1)")) != "ok":
            raise _damaged(verdict.splitlines()[-1])
