"""SQL conditions that say whether a row of `hot_files` is in use."""

from ckptfs.catalog.transaction import Transaction

BEING_WRITTEN = "EXISTS (SELECT 1 FROM inodes WHERE worker = hot_files.node AND work = hot_files.id)"
HAS_VERSION = "EXISTS (SELECT 1 FROM residents WHERE node = hot_files.node AND hot = hot_files.id)"
_OPEN = "EXISTS (SELECT 1 FROM handles WHERE node = hot_files.node AND hot = hot_files.id)"
IDLE = f"NOT {_OPEN} AND NOT {BEING_WRITTEN}"


def trash_if_unused(tx: Transaction, *hots: int | None) -> None:
    """List as trash those of these hot files that have no version, handle or writer."""
    query = f"DELETE FROM hot_files WHERE id IN ({{}}) AND {IDLE} AND NOT {HAS_VERSION} RETURNING id, node"
    tx.insert("INSERT INTO trash VALUES {}", tx.rows_among(query, [hot for hot in hots if hot is not None]))
