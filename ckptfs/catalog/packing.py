"""What the packer asks of the catalog: bases for new chunks, and the transaction that stores a version."""

from collections.abc import Iterable, Sequence

from ckptfs.catalog.chunks import CHUNK, ChunkIndex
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
"""The `<=` has the index walked in order, where stale statistics would have a whole slot read and sorted."""


class PackingIndex(ChunkIndex):
    def sketches(self, slot: int, limit: int) -> list[tuple[bytes, bytes]]:
        """The hash and sketch of a slot's keyframes, newest first.

        In a cluster, thousands of ranks may have the same slot. A rank's own past is then among the
        keyframes that its node packed, so only a few of the other nodes' are offered.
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
        """The newest few good chunks of this size and twin key."""
        with self.db.read() as tx:
            rows = tx.rows(
                f"SELECT {CHUNK} FROM good_chunks c WHERE twin = ? AND size = ? ORDER BY born DESC LIMIT 4",
                key,
                size,
            )
        return [Chunk(*row) for row in rows]

    def dependants(self, keyframe: bytes) -> list[int]:
        """The stored length of each delta against this keyframe."""
        with self.db.read() as tx:
            return tx.column(
                "SELECT length FROM chunks WHERE base = ? AND codec = ?", keyframe, int(Codec.DELTA)
            )

    def retire(self, keyframes: Iterable[bytes]) -> None:
        """Note that these keyframes have had their day, so their hot files may go."""
        with self.db.write() as tx:
            tx.run_among("UPDATE chunks SET serving = 0 WHERE hash IN ({})", set(keyframes))

    def packs_under(self, version: int, before: float) -> list[tuple[str, int]]:
        """The name and size of each pack made before that time that reading this version needs."""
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
        """Mark a version stored, unless it is in doubt, its file went to a writer, or a chunk is not good.

        `nans` are those that its chunks do not count.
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
