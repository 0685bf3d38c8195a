"""When a hot file is in use, as conditions on a row of `hot_files`, and what becomes of one that is not."""

from ckptfs.catalog.transaction import Transaction

AT_WORK = "EXISTS (SELECT 1 FROM inodes WHERE worker = hot_files.node AND work = hot_files.id)"
LIVED_IN = "EXISTS (SELECT 1 FROM residents WHERE node = hot_files.node AND hot = hot_files.id)"
IDLE = (
    f"NOT EXISTS (SELECT 1 FROM handles WHERE node = hot_files.node AND hot = hot_files.id) AND NOT {AT_WORK}"
)


def trash_if_unused(tx: Transaction, hot: int | None) -> None:
    query = f"DELETE FROM hot_files WHERE id = ? AND {IDLE} AND NOT {LIVED_IN} RETURNING node"
    if hot is not None and (row := tx.row(query, hot)):
        tx.run("INSERT INTO trash VALUES (?, ?)", hot, row[0])
