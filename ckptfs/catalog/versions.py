"""Versions, their hot files, and who needs them.

A version lives while an inode shows it or a holder holds it. One that loses a user becomes *loose*,
and `reap` looks at it later: so a cut can read the tree, and then hold what it saw.
"""

import time
from collections.abc import Iterable
from itertools import islice

from ckptfs.catalog.changes import VERSION
from ckptfs.catalog.chunks import ChunkIndex
from ckptfs.catalog.db import Database, Transaction
from ckptfs.model import Version

_VERSIONS = (
    "SELECT v.id, v.size, v.hot, COALESCE(h.complete, 0), v.synced, v.stored, v.durable, v.damaged, "
    "v.nans, v.sha256 FROM versions v LEFT JOIN hot_files h ON h.id = v.hot"
)
IDLE = (
    "NOT EXISTS (SELECT 1 FROM handles WHERE hot = hot_files.id) "
    "AND NOT EXISTS (SELECT 1 FROM inodes WHERE work = hot_files.id)"
)
_SETTABLE = frozenset(Version._fields) - {"id", "size", "complete"}
BATCH = 500


def loosen(tx: Transaction, version: int | None) -> None:
    if version is not None:
        tx.run("INSERT INTO loose VALUES (?) ON CONFLICT DO NOTHING", version)


def trash_if_unused(tx: Transaction, hot: int | None) -> None:
    unused = f"{IDLE} AND NOT EXISTS (SELECT 1 FROM versions WHERE hot = hot_files.id)"
    if hot is not None and tx.run(f"DELETE FROM hot_files WHERE id = ? AND {unused}", hot):
        tx.run("INSERT INTO trash VALUES (?)", hot)


def set_holds(tx: Transaction, holder: bytes, versions: Iterable[int]) -> None:
    """Make `holder` hold exactly these versions."""
    wanted, held = set(versions), set(tx.column("SELECT version FROM holds WHERE holder = ?", holder))
    for version in held - wanted:
        tx.run("DELETE FROM holds WHERE holder = ? AND version = ?", holder, version)
        loosen(tx, version)
    tx.run_many("INSERT INTO holds VALUES (?, ?)", [(holder, version) for version in wanted - held])


