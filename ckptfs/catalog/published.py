"""The catalog's copy of the last committed snapshot, record by record."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from ckptfs.catalog.db import Database
from ckptfs.catalog.refs import set_all_refs
from ckptfs.repository import records
from ckptfs.repository.records import Content, Head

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

    def differing(self, wanted: dict[bytes, bytes | None]) -> dict[bytes, bytes | None]:
        """Return those of these records that the snapshot does not have as they are."""
        same = {key for key, value in wanted.items() if value is None}
        for key, value in self._paged(list(wanted)):
            (same.add if value == wanted[key] else same.discard)(key)
        return {key: value for key, value in wanted.items() if key not in same}

    def keys(self, start: bytes = b"", stop: bytes = b"\xff") -> list[bytes]:
        """Return the keys that have a value, from `start` up to but not including `stop`."""
        with self._db.read() as tx:
            query = "SELECT key FROM records WHERE key >= ? AND key < ? AND value IS NOT NULL"
            return tx.column(query, start, stop)

    def sizes(self, start: bytes, stop: bytes) -> dict[bytes, int]:
        """Like `keys`, with the length of each value."""
        with self._db.read() as tx:
            query = "SELECT key, LENGTH(value) FROM records WHERE key >= ? AND key < ? AND value IS NOT NULL"
            return dict(tx.rows(query, start, stop))

    def version(self, number: int) -> Content | Head | None:
        """Return a version's record, in whichever form the snapshot has it."""
        found = self.among([whole := records.version_key(number), head := records.head_key(number)])
        if (value := found.get(whole)) is not None:
            return records.decode_version(value)
        return None if (value := found.get(head)) is None else records.decode_head(value)

    def heads(self) -> Iterator[tuple[int, Head]]:
        """Yield the versions whose extents are in the index."""
        for key, value in self._paged(self.keys(records.HEAD, records.PACK)):
            if value is not None:
                yield records.number_of(key), records.decode_head(value)

    def pack(self, name: str) -> bytes | None:
        """Return a pack's record, from a segment or from a loaded part of the index."""
        return self.packs([key := records.pack_key(name.encode())]).get(key)

    def packs(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        """Like `pack`, for the keys of many. Those that have no record are left out."""
        with self._db.read() as tx:
            indexed = dict(tx.rows_among("SELECT key, value FROM index_records WHERE key IN ({})", keys))
            return indexed | {key: value for key, value in self.among(keys).items() if value}

    def pack_names(self) -> list[str]:
        """Return the packs in the segments and in the loaded parts of the index."""
        with self._db.read() as tx:
            indexed = tx.column("SELECT key FROM index_records WHERE key < ?", records.VERSION)
            return [key[1:].decode() for key in (*indexed, *self.keys(records.PACK, records.VERSION))]

    def keys_from_segment(self, first: int) -> list[bytes]:
        """Return the keys whose latest value is in segment `first` or a later one."""
        with self._db.read() as tx:
            return tx.column("SELECT key FROM records WHERE segment >= ?", first)

    def from_segment(self, first: int) -> Iterator[tuple[bytes, bytes | None]]:
        """Yield those keys with their values. No transaction stays open while the caller uploads them."""
        return self._paged(self.keys_from_segment(first))

    def _paged(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
        for start in range(0, len(keys), _PAGE):
            yield from self.among(keys[start : start + _PAGE]).items()

    def put(self, key: bytes, value: bytes | None, segment: int, versions: Iterable[int]) -> None:
        """Note a committed record, and its references to `versions`."""
        self.put_all([(key, value, versions)], segment)

    def put_all(self, found: Sequence[tuple[bytes, bytes | None, Iterable[int]]], segment: int) -> None:
        with self._db.write() as tx:
            tx.insert(
                "INSERT INTO records VALUES {} "
                "ON CONFLICT (key) DO UPDATE SET value = excluded.value, segment = excluded.segment",
                [(key, value, segment) for key, value, _ in found],
            )
            set_all_refs(tx, {b"r" + key: versions for key, _, versions in found})

    def merge(self, first: int) -> None:
        """Note that segment `first` has replaced all later ones. Segment 0 needs no deletion records."""
        with self._db.write() as tx:
            tx.run("UPDATE records SET segment = ? WHERE segment > ?", first, first)
            if first == 0:
                tx.run("DELETE FROM records WHERE value IS NULL")
