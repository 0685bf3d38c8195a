"""What each version costs in the remote."""

from ckptfs.catalog.db import Database


def added_bytes(db: Database) -> dict[int, int]:
    """Return the stored bytes of each version. A shared chunk counts for the oldest version that has it."""
    with db.read() as tx:
        rows = tx.rows(
            "SELECT e.oldest, SUM(c.length) "
            "FROM (SELECT hash, MIN(version) AS oldest FROM extents GROUP BY hash) e "
            "JOIN chunks c ON c.hash = e.hash GROUP BY e.oldest"
        )
    return {version: int(length) for version, length in rows}
