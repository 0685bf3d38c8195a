"""References to versions, which are the rows of the table `holds`.

A version is kept while it is an inode's content or a *holder* refers to it: a record, a change set or a
generation. A version that loses either is listed in the table `loose`, and `Versions.reap` checks it later.
The delay lets a change set read the tree first, and then add references to what it saw.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ckptfs.catalog.transaction import Transaction


def mark_maybe_unreferenced(tx: Transaction, version: int | None) -> None:
    if version is not None:
        tx.run("INSERT INTO loose VALUES (?) ON CONFLICT DO NOTHING", version)


def set_all_refs(tx: Transaction, holders: Mapping[bytes, Iterable[int]]) -> None:
    """Make each holder refer to exactly its versions."""
    wanted = {(holder, version) for holder, versions in holders.items() for version in versions}
    held = set(tx.rows_among("SELECT holder, version FROM holds WHERE holder IN ({})", holders))
    drop_refs(tx, held - wanted)
    tx.insert("INSERT INTO holds VALUES {}", wanted - held)


def drop_refs(tx: Transaction, refs: Collection[tuple[bytes, int]]) -> None:
    by_holder = defaultdict(list)
    for holder, version in refs:
        by_holder[holder].append(version)
    for holder, versions in by_holder.items():
        if len(versions) > 1:
            tx.run_among("DELETE FROM holds WHERE holder = ? AND version IN ({})", versions, holder)
    alone = [(holder, versions[0]) for holder, versions in by_holder.items() if len(versions) == 1]
    tx.run_many("DELETE FROM holds WHERE holder = ? AND version = ?", alone)
    tx.insert("INSERT INTO loose VALUES {} ON CONFLICT DO NOTHING", {(version,) for _, version in refs})
