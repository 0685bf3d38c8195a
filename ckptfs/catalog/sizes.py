"""What each version costs in the remote."""

from ckptfs.catalog.db import Database


def added_bytes(db: Database) -> dict[int, int]:
    """Stored bytes by version. A chunk that several share counts for the oldest of them."""
    with db.read() as tx:
        rows = tx.rows(
            "SELECT e.oldest, SUM(c.length) "
            "FROM (SELECT hash, MIN(version) AS oldest FROM extents GROUP BY hash) e "
            "JOIN chunks c ON c.hash = e.hash GROUP BY e.oldest"
        )
    return {version: int(length) for version, length in rows}
