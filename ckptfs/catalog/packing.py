"""The queries of the packer: bases for new chunks, and the transaction that marks a version stored."""

from collections.abc import Collection, Sequence

from ckptfs.catalog.chunks import CHUNK
from ckptfs.catalog.events import Topic
from ckptfs.catalog.lazy_index import LazyIndex
from ckptfs.catalog.state import HAD_BAD_CHUNKS
from ckptfs.repository.chunks import Chunk, Extent
from ckptfs.repository.codecs import DELTAS

ANYONES_KEYFRAMES = 32
_KEYFRAMES = "SELECT hash, sketch, born, slot, pack, bad FROM chunks"
_OFFERED = (
    "SELECT hash, sketch, born "
    f"FROM (({_KEYFRAMES} WHERE slot = ? AND node = @node ORDER BY born DESC LIMIT {{}}) "
    f"UNION ({_KEYFRAMES} WHERE slot <= ? ORDER BY slot DESC, born DESC LIMIT {{}})) c "
    "WHERE slot = ? AND bad = 0 AND (SELECT state FROM packs WHERE id = c.pack) = 'stored'"
)
"""The `<=` makes PostgreSQL walk the index in order. With stale statistics it would sort a whole slot."""


class PackingIndex(LazyIndex):
    def sketches(self, slots: Sequence[int], limit: int) -> dict[int, list[tuple[bytes, bytes]]]:
        """Return the hash and sketch of each slot's keyframes, newest first.

        In a cluster, thousands of ranks may have the same slot. A rank's own earlier chunks are then among
        the keyframes that its node packed, so only a few of the other nodes' are returned.
        """
        with self.db.read() as tx:
            if self.db.shared:
                found = tx.rows_for_each(
                    _OFFERED.format(limit, ANYONES_KEYFRAMES), [(s, s, s) for s in slots]
                )
            else:
                query = (
                    "SELECT hash, sketch, born FROM intact_chunks WHERE slot = ? ORDER BY born DESC LIMIT ?"
                )
                found = tx.rows_for_each(query, [(slot, limit) for slot in slots])
        return {
            slot: [(hash, sketch) for hash, sketch, _ in sorted(rows, key=lambda row: -row[2])]
            for slot, rows in zip(slots, found, strict=True)
        }

    def twins(self, wanted: Sequence[tuple[int, int]]) -> dict[tuple[int, int], list[Chunk]]:
        """Return the newest few good chunks of each twin key and size."""
        query = f"SELECT {CHUNK} FROM good_chunks c WHERE twin = ? AND size = ? ORDER BY born DESC LIMIT 4"
        with self.db.read() as tx:
            return {
                key: sorted(map(Chunk._make, rows), key=lambda chunk: -chunk.born)
                for key, rows in zip(wanted, tx.rows_for_each(query, wanted), strict=True)
            }

    def dependants(self, keyframes: Collection[bytes]) -> dict[bytes, list[int]]:
        """Return the stored length of each delta against each of these keyframes."""
        found: dict[bytes, list[int]] = {keyframe: [] for keyframe in keyframes}
        query = "SELECT base, length FROM chunks WHERE codec + 0 IN (?, ?) AND base IN ({})"
        with self.db.read() as tx:
            for keyframe, length in tx.rows_among(query, found, *map(int, DELTAS)):
                found[keyframe].append(length)
        return found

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
