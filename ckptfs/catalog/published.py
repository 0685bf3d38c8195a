"""The catalog's copy of the last committed snapshot, record by record."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from ckptfs.catalog.db import Database
from ckptfs.catalog.refs import set_all_refs

_PAGE = 128


class Published:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, key: bytes) -> bytes | None:
        with self._db.read() as tx:
            value: bytes | None = tx.value("SELECT value FROM records WHERE key = ?", key)
        return value

    def has(self, key: bytes) -> bool:
        with self._db.read() as tx:
            return bool(tx.row("SELECT 1 FROM records WHERE key = ? AND value IS NOT NULL", key))

    def among(self, keys: Collection[bytes]) -> dict[bytes, bytes | None]:
        with self._db.read() as tx:
            return dict(tx.rows_among("SELECT key, value FROM records WHERE key IN ({})", keys))

    def keys(self, start: bytes = b"", stop: bytes = b"\xff") -> list[bytes]:
        """Return the keys that have a value, from `start` up to but not including `stop`."""
        with self._db.read() as tx:
            query = "SELECT key FROM records WHERE key >= ? AND key < ? AND value IS NOT NULL"
            return tx.column(query, start, stop)

    def keys_from_segment(self, first: int) -> list[bytes]:
        """Return the keys whose latest value is in segment `first` or a later one."""
        with self._db.read() as tx:
            return tx.column("SELECT key FROM records WHERE segment >= ?", first)

    def from_segment(self, first: int) -> Iterator[tuple[bytes, bytes | None]]:
        """Yield those keys with their values. No transaction stays open while the caller uploads them."""
        keys = self.keys_from_segment(first)
        for start in range(0, len(keys), _PAGE):
            yield from self.among(keys[start : start + _PAGE]).items()

    def put(self, key: bytes, value: bytes | None, segment: int, versions: Iterable[int]) -> None:
        """Note a committed record, and its references to `versions`."""
        self.put_all([(key, value, versions)], segment)

    def put_all(self, records: Sequence[tuple[bytes, bytes | None, Iterable[int]]], segment: int) -> None:
        with self._db.write() as tx:
            tx.insert(
                "INSERT INTO records VALUES {} "
                "ON CONFLICT (key) DO UPDATE SET value = excluded.value, segment = excluded.segment",
                [(key, value, segment) for key, value, _ in records],
            )
            set_all_refs(tx, {b"r" + key: versions for key, _, versions in records})

    def merge(self, first: int) -> None:
        """Note that segment `first` has replaced all later ones. Segment 0 needs no deletion records."""
        with self._db.write() as tx:
            tx.run("UPDATE records SET segment = ? WHERE segment > ?", first, first)
            if first == 0:
                tx.run("DELETE FROM records WHERE value IS NULL")
