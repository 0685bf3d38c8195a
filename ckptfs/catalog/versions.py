"""Versions, and their hot files, which the table `residents` lists. refs.py says how long one is kept."""

import time
from collections.abc import Collection, Iterable
from itertools import islice

from ckptfs.catalog.changes import VERSION
from ckptfs.catalog.chunks import ChunkIndex
from ckptfs.catalog.db import Database
from ckptfs.catalog.events import Topic
from ckptfs.catalog.hot_usage import BEING_WRITTEN, HAS_VERSION, IDLE, trash_if_unused
from ckptfs.catalog.jobs import NO_ORIGIN
from ckptfs.catalog.refs import drop_refs, mark_maybe_unreferenced
from ckptfs.model import Version
from ckptfs.repository.evidence import Origin

_VERSIONS = (
    "SELECT v.id, v.size, r.hot, COALESCE(h.complete, 0), CASE WHEN v.node = @node THEN v.synced ELSE 0 END, "
    "v.stored, v.durable, v.damaged, v.nans, v.sha256, v.node, "
    "v.stored = 0 AND v.damaged = 0 AND v.node <> @node "
    "FROM versions v LEFT JOIN residents r ON r.version = v.id AND r.node = @node "
    "LEFT JOIN hot_files h ON h.id = r.hot"
)
_SETTABLE = frozenset(Version._fields) - {"id", "size", "complete", "elsewhere"}
IMPORT_HOLDER = b"import"
"""The holder of an import's versions. They have no hot file, since the command packs the source files."""
TO_UPLOAD = (
    "stored = 0 AND damaged = 0 AND (EXISTS (SELECT 1 FROM inodes WHERE version = v.id) "
    "OR EXISTS (SELECT 1 FROM holds WHERE version = v.id AND holder <> ?))"
)
"""The condition that a version is needed and not yet uploaded. Its parameter is IMPORT_HOLDER."""
BATCH = 500


