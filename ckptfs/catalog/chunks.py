"""Packs, the chunks in them, and each version's extents. Every operation joins the caller's transaction.

This has only what is loaded of the index. lazy_index.py loads the rest when it is asked for.
"""

import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptfs.catalog.db import Database
from ckptfs.catalog.state import HAD_BAD_CHUNKS
from ckptfs.catalog.transaction import Mode, Transaction
from ckptfs.repository.chunks import MAX_CHAIN, Chunk, Copy, Extent, Place, Savings
from ckptfs.repository.codecs import CODECS, DELTAS, may_use_base
from ckptfs.repository.packs import PackRecord, encode_record
from ckptfs.repository.records import Head, digest_of
from ckptfs_accel import Codec

CHUNK = ", ".join(f"c.{field}" for field in Chunk._fields)
_PACKS_A_QUERY = 128
_ADD_CHUNK = f"INSERT INTO chunks (pack, {', '.join(Chunk._fields)}) VALUES (?{', ?' * len(Chunk._fields)}) "
_PUT_CHUNK = f"{_ADD_CHUNK} ON CONFLICT (hash) DO UPDATE SET " + ", ".join(
    f"{field} = excluded.{field}" for field in ("pack", *Chunk._fields[1:])
)
_NOT_GOOD = "(SELECT 1 FROM good_chunks c WHERE c.hash = e.hash) IS NULL"
_BAD = (
    f"{_NOT_GOOD} AND (NOT EXISTS (SELECT 1 FROM index_parts WHERE loaded = 0) OR ("
    "SELECT c.bad + COALESCE(b.bad, 0) + COALESCE(k.bad, 0) FROM chunks c LEFT JOIN chunks b "
    "ON b.hash = c.base LEFT JOIN chunks k ON k.hash = b.base WHERE c.hash = e.hash) > 0)"
)
"""The condition that the extent `e` is bad. A chunk is missing only if no part is left that may have it."""


class Uploaded(NamedTuple):
    name: str
    size: int
    chunks: Sequence[Chunk]
    retired: Sequence[bytes] = ()
    """The keyframes that its chunks show to serve no longer as bases, so that their hot files may go."""


