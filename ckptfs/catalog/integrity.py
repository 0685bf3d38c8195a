"""The database's own check of its file."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.catalog.db import Database
from ckptfs.errors import Damaged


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


def check_pages(catalog: Database) -> None:
    """It reads every page, and holds up no writer."""
    with explained(), catalog.read() as tx:
        if (verdict := tx.value("PRAGMA quick_check(1)")) != "ok":
            raise _damaged(verdict.splitlines()[-1])