class Versions:
    def __init__(self, db: Database, chunks: ChunkIndex) -> None:
        self._db = db
        self._chunks = chunks

    def _where(self, condition: str, *args: object) -> list[Version]:
        with self._db.read() as tx:
            return sorted(Version(*row) for row in tx.rows(f"{_VERSIONS} WHERE {condition}", *args))

    def find(self, version: int | None) -> Version | None:
        found = self._where("v.id = ?", version)
        return found[0] if found else None

    def __getitem__(self, version: int | None) -> Version:
        found = self.find(version)
        if found is None:
            raise KeyError(version)
        return found

    def among(self, versions: Iterable[int]) -> list[Version]:
        """Return those of these versions that exist."""
        with self._db.read() as tx:
            rows = tx.rows_among(f"{_VERSIONS} WHERE v.id IN ({{}})", set(versions))
            return sorted(Version(*row) for row in rows)

    def all(self) -> list[Version]:
        return self._where("TRUE")

    def count(self, *, up_to: int) -> int:
        with self._db.read() as tx:
            return int(tx.value("SELECT COUNT(*) FROM versions WHERE id <= ?", up_to))

    def on_hot_file(self, hot: int) -> list[Version]:
        return self._where("v.id IN (SELECT version FROM residents WHERE node = @node AND hot = ?)", hot)

    def share_a_file(self, one: int, other: int) -> bool:
        """Say whether some node has both in one hot file, so that the shorter is a prefix of the longer."""
        with self._db.read() as tx:
            query = (
                "SELECT 1 FROM residents a JOIN residents b USING (hot) WHERE a.version = ? AND b.version = ?"
            )
            return bool(tx.row(query, one, other))

    def shares_hot_file_elsewhere(self, version: int) -> bool:
        """Say whether another node has a version in a hot file that has a writer or a second version."""
        with self._db.read() as tx:
            query = (
                "SELECT 1 FROM residents r JOIN hot_files ON hot_files.id = r.hot "
                f"WHERE r.version = ? AND r.node <> @node AND ({BEING_WRITTEN} OR EXISTS "
                "(SELECT 1 FROM residents WHERE node = r.node AND hot = r.hot AND version <> r.version))"
            )
            return bool(tx.row(query, version))

    def unstored(self) -> list[Version]:
        """Return the versions of all nodes that are not stored, including lost ones."""
        return self._where("v.stored = 0 AND v.durable = 0")

    def lost(self) -> list[Version]:
        """Return the versions whose only copy was lost before it was stored."""
        return self._where("v.stored = 0 AND v.durable = 0 AND v.damaged <> 0")

    def want(self, version: int) -> None:
        """Ask the node that has a version to upload it first."""
        with self._db.write() as tx:
            tx.run("UPDATE versions SET wanted = 1 WHERE id = ?", version)

    def waiting(self) -> list[Version]:
        """Return the versions that are not durable."""
        return self._where("v.durable = 0")

    def shown_bytes_waiting(self, *, own: bool) -> int:
        with self._db.read() as tx:
            query = (
                f"SELECT SUM(size) FROM versions v WHERE durable = 0 {'AND node = @node' * own} "
                "AND EXISTS (SELECT 1 FROM inodes WHERE version = v.id)"
            )
            return int(tx.value(query) or 0)

    def unsynced(self, sealed_before: float) -> list[Version]:
        """Return the versions that could not be trusted after power loss, being neither synced nor hashed."""
        unsafe = "v.node = @node AND v.durable = 0 AND v.synced = 0 AND v.stored = 0 AND v.damaged = 0"
        return self._where(f"{unsafe} AND v.sealed_at <= ?", sealed_before)

    def damaged(self) -> list[Version]:
        return self._where("v.damaged = 1")

    def add(
        self,
        size: int,
        hot: int | None,
        version: int | None = None,
        origin: Origin | None = None,
        /,
        **fields: int | bytes | None,
    ) -> int:
        with self._db.write() as tx:
            version = version or tx.next_id()
            tx.run(
                "INSERT INTO versions (id, size, node, stored, sealed_at, job, pid, marks) "
                "VALUES (?, ?, @node, ?, ?, ?, ?, ?)",
                *(version, size, int(size == 0), time.time(), *(origin or NO_ORIGIN)),
            )
            if hot:
                tx.run("INSERT INTO residents VALUES (?, @node, ?)", version, hot)
            if fields:
                self.update(version, **fields)
        return version

    def clone(self, version: int | None, hot: int | None) -> int:
        """Add a version with the same content, for another inode. `hot` is its own synced copy.

        If only another node has the content, the two versions share the hot file there.
        """
        with self._db.write() as tx:
            old = self[version]
            fields = {name: getattr(old, name) for name in ("stored", "damaged", "nans", "sha256")}
            new = self.add(old.size, hot, None, synced=1, **fields)
            if old.elsewhere:
                self.update(new, node=old.node, synced=0)
                tx.run(
                    "INSERT INTO residents SELECT ?, node, hot FROM residents WHERE version = ?", new, old.id
                )
            elif old.stored and self._db.shared:
                self.update(new, node=None)  # No job wrote it.
            self._chunks.copy_extents(old.id, new)
        return new

    def update(self, version: int, **fields: int | bytes | None) -> None:
        assert fields.keys() <= _SETTABLE
        with self._db.write() as tx:
            if "hot" in fields:
                before = tx.value(
                    "DELETE FROM residents WHERE version = ? AND node = @node RETURNING hot", version
                )
                if hot := fields.pop("hot"):
                    tx.run(
                        "INSERT INTO residents SELECT id, @node, ? FROM versions WHERE id = ?", hot, version
                    )
                trash_if_unused(tx, before)
            if assignments := ", ".join(f"{name} = ?" for name in fields):
                tx.run(f"UPDATE versions SET {assignments} WHERE id = ?", *fields.values(), version)
            if fields.get("damaged"):
                tx.topics.add(Topic.UPLOADED)

    def mark_durable(self, versions: Collection[int]) -> None:
        with self._db.write() as tx:
            tx.run_among("UPDATE versions SET durable = 1 WHERE id IN ({})", versions)

    def renumber(self, version: int) -> list[bytes]:
        """Free an id that another catalog has given to other content. Return its holders, who keep the id.

        The content moves to a new id, and its inode follows.
        """
        with self._db.write() as tx:
            moved = tx.next_id()
            self._chunks.copy_extents(version, moved)
            self._chunks.drop_extents(version)
            tx.run("UPDATE versions SET id = ? WHERE id = ?", moved, version)
            for table in ("inodes", "residents"):
                tx.run(f"UPDATE {table} SET version = ? WHERE version = ?", moved, version)
            mark_maybe_unreferenced(tx, moved)
            return tx.column("SELECT holder FROM holds WHERE version = ?", version)

    def add_refs(self, holder: bytes, versions: Iterable[int]) -> None:
        """Add references from `holder` to these versions, in short transactions."""
        rows = ((holder, version) for version in versions)
        while batch := list(islice(rows, BATCH)):
            with self._db.write() as tx:
                tx.insert("INSERT INTO holds VALUES {} ON CONFLICT DO NOTHING", batch)

    def release(self, holder: bytes) -> None:
        """Drop all of a holder's references, in short transactions."""
        while True:
            with self._db.write() as tx:
                batch = tx.column("SELECT version FROM holds WHERE holder = ? LIMIT ?", holder, BATCH)
                drop_refs(tx, [(holder, version) for version in batch])
            if len(batch) < BATCH:
                return

    def has_garbage(self) -> bool:
        with self._db.read() as tx:
            query = "SELECT EXISTS (SELECT 1 FROM loose) OR EXISTS (SELECT 1 FROM trash WHERE node = @node)"
            return bool(tx.value(query))

    def reap(self) -> bool:
        """Delete a batch of the versions that nothing refers to. Return whether there may be more."""
        with self._db.write() as tx:
            batch = tx.column("SELECT version FROM loose LIMIT ?", BATCH // 4)
            tx.run_among("DELETE FROM loose WHERE version IN ({})", batch)
            query = (
                "DELETE FROM versions WHERE id IN ({}) "
                "AND NOT EXISTS (SELECT 1 FROM holds WHERE version = versions.id) "
                "AND NOT EXISTS (SELECT 1 FROM inodes WHERE version = versions.id) RETURNING id, stored"
            )
            gone: dict[int, int] = dict(tx.rows_among(query, batch))
            tx.run_among("DELETE FROM extents WHERE version IN ({})", gone)
            tx.run_among("DELETE FROM unloaded WHERE version IN ({})", gone)
            query = "DELETE FROM residents WHERE version IN ({}) RETURNING hot"
            trash_if_unused(tx, *{hot for (hot,) in tx.rows_among(query, gone)})
            tx.changed(VERSION, *(version.to_bytes(8) for version, stored in gone.items() if stored))
        return bool(batch)

    def add_hot(self, hot: int, *, complete: bool) -> None:
        with self._db.write() as tx:
            tx.run("INSERT INTO hot_files VALUES (?, @node, ?, ?)", hot, int(complete), time.time())

    def use_hot(self, hot: int, *, complete: bool) -> bool:
        """Note that a hot file was just used. Return whether it still exists."""
        with self._db.write() as tx:
            query = "UPDATE hot_files SET complete = ?, used_at = ? WHERE id = ?"
            return bool(tx.run(query, int(complete), time.time(), hot))

    def drop_hot_if_unused(self, hot: int) -> None:
        with self._db.write() as tx:
            trash_if_unused(tx, hot)

    def drop_unused_hot_files(self) -> None:
        with self._db.write() as tx:
            for hot in tx.column(f"SELECT id FROM hot_files WHERE node = @node AND NOT {HAS_VERSION}"):
                trash_if_unused(tx, hot)

    def hot_files(self) -> dict[int, float]:
        """Return every hot file of this node, with when it was last used."""
        with self._db.read() as tx:
            return dict(tx.rows("SELECT id, used_at FROM hot_files WHERE node = @node"))

    def evict(self, hot: int) -> bool:
        """List a hot file as trash, if it is not open and the remote has all of it. Return whether it was."""
        return self._db.concurrently(lambda: self._evict(hot))

    def _evict(self, hot: int) -> bool:
        with self._db.write() as tx:
            # In this order, since a file that is being written may gain a version between two statements.
            is_idle = tx.row(f"SELECT 1 FROM hot_files WHERE id = ? AND {IDLE}", hot)
            if not (is_idle and (versions := self.on_hot_file(hot))):
                return False
            if not all(self.is_safe(v) if v.complete else v.durable for v in versions):
                return False
            tx.run("DELETE FROM residents WHERE node = @node AND hot = ?", hot)
            trash_if_unused(tx, hot)
        return True

    def is_safe(self, version: Version) -> bool:
        """Say whether the remote has a good copy, as far as is known."""
        sound = version.durable and version.stored and not version.damaged
        return bool(sound and self._chunks.sound_among([version.id]))

    def trash(self) -> list[int]:
        with self._db.read() as tx:
            return tx.column("SELECT hot FROM trash WHERE node = @node")

    def forget_trash(self, hots: Collection[int]) -> None:
        def forget() -> None:
            with self._db.write() as tx:
                tx.run_among("DELETE FROM trash WHERE hot IN ({})", hots)

        self._db.concurrently(forget)