class ChunkIndex:
    def __init__(self, db: Database) -> None:
        self.db = db

    def loaded_extents(self, versions: Collection[int]) -> dict[int, list[Extent]]:
        """Return these versions' extents, leaving out the versions whose extents are not loaded."""
        found: dict[int, list[Extent]] = {version: [] for version in versions}
        with self.db.read() as tx:
            query = "SELECT version, start, size, hash FROM extents WHERE version IN ({}) ORDER BY 1, 2"
            for version, *extent in tx.rows_among(query, found):
                found[version].append(Extent(*extent))
            unloaded = self.unloaded_among([version for version, extents in found.items() if not extents])
        return {version: extents for version, extents in found.items() if version not in unloaded}

    def unloaded_among(self, versions: Collection[int]) -> dict[int, int]:
        """Return the versions whose extents are not loaded, each with the part that has them."""
        with self.db.read() as tx:
            return dict(tx.rows_among("SELECT version, part FROM unloaded WHERE version IN ({})", versions))

    def digest(self, version: int, size: int) -> bytes:
        """Return the digest of a version's extents, whether or not they are loaded."""
        with self.db.read() as tx:
            known: bytes | None = tx.value("SELECT digest FROM unloaded WHERE version = ?", version)
            return known or digest_of(size, self.loaded_extents([version])[version])

    def covered(self, version: int) -> int:
        """Return the bytes in a version's extents, whether or not they are loaded."""
        with self.db.read() as tx:
            known = tx.value("SELECT covered FROM unloaded WHERE version = ?", version)
            return int(known or tx.value("SELECT SUM(size) FROM extents WHERE version = ?", version) or 0)

    def set_extents(self, version: int, extents: Iterable[Extent]) -> None:
        with self.db.write() as tx:
            self.drop_extents(version)
            tx.insert("INSERT INTO extents VALUES {}", ((version, *extent) for extent in extents))

    def defer_extents(self, version: int, head: Head) -> None:
        """Note where the extents of a version are, for when they are needed."""
        with self.db.write() as tx:
            self.drop_extents(version)
            tx.run("INSERT INTO unloaded VALUES (?, ?, ?, ?)", version, head.part, head.digest, head.covered)

    def copy_extents(self, source: int, to: int) -> None:
        with self.db.write() as tx:
            tx.run(
                "INSERT INTO extents SELECT ?, start, size, hash FROM extents WHERE version = ?", to, source
            )
            tx.run(
                "INSERT INTO unloaded SELECT ?, part, digest, covered FROM unloaded WHERE version = ?",
                to,
                source,
            )

    def drop_extents(self, version: int) -> None:
        with self.db.write() as tx:
            if not tx.run("DELETE FROM extents WHERE version = ?", version):
                tx.run("DELETE FROM unloaded WHERE version = ?", version)

    def bad_extents(self, version: int) -> list[Extent]:
        """Return the extents whose chunk, or a base of it, is known to be missing or bad."""
        with self.db.read() as tx:
            query = f"SELECT start, size, hash FROM extents e WHERE version = ? AND {_BAD} ORDER BY start"
            return [Extent(*row) for row in tx.rows(query, version)]

    def with_bad_extents(self, versions: Collection[int]) -> set[int]:
        with self.db.read() as tx:
            query = f"SELECT version FROM extents e WHERE version IN ({{}}) AND {_BAD}"
            return {version for (version,) in tx.rows_among(query, versions)}

    def sound_among(self, versions: Collection[int]) -> set[int]:
        """Return the versions whose chunks are all loaded and good. Only that lets another copy go."""
        with self.db.read() as tx:
            query = f"SELECT DISTINCT version FROM extents e WHERE version IN ({{}}) AND {_NOT_GOOD}"
            doubtful = {version for (version,) in tx.rows_among(query, versions)}
            return set(versions) - doubtful - self.unloaded_among(versions).keys()

    def good_among(self, hashes: Collection[bytes]) -> dict[bytes, Chunk]:
        """Return the chunks that a version may refer to."""
        with self.db.read() as tx:
            return _good_among(tx, hashes)

    def known_among(self, hashes: Collection[bytes]) -> set[bytes]:
        """Return the chunks that are in a pack, good or bad, or are the base of a chunk that is."""
        with self.db.read() as tx:
            return {
                row[0]
                for column in ("hash", "base")
                for row in tx.rows_among(
                    f"SELECT DISTINCT {column} FROM chunks WHERE {column} IN ({{}})", hashes
                )
            }

    def loaded_places(self, hashes: Iterable[bytes]) -> dict[bytes, Place]:
        """Return where these chunks and their bases are, bad or not. Unknown chunks are left out."""
        places: dict[bytes, Place] = {}
        wanted = set(hashes)
        query = (
            f"SELECT (SELECT name FROM packs WHERE id = c.pack), {CHUNK} FROM chunks c WHERE hash IN ({{}})"
        )
        with self.db.read() as tx:
            for _ in range(MAX_CHAIN):
                for name, *fields in tx.rows_among(query, wanted):
                    if name:
                        places[fields[0]] = Place(name, Chunk(*fields))
                wanted = {base for _, chunk in places.values() if (base := chunk.base) and base not in places}
        return places

    def packs_of(self, versions: Collection[int]) -> dict[int, list[str]]:
        """Return the packs with each version's chunks and their bases, in the order of the file."""
        found: dict[int, list[str]] = {version: [] for version in versions}
        query = (
            "SELECT e.version, p.name FROM extents e JOIN chunks c ON c.hash = e.hash "
            "LEFT JOIN chunks b ON b.hash = c.base LEFT JOIN chunks k ON k.hash = b.base "
            "JOIN packs p ON p.id IN (c.pack, b.pack, k.pack) WHERE e.version IN ({}) "
            "GROUP BY e.version, p.name ORDER BY MIN(e.start), p.name"
        )
        with self.db.read() as tx:
            for version, name in tx.rows_among(query, found):
                found[version].append(name)
        return found

    def local_copies(self, hashes: Collection[bytes]) -> dict[bytes, list[Copy]]:
        """Return a few hot files that should hold each chunk, leaving out the chunks that none holds."""
        query = (
            "SELECT h.id, e.start FROM extents e "
            "JOIN residents r ON r.version = e.version AND r.node = @node "
            "JOIN hot_files h ON h.id = r.hot WHERE e.hash = ? AND h.complete = 1 LIMIT 3"
        )
        with self.db.read() as tx:
            found = zip(hashes, tx.rows_for_each(query, [(hash,) for hash in hashes]), strict=True)
        hot = self.db.directory / "hot"
        return {hash: [(hot / str(file), offset) for file, offset in rows] for hash, rows in found if rows}

    def mark_bad(self, hash: bytes, pack: str | None = None) -> None:
        """Stop using a chunk for dedup or as a base. With `pack`, do so only if it is still in that pack."""
        with self.db.write() as tx:
            name = _pack_of(tx, hash)
            if name and pack in (None, name):
                tx.run("UPDATE chunks SET bad = 1, serving = 0 WHERE hash = ?", hash)
                tx.set(HAD_BAD_CHUNKS, True)
                tx.changed("pack", name.encode())

    def begin_pack(self, name: str, size: int) -> None:
        self.begin_packs({name: size})

    def begin_packs(self, sizes: Mapping[str, int]) -> None:
        """Record the intent to upload packs, so that gc can tell what a crash left."""

        def begin() -> None:
            with self.db.write() as tx:
                now = time.time()
                rows = [(tx.next_id(), name, size, "pending", now, now) for name, size in sizes.items()]
                tx.insert("INSERT INTO packs VALUES {}", rows)

        self.db.concurrently(begin, Mode.PACKS)

    def commit_packs(self, packs: Sequence[Uploaded], unused: Collection[str] = ()) -> None:
        """Record the chunks of packs that have been uploaded. A base must come before its dependants.

        Other packers and gc ran while they were being made. A chunk that those have made redundant or unsafe
        is skipped, and so is a pack that gc has claimed. The packs in `unused` were begun and never sent.
        """
        self.db.concurrently(lambda: self._commit_packs(packs, unused), Mode.PACKS)

    def _commit_packs(self, packs: Sequence[Uploaded], unused: Collection[str]) -> None:
        with self.db.write() as tx:
            query = (
                "DELETE FROM packs WHERE name IN ({}) AND state = 'pending' RETURNING name, id, created_at"
            )
            names = [*(pack.name for pack in packs), *unused]
            begun: dict[str, tuple[int, float]] = {row[0]: row[1:] for row in tx.rows_among(query, names)}
            stored, now = [(pack, *begun[pack.name]) for pack in packs if pack.name in begun], time.time()
            rows = [(number, pack.name, pack.size, "stored", at, now) for pack, number, at in stored]
            tx.insert("INSERT INTO packs VALUES {}", rows)
            placed = [(number, chunk) for pack, number, _ in stored for chunk in pack.chunks]
            known = self.known_among({chunk.hash for _, chunk in placed})
            changed = {pack.name for pack, _, _ in stored} | self._replace_bad(tx, placed, known)
            _set_serving(tx, {keyframe for pack in packs for keyframe in pack.retired}, serving=False)
            new = self._add_new(tx, placed, known)
            _set_serving(tx, {chunk.base for chunk in new if chunk.codec in DELTAS}, serving=True)
            tx.changed("pack", *(name.encode() for name in changed))

    def _replace_bad(
        self, tx: Transaction, placed: Sequence[tuple[int, Chunk]], known: set[bytes]
    ) -> set[str]:
        """Put good chunks in the place of bad ones, and return the packs that those were in.

        A bad chunk may be a base. A replacement that has no base lengthens no chain and makes no cycle.
        """
        good, changed = _good_among(tx, known), set[str | None]()
        for pack, chunk in placed:
            if chunk.hash in known and not chunk.base and chunk.hash not in good:
                tx.require_alone()
                changed.add(_pack_of(tx, chunk.hash))
                tx.run(_PUT_CHUNK, pack, *chunk)
        return set(filter(None, changed))

    def _add_new(
        self, tx: Transaction, placed: Sequence[tuple[int, Chunk]], known: set[bytes]
    ) -> list[Chunk]:
        """Enter the chunks that are not known. If another node is entering one too, there is a Conflict."""
        bases, new = _good_among(tx, {c.base for _, c in placed if c.base}), dict[bytes, tuple[int, Chunk]]()
        for pack, chunk in placed:
            base = bases.get(chunk.base or b"")
            if chunk.hash not in known and (not chunk.base or (base and may_use_base(chunk.codec, base))):
                bases[chunk.hash] = new.setdefault(chunk.hash, (pack, chunk))[1]
        maker = (self.db.node,) * self.db.shared
        columns = ", ".join(("pack", *Chunk._fields, *("node",) * self.db.shared))
        rows = [(pack, *chunk, *maker) for _, (pack, chunk) in sorted(new.items())]  # So none deadlocks.
        tx.insert(f"INSERT INTO chunks ({columns}) VALUES {{}}", rows)
        return [chunk for _, chunk in new.values()]

    def commit_moves(self, name: str, moves: Sequence[Place], *, proven: Collection[bytes] = ()) -> None:
        """Record that chunks were copied to an uploaded pack, unless gc or a repair moved them first.

        Each move has the pack that a chunk was read from, and its new start. The chunks in `proven` were
        checked, and are no longer marked bad.
        """
        with self.db.write() as tx:
            if (pack := _mark_stored(tx, name)) is None:
                return
            tx.run_many(
                "UPDATE chunks SET pack = ?, start = ?, bad = bad * ? "
                "WHERE hash = ? AND pack = (SELECT id FROM packs WHERE name = ?)",
                [(pack, c.start, int(c.hash not in proven), c.hash, source) for source, c in moves],
            )
            for each in {name, *(move.pack for move in moves)}:
                tx.changed("pack", each.encode())

    def commit_detached(self, name: str, moves: Sequence[Place]) -> None:
        """Like `commit_moves`, for chunks that were encoded again without their bases."""
        with self.db.write() as tx:
            self.commit_moves(name, moves)
            tx.run_many(
                "UPDATE chunks SET codec = ?, length = ?, standalone = ?, base = NULL "
                "WHERE hash = ? AND pack = (SELECT id FROM packs WHERE name = ?)",
                [(int(c.codec), c.length, c.length, c.hash, name) for _, c in moves],
            )

    def in_pack(self, name: str) -> list[Chunk]:
        with self.db.read() as tx:
            query = (
                f"SELECT {CHUNK} FROM chunks c JOIN packs p ON p.id = c.pack WHERE name = ? ORDER BY start"
            )
            return [Chunk(*row) for row in tx.rows(query, name)]

    def pack_records(self, names: Sequence[str]) -> dict[str, bytes]:
        """Return, for each of these packs that is stored, the record that tells a new node all about it."""
        found: dict[str, bytes] = {}
        with self.db.read() as tx:
            for start in range(0, len(names), _PACKS_A_QUERY):
                query = "SELECT id, name, size, created_at FROM packs WHERE name IN ({}) AND state = 'stored'"
                packs = list(tx.rows_among(query, names[start : start + _PACKS_A_QUERY]))
                chunks: dict[int, list[Chunk]] = {pack[0]: [] for pack in packs}
                query = f"SELECT pack, {CHUNK} FROM chunks c WHERE pack IN ({{}}) ORDER BY pack, start, hash"
                for pack, *fields in tx.rows_among(query, chunks):
                    chunks[pack].append(Chunk(*fields))
                found |= {name: encode_record(PackRecord(size, at, chunks[n])) for n, name, size, at in packs}
        return found

    def drop_pack(self, name: str) -> None:
        with self.db.write() as tx:
            tx.run("DELETE FROM chunks WHERE pack = (SELECT id FROM packs WHERE name = ?)", name)
            tx.run("DELETE FROM packs WHERE name = ?", name)

    def load_pack(self, name: str, record: PackRecord) -> None:
        """Enter a pack from its record. First drop the other packs whose records have changed.

        A writer that had not loaded a chunk may have stored it again. One copy is kept, and the other's pack
        is noted as changed. Such a second copy has no base, so either copy suits the chunks that rest on it.
        """
        with self.db.write() as tx:
            self.drop_pack(name)
            pack, at = tx.next_id(), record.created_at
            tx.run("INSERT INTO packs VALUES (?, ?, ?, 'stored', ?, ?)", pack, name, record.size, at, at)
            tx.run_many(f"{_ADD_CHUNK} ON CONFLICT DO NOTHING", ((pack, *chunk) for chunk in record.chunks))
            if tx.value("SELECT COUNT(*) FROM chunks WHERE pack = ?", pack) < len(record.chunks):
                places = self.loaded_places(chunk.hash for chunk in record.chunks)
                for chunk in (c for c in record.chunks if places[c.hash].pack != name):
                    spare, kept = sorted([places[chunk.hash], Place(name, chunk)], key=_merit)
                    if kept.pack == name:
                        tx.run(_PUT_CHUNK, pack, *chunk)
                    tx.changed("pack", spare.pack.encode())
            if any(chunk.bad for chunk in record.chunks):
                tx.set(HAD_BAD_CHUNKS, True)

    def keyframe_versions(self) -> set[int]:
        """Return the versions whose hot files hold keyframes that the next checkpoint is likely to use."""
        with self.db.read() as tx:
            if self.db.shared:  # Most keyframes are other nodes', so start from this one's files.
                return set(
                    tx.column(
                        "SELECT version FROM residents r WHERE node = @node AND (SELECT 1 FROM extents e "
                        "WHERE version = r.version AND (SELECT serving FROM chunks WHERE hash = e.hash) = 1 "
                        "LIMIT 1) = 1"
                    )
                )
            return set(
                tx.column(
                    "SELECT version FROM residents WHERE node + 0 = @node AND version IN "
                    "(SELECT version FROM extents WHERE hash IN (SELECT hash FROM chunks WHERE serving = 1))"
                )
            )

    def savings(self) -> Savings:
        """Return the size of the stored versions, and what saved how much. Garbage counts against dedup."""
        with self.db.read() as tx:
            files = int(tx.value("SELECT COALESCE(SUM(size), 0) FROM versions WHERE stored = 1"))
            covered = int(tx.value("SELECT COALESCE(SUM(size), 0) FROM extents"))
            covered += int(tx.value("SELECT COALESCE(SUM(covered), 0) FROM unloaded"))
            packed = int(tx.value("SELECT COALESCE(SUM(size), 0) FROM packs WHERE state = 'stored'"))
            rows = tx.rows(
                "SELECT codec, SUM(size), SUM(standalone), SUM(length) FROM chunks GROUP BY pack, codec"
            )
            for size, totals in tx.rows("SELECT packed, totals FROM index_parts WHERE loaded = 0"):
                packed += size
                rows += json.loads(totals)
        saved = dict.fromkeys(("pairing", "delta", "planes", "zstd"), 0)
        unique = stored = 0
        for number, size, standalone, length in rows:
            unique, stored = unique + size, stored + length
            codec = CODECS.get(number, CODECS[Codec.RAW])
            by_planes = size - standalone if codec.has_base else 0
            saved["planes"] += by_planes
            saved[codec.saving_cause] += size - length - by_planes
        dedup, zeros = max(0, covered - unique), max(0, files - covered)
        return Savings(unique + dedup + zeros, stored, dedup, zeros, packed=packed, **saved)


