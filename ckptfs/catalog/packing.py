"""The queries of the packer: bases for new chunks, and the transaction that marks a version stored."""

from collections.abc import Iterable, Sequence

from ckptfs.catalog.chunks import CHUNK, ChunkIndex
from ckptfs.catalog.events import Topic
from ckptfs.catalog.state import HAD_BAD_CHUNKS
from ckptfs.repository.chunks import Chunk, Extent
from ckptfs_accel import Codec

ANYONES_KEYFRAMES = 32
_KEYFRAMES = "SELECT hash, sketch, born, slot, pack, bad FROM chunks"
_OFFERED = (
    f"SELECT hash, sketch FROM (({_KEYFRAMES} WHERE slot = ? AND node = @node ORDER BY born DESC LIMIT ?) "
    f"UNION ({_KEYFRAMES} WHERE slot <= (SELECT CAST(? AS BIGINT)) ORDER BY slot DESC, born DESC LIMIT ?)) c "
    "WHERE slot = ? AND bad = 0 AND (SELECT state FROM packs WHERE id = c.pack) = 'stored' ORDER BY born DESC"
)
"""The `<=` makes PostgreSQL walk the index in order. With stale statistics it would sort a whole slot."""


class PackingIndex(ChunkIndex):
    def sketches(self, slot: int, limit: int) -> list[tuple[bytes, bytes]]:
        """Return the hash and sketch of a slot's keyframes, newest first.

        In a cluster, thousands of ranks may have the same slot. A rank's own earlier chunks are then among
        the keyframes that its node packed, so only a few of the other nodes' are returned.
        """
        with self.db.read() as tx:
            if self.db.shared:
                return tx.rows(_OFFERED, slot, limit, slot, ANYONES_KEYFRAMES, slot)
            return tx.rows(
                "SELECT hash, sketch FROM intact_chunks WHERE slot = ? ORDER BY born DESC LIMIT ?",
                slot,
                limit,
            )

    def twins(self, key: int, size: int) -> list[Chunk]:
        """Return the newest few good chunks of this size and twin key."""
        with self.db.read() as tx:
            rows = tx.rows(
                f"SELECT {CHUNK} FROM good_chunks c WHERE twin = ? AND size = ? ORDER BY born DESC LIMIT 4",
                key,
                size,
            )
        return [Chunk(*row) for row in rows]

    def dependants(self, keyframe: bytes) -> list[int]:
        """Return the stored length of each delta against this keyframe."""
        with self.db.read() as tx:
            return tx.column(
                "SELECT length FROM chunks WHERE base = ? AND codec = ?", keyframe, int(Codec.DELTA)
            )

    def retire(self, keyframes: Iterable[bytes]) -> None:
        """Note that these keyframes no longer serve as bases, so their hot files may be evicted."""
        with self.db.write() as tx:
            tx.run_among("UPDATE chunks SET serving = 0 WHERE hash IN ({})", set(keyframes))

    def packs_under(self, version: int, before: float) -> list[tuple[str, int]]:
        """Return the name and size of each pack that this version needs and that was made `before`."""
        with self.db.read() as tx:
            return tx.rows(
                "SELECT DISTINCT p.name, p.size FROM extents e JOIN chunks c ON c.hash = e.hash "
                "LEFT JOIN chunks b ON b.hash = c.base LEFT JOIN chunks k ON k.hash = b.base "
                "JOIN packs p ON p.id IN (c.pack, b.pack, k.pack) WHERE e.version = ? AND p.created_at < ?",
                version,
                before,
            )

    def mark_pack_bad(self, name: str) -> None:
        with self.db.write() as tx:
            query = (
                "UPDATE chunks SET bad = 1, serving = 0 WHERE pack = (SELECT id FROM packs WHERE name = ?)"
            )
            tx.run(query, name)
            tx.set(HAD_BAD_CHUNKS, True)
            tx.changed("pack", name.encode())

    def is_stored(self, version: int) -> bool:
        with self.db.read() as tx:
            return bool(tx.value("SELECT stored FROM versions WHERE id = ?", version))

    def has_hot(self, version: int, hot: int | None) -> bool:
        """Say whether the version still exists and this is still its hot file."""
        with self.db.read() as tx:
            here = "residents r ON version = id AND r.node = @node"
            row = tx.row(f"SELECT hot FROM versions LEFT JOIN {here} WHERE id = ?", version)
        return row is not None and row[0] == hot

    def finish(
        self, version: int, hot: int | None, extents: Sequence[Extent], nans: int, sha256: bytes | None
    ) -> None:
        """Mark a version stored, unless it is damaged, a writer took its hot file, or a chunk is not good.

        `nans` is the number of NaNs that its chunks do not count.
        """
        with self.db.write() as tx:
            unfit = tx.value("SELECT stored + damaged FROM versions WHERE id = ?", version)
            if unfit or not self.has_hot(version, hot):
                return
            self.set_extents(version, extents)
            good, in_chunks = tx.row(
                "SELECT COUNT(*), COALESCE(SUM(c.nans), 0) FROM extents e "
                "JOIN good_chunks c ON c.hash = e.hash WHERE e.version = ?",
                version,
            )
            if good < len(extents):
                self.drop_extents(version)
                return
            nans += in_chunks
            tx.run("UPDATE versions SET stored = 1, nans = ?, sha256 = ? WHERE id = ?", nans, sha256, version)
            if self.db.shared:
                tx.topics.add(Topic.UPLOADED)
