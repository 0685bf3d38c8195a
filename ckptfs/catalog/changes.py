"""The journal of what the next snapshot must look at. It has only names; a change set reads their state."""

from typing import NamedTuple

from ckptfs.catalog.db import Database
from ckptfs.catalog.events import Topic
from ckptfs.catalog.transaction import Transaction
from ckptfs.model import ROOT

SUBTREE = "subtree"
"""A name was added or removed, with everything below it."""
ATTRIBUTES = "attributes"
GROWTH = "growth"
"""A file was only appended to, so publishing it is not urgent."""
VERSION = "version"
PACK = "pack"
GENERATION = "generation"
PART = "part"
"""A part of the index must be written again, although none of its packs has changed."""
_KEPT = 1


class Change(NamedTuple):
    kind: str
    name: bytes
    id: int

    @property
    def is_name(self) -> bool:
        return self.kind in (SUBTREE, ATTRIBUTES, GROWTH)

    def place(self) -> tuple[int, bytes]:
        """Return the directory's inode and the name in it. The root is the empty name in itself."""
        return int.from_bytes(self.name[:8]), self.name[8:]


def note_name(tx: Transaction, kind: str, parent: int, name: bytes) -> None:
    tx.changed(kind, parent.to_bytes(8) + name)
    if kind != GROWTH:
        tx.topics.add(Topic.NAMES_CHANGED)


def note_inode(tx: Transaction, kind: str, inode: int) -> None:
    names = (
        [(ROOT, b"")] if inode == ROOT else tx.rows("SELECT parent, name FROM entries WHERE inode = ?", inode)
    )
    for parent, name in names:
        note_name(tx, kind, parent, name)


class Changes:
    def __init__(self, db: Database) -> None:
        self._db = db

    def since(self, after: int = 0) -> list[Change]:
        with self._db.read() as tx:
            return [Change(*row) for row in tx.rows("SELECT kind, name, id FROM changes WHERE id > ?", after)]

    def newest(self, *, urgent: bool = False) -> int:
        """Return the id of the latest change, or 0."""
        with self._db.read() as tx:
            lazy = (GROWTH, VERSION) if urgent else ("", "")
            query = "SELECT id FROM changes WHERE kind NOT IN (?, ?) ORDER BY id DESC LIMIT 1"
            return int(tx.value(query, *lazy) or 0)

    def note(self, parent: int, name: bytes) -> None:
        with self._db.write() as tx:
            note_name(tx, SUBTREE, parent, name)

    def note_generation(self, generation: int) -> None:
        with self._db.write() as tx:
            tx.changed(GENERATION, generation.to_bytes(8))
            tx.topics.add(Topic.NAMES_CHANGED)

    def note_ending(self) -> None:
        """Make a snapshot due because a job's ending has changed, and with it perhaps some verdicts."""
        self.note_generation(0)

    def make_due(self) -> None:
        """Make a snapshot due for the sake of something that every commit looks at, such as the settings."""
        self.note_generation(0)

    def keep(self, parent: int, name: bytes) -> tuple[str, bytes]:
        """Put a name in the journal without making a snapshot due. Return its kind and key."""
        key = SUBTREE, parent.to_bytes(8) + name
        with self._db.write() as tx:
            tx.run("INSERT INTO changes VALUES (?, ?, ?) ON CONFLICT DO NOTHING", *key, _KEPT)
        return key

    def settle(self, changes: list[Change]) -> None:
        """Forget changes that are published, unless they have happened again since."""
        for start in range(0, len(changes), 1000):
            batch = changes[start : start + 1000]
            with self._db.write() as tx:  # Only those that were kept share an id.
                tx.run_among("DELETE FROM changes WHERE id IN ({})", [c.id for c in batch if c.id != _KEPT])
                query = "DELETE FROM changes WHERE kind = ? AND name = ? AND id = ?"
                tx.run_many(query, [change for change in batch if change.id == _KEPT])

    def clear(self) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM changes")