class Versions:
    def __init__(self, db: Database, chunks: ChunkIndex) -> None:
        self._db = db
        self._chunks = chunks

    def _where(self, condition: str, *args: object) -> list[Version]:
        with self._db.read() as tx:
            return [Version(*row) for row in tx.rows(f"{_VERSIONS} WHERE {condition}", *args)]

    def find(self, version: int | None) -> Version | None:
        found = self._where("v.id = ?", version)
        return found[0] if found else None

    def __getitem__(self, version: int | None) -> Version:
        found = self.find(version)
        if found is None:
            raise KeyError(version)
        return found

    def all(self) -> list[Version]:
        return self._where("TRUE")

    def on_hot_file(self, hot: int) -> list[Version]:
        return self._where("v.hot = ?", hot)

    def waiting(self) -> list[Version]:
        """Those that are not durable."""
        return self._where("v.durable = 0")

    def unsynced(self, sealed_before: float) -> list[Version]:
        """Those that power loss would leave in doubt: neither synced nor hashed."""
        unsafe = "v.durable = 0 AND v.synced = 0 AND v.stored = 0 AND v.damaged = 0"
        return self._where(f"{unsafe} AND v.sealed_at <= ?", sealed_before)

    def damaged(self) -> list[Version]:
        return self._where("v.damaged = 1")

    def add(
        self, size: int, hot: int | None, version: int | None = None, **fields: int | bytes | None
    ) -> int:
        with self._db.write() as tx:
            version = version or tx.next_id()
            tx.run(
                "INSERT INTO versions (id, size, hot, stored, sealed_at) VALUES (?, ?, ?, ?, ?)",
                *(version, size, hot, int(size == 0), time.time()),
            )
            if fields:
                self.update(version, **fields)
        return version

    def clone(self, version: int | None, hot: int | None) -> int:
        """A new version with the same content, for another inode. `hot` is its own synced copy."""
        with self._db.write():
            old = self[version]
            facts = {name: getattr(old, name) for name in ("stored", "damaged", "nans", "sha256")}
            new = self.add(old.size, hot, None, synced=1, **facts)
            self._chunks.set_extents(new, self._chunks.extents(old.id))
        return new

    def update(self, version: int, **fields: int | bytes | None) -> None:
        assert fields.keys() <= _SETTABLE
        with self._db.write() as tx:
            before = tx.value("SELECT hot FROM versions WHERE id = ?", version) if "hot" in fields else None
            assignments = ", ".join(f"{name} = ?" for name in fields)
            tx.run(f"UPDATE versions SET {assignments} WHERE id = ?", *fields.values(), version)
            trash_if_unused(tx, before)

    def vacate(self, version: int) -> list[bytes]:
        """Free an id that another catalog has given to other content. Return its holders, who keep the id.

        The content moves to a new id, along with the inode that shows it.
        """
        with self._db.write() as tx:
            moved = tx.next_id()
            self._chunks.set_extents(moved, self._chunks.extents(version))
            self._chunks.drop_extents(version)
            tx.run("UPDATE versions SET id = ? WHERE id = ?", moved, version)
            tx.run("UPDATE inodes SET version = ? WHERE version = ?", moved, version)
            loosen(tx, moved)
            return tx.column("SELECT holder FROM holds WHERE version = ?", version)

    def hold(self, holder: bytes, versions: Iterable[int]) -> None:
        """Add to what `holder` holds, in short transactions."""
        rows = ((holder, version) for version in versions)
        while batch := list(islice(rows, BATCH)):
            with self._db.write() as tx:
                tx.run_many("INSERT INTO holds VALUES (?, ?) ON CONFLICT DO NOTHING", batch)

    def let_go(self, holder: bytes) -> None:
        while True:
            with self._db.write() as tx:
                batch = tx.column("SELECT version FROM holds WHERE holder = ? LIMIT ?", holder, BATCH)
                for version in batch:
                    tx.run("DELETE FROM holds WHERE holder = ? AND version = ?", holder, version)
                    loosen(tx, version)
            if len(batch) < BATCH:
                return

    def has_garbage(self) -> bool:
        with self._db.read() as tx:
            return bool(tx.row("SELECT 1 FROM loose LIMIT 1") or tx.row("SELECT 1 FROM trash LIMIT 1"))

    def reap(self) -> bool:
        """Delete some of the versions that nobody needs. Return whether there may be more."""
        with self._db.write() as tx:
            batch = tx.column("SELECT version FROM loose LIMIT ?", BATCH // 4)
            for version in batch:
                tx.run("DELETE FROM loose WHERE version = ?", version)
                row = tx.row(
                    "DELETE FROM versions WHERE id = ? "
                    "AND NOT EXISTS (SELECT 1 FROM holds WHERE version = ?) "
                    "AND NOT EXISTS (SELECT 1 FROM inodes WHERE version = ?) RETURNING hot, stored",
                    *(version, version, version),
                )
                if row:
                    self._chunks.drop_extents(version)
                    trash_if_unused(tx, row[0])
                    if row[1]:
                        tx.changed(VERSION, version.to_bytes(8))
        return bool(batch)

    def new_hot(self, *, complete: bool) -> int:
        with self._db.write() as tx:
            hot = tx.next_id()
            tx.run("INSERT INTO hot_files VALUES (?, ?, ?)", hot, int(complete), time.time())
        return hot

    def use_hot(self, hot: int, *, complete: bool) -> bool:
        """Note that a hot file was just used. Return whether it still exists."""
        with self._db.write() as tx:
            query = "UPDATE hot_files SET complete = ?, used_at = ? WHERE id = ?"
            return bool(tx.run(query, int(complete), time.time(), hot))

    def drop_hot_if_unused(self, hot: int) -> None:
        with self._db.write() as tx:
            trash_if_unused(tx, hot)

    def hot_files(self) -> dict[int, float]:
        """Every hot file, with when it was last used."""
        with self._db.read() as tx:
            return dict(tx.rows("SELECT id, used_at FROM hot_files"))

    def evict(self, hot: int) -> bool:
        """Give up a hot file, if nobody has it open and the remote has all that is in it."""
        with self._db.write() as tx:
            versions = self.on_hot_file(hot)
            if not versions or not tx.row(f"SELECT 1 FROM hot_files WHERE id = ? AND {IDLE}", hot):
                return False
            if not all(self.is_safe(v) if v.complete else v.durable for v in versions):
                return False
            tx.run("UPDATE versions SET hot = NULL WHERE hot = ?", hot)
            trash_if_unused(tx, hot)
        return True

    def is_safe(self, version: Version) -> bool:
        """Whether the remote has a good copy, as far as is known."""
        sound = version.durable and version.stored and not version.damaged
        return bool(sound and not self._chunks.bad_extents(version.id))

    def trash(self) -> list[int]:
        with self._db.read() as tx:
            return tx.column("SELECT hot FROM trash")

    def forget_trash(self, hots: Iterable[int]) -> None:
        with self._db.write() as tx:
            tx.run_many("DELETE FROM trash WHERE hot = ?", [(hot,) for hot in hots])