def _merit(place: Place) -> tuple[bool, bool, str]:
    """Rank the copies of a chunk. A pack's name begins with its epoch, so the later one wins a tie."""
    return not place.chunk.bad, place.chunk.base is None, place.pack


def _mark_stored(tx: Transaction, name: str) -> int | None:
    """Mark a pending pack stored, and return its id. Return None if gc has claimed the pack."""
    query = (
        "UPDATE packs SET state = 'stored', state_at = ? WHERE name = ? AND state = 'pending' RETURNING id"
    )
    pack: int | None = tx.value(query, time.time(), name)
    return pack


def _set_serving(tx: Transaction, keyframes: Collection[bytes | None], *, serving: bool) -> None:
    """This is only a hint for the hot tier, so no node waits for another to change it."""
    which = f"SELECT hash FROM chunks WHERE hash IN ({{}}) AND serving + 0 = {not serving:d} @unless_locked"
    tx.run_among(f"UPDATE chunks SET serving = {serving:d} WHERE hash IN ({which})", keyframes)


def _good_among(tx: Transaction, hashes: Collection[bytes]) -> dict[bytes, Chunk]:
    rows = tx.rows_among(f"SELECT {CHUNK} FROM good_chunks c WHERE hash IN ({{}})", hashes)
    return {chunk.hash: chunk for chunk in map(Chunk._make, rows)}


def _pack_of(tx: Transaction, hash: bytes) -> str | None:
    name: str | None = tx.value("SELECT name FROM chunks JOIN packs ON id = pack WHERE hash = ?", hash)
    return name
