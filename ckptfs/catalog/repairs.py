"""The queries for checking, copying and repairing packs."""

from collections.abc import Iterable

from ckptfs.catalog.db import Database
from ckptfs.repository.chunks import MAX_CHAIN


class Repairs:
    def __init__(self, db: Database) -> None:
        self._db = db

    def pack_sizes(self) -> dict[str, int]:
        """Return the size of each stored pack, oldest first."""
        with self._db.read() as tx:
            return dict(tx.rows("SELECT name, size FROM packs WHERE state = 'stored' ORDER BY created_at"))

    def packs_with(self, *, bad: bool) -> set[str]:
        """Return the stored packs that have a chunk that is, or is not, known to be bad."""
        with self._db.read() as tx:
            query = (
                "SELECT name FROM packs p WHERE state = 'stored' "
                "AND EXISTS (SELECT 1 FROM chunks c WHERE c.pack = p.id AND c.bad = ?)"
            )
            return set(tx.column(query, int(bad)))

    def users(self, hashes: Iterable[bytes]) -> set[int]:
        """Return the versions that need one of these chunks, itself or as a base."""
        found = set(hashes)
        with self._db.read() as tx:
            for _ in range(MAX_CHAIN - 1):
                found |= {
                    c for hash in found for c in tx.column("SELECT hash FROM chunks WHERE base = ?", hash)
                }
            return {
                v for hash in found for v in tx.column("SELECT version FROM extents WHERE hash = ?", hash)
            }

    def hot_copies(self, hash: bytes) -> list[tuple[int, int, int]]:
        """Return a few hot files that should hold this chunk, each with the offset and the size."""
        with self._db.read() as tx:
            return tx.rows(
                "SELECT DISTINCT h.id, e.start, e.size FROM extents e "
                "JOIN residents r ON r.version = e.version AND r.node = @node "
                "JOIN hot_files h ON h.id = r.hot WHERE e.hash = ? AND h.complete = 1 LIMIT 8",
                hash,
            )

    def mark_good(self, hashes: Iterable[bytes], pack: str) -> None:
        """Undo `mark_bad` for those chunks that are still in this pack."""
        query = (
            "UPDATE chunks SET bad = 0 "
            "WHERE hash = ? AND bad = 1 AND pack = (SELECT id FROM packs WHERE name = ?)"
        )
        with self._db.write() as tx:
            if sum(tx.run(query, hash, pack) for hash in hashes):
                tx.changed("pack", pack.encode())
