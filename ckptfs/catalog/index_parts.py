"""The catalog's list of the parts of the index, and its copy of the records in those that are loaded.

A part is loaded whole or not at all. A pack's record is in one part, or else among the published records.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence

from blake3 import blake3

from ckptfs.catalog.changes import PACK, PART
from ckptfs.catalog.chunks import ChunkIndex
from ckptfs.catalog.published import Published
from ckptfs.catalog.state import HAD_BAD_CHUNKS
from ckptfs.model import is_valid_name
from ckptfs.repository import records
from ckptfs.repository.keys import both_copies
from ckptfs.repository.packs import decode_record
from ckptfs.repository.records import Head
from ckptfs.repository.snapshots import IndexPart, Record


class IndexParts:
    def __init__(self, chunks: ChunkIndex) -> None:
        self._db, self._chunks = chunks.db, chunks

    def _where(self, condition: str, *args: object) -> list[IndexPart]:
        with self._db.read() as tx:
            query = f"SELECT number, name, size, bad, packed, totals FROM index_parts WHERE {condition}"
            return [
                IndexPart(number, key, size, bool(bad), packed, json.loads(totals))
                for number, key, size, bad, packed, totals in tx.rows(query, *args)
            ]

    def all(self) -> list[IndexPart]:
        return self._where("TRUE ORDER BY number")

    def unloaded(self, numbers: Iterable[int]) -> list[IndexPart]:
        """Return those of these parts that exist and are not loaded."""
        with self._db.read():
            return [part for number in numbers for part in self._where("number = ? AND loaded = 0", number)]

    def next_unloaded(self, count: int) -> list[IndexPart]:
        """Return the newest parts that are not loaded."""
        return self._where("loaded = 0 ORDER BY number DESC LIMIT ?", count)

    def is_whole(self) -> bool:
        return not self.next_unloaded(1)

    def unloaded_bytes(self) -> int:
        with self._db.read() as tx:
            return int(tx.value("SELECT SUM(size) FROM index_parts WHERE loaded = 0") or 0)

    def records(self, number: int) -> dict[bytes, bytes]:
        with self._db.read() as tx:
            return dict(tx.rows("SELECT key, value FROM index_records WHERE part = ?", number))

    def homes(self, keys: Collection[bytes]) -> dict[bytes, int]:
        """Return the loaded part that has each of these packs' records."""
        with self._db.read() as tx:
            return dict(tx.rows_among("SELECT key, part FROM index_records WHERE key IN ({})", keys))

    def lists(self) -> set[tuple[int, bytes]]:
        """Return the part and the digest of each list of extents in the loaded parts."""
        with self._db.read() as tx:
            rows = tx.rows("SELECT part, key FROM index_records WHERE key >= ?", records.EXTENTS)
        return {(part, key[1:]) for part, key in rows}

    def note_changed(self, numbers: Iterable[int]) -> None:
        """Have the next commit write these parts again."""
        with self._db.write() as tx:
            for number in numbers:
                tx.changed(PART, number.to_bytes(8))

    def note_missing(self, intact: Collection[str]) -> None:
        """Have the next commit write again each part that lacks a copy among the keys `intact`."""
        self.note_changed(
            p.number for p in self.all() if not all(key in intact for key in both_copies(p.key))
        )

    def follow(self, parts: Sequence[IndexPart], changed: Collection[bytes] = ()) -> None:
        """Take the parts of another writer's snapshot, and unload those that it has replaced.

        The catalog has `changed` these packs by itself, so their parts are unloaded too.
        """
        with self._db.write() as tx:
            wanted, stale = {part.number: part for part in parts}, set(self.homes(changed).values())
            for old in self.all():
                if wanted.get(old.number) == old and old.number not in stale:
                    del wanted[old.number]
                    continue
                query = "SELECT key FROM index_records WHERE part = ? AND key < ?"
                for key in tx.column(query, old.number, records.EXTENTS):
                    self._chunks.drop_pack(key[1:].decode())
                self.remove(old.number)
            self._add(wanted.values(), loaded=False)
            if any(part.bad for part in wanted.values()):
                tx.set(HAD_BAD_CHUNKS, True)

    def remove(self, number: int) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM index_records WHERE part = ?", number)
            tx.run("DELETE FROM index_parts WHERE number = ?", number)

    def put(self, part: IndexPart, found: Mapping[bytes, bytes]) -> None:
        """Note that the catalog has the packs and the extents of a part with these records."""
        with self._db.write() as tx:
            self.remove(part.number)
            self._add([part], loaded=True)
            tx.insert("INSERT INTO index_records VALUES {}", ((k, part.number, v) for k, v in found.items()))

    def _add(self, parts: Iterable[IndexPart], *, loaded: bool) -> None:
        rows = (
            (p.number, p.key, p.size, int(p.bad), p.packed, json.dumps(p.totals), int(loaded)) for p in parts
        )
        with self._db.write() as tx:
            tx.insert("INSERT INTO index_parts VALUES {}", rows)

    def load(self, part: IndexPart, found: Sequence[Record]) -> None:
        """Enter a part, unless it was loaded or replaced meanwhile. Raise ValueError if it is malformed."""
        values = {key: value or b"" for key, value in found}
        packs, lists = {}, {}
        for key, value in values.items():
            if key[:1] == records.PACK and all(map(is_valid_name, key[1:].split(b"/"))):
                packs[key[1:].decode()] = decode_record(key[1:].decode(), value)
            elif key == records.EXTENTS + blake3(value).digest():
                lists[key[1:]] = records.decode_version(value)
            else:
                raise ValueError("a record is neither a pack nor a list of extents")
        with self._db.write() as tx:
            if self.unloaded([part.number]) != [part]:
                return
            for name, record in packs.items():
                self._chunks.load_pack(name, record)
            for key, in_a_segment in Published(self._db).among(values).items():
                if (
                    in_a_segment
                ):  # The part is a later snapshot's, so this pack now differs from the catalog's.
                    tx.changed(PACK, key[1:])
            query = "SELECT version, digest, size FROM unloaded JOIN versions ON id = version WHERE part = ?"
            for version, digest, size in tx.rows(query, part.number):
                if digest in lists and lists[digest].size == size:
                    self._chunks.set_extents(version, lists[digest].extents)
            self.put(part, values)

    def enter_head(self, version: int, head: Head) -> None:
        """Give a version its extents: now if their part is loaded, and otherwise when it is."""
        with self._db.write() as tx:
            query = "SELECT value FROM index_records WHERE key = ? AND part = ?"
            value = tx.value(query, records.EXTENTS + head.digest, head.part)
            if value and (content := records.decode_version(value)).size == head.size:
                self._chunks.set_extents(version, content.extents)
            else:
                self._chunks.defer_extents(version, head)
