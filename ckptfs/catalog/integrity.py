"""The database's own checks."""

from ckptfs.catalog.address import parse_address, unreachable
from ckptfs.catalog.db import Database
from ckptfs.catalog.sqlite import broken
from ckptfs.errors import UsageError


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
    """Check every page of a SQLite catalog, without blocking writers. PostgreSQL checks its own."""
    if catalog.shared:
        return
    with catalog.read() as tx:
        if (verdict := tx.value("PRAGMA quick_check(1)")) != "ok":
            raise broken(catalog.directory / "catalog.db", verdict.splitlines()[-1])
