"""Creating and upgrading the catalog. The tables are described in the .sql files beside this one."""

import sqlite3
from pathlib import Path

from ckptfs.errors import UsageError

VERSION = 1


def upgrade(connection: sqlite3.Connection, path: Path, *, scratch: bool) -> None:
    """A `scratch` catalog ends with its command, so it needs no record of migrations."""
    found = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > VERSION:
        raise UsageError(
            f"The catalog {path} has format {found}, and this ckptfs knows up to {VERSION}. Upgrade ckptfs."
        )
    if found == VERSION:
        return
    if scratch:
        connection.executescript(";".join(["BEGIN", *_statements(), "COMMIT"]))
    else:
        _migrate(connection)
    connection.execute(f"PRAGMA user_version = {VERSION}")


def _statements() -> list[str]:
    text = ";".join(Path(__file__).with_name(name).read_text() for name in ("tree.sql", "chunks.sql"))
    return " ".join(line.partition("--")[0] for line in text.splitlines()).split(";")


def _migrate(connection: sqlite3.Connection) -> None:
    import sqlite_utils  # Slow to import, and rarely needed.

    migrations = sqlite_utils.Migrations("ckptfs")

    @migrations()
    def create_tables(db: sqlite_utils.Database) -> None:
        for statement in _statements():
            db.execute(statement)

    migrations.apply(sqlite_utils.Database(connection, recursive_triggers=False, execute_plugins=False))
