"""The queries of gc. Each write checks again what is unreferenced, so an old scan can do no harm.

A pack is `pending`, then `stored`. Once it has no chunks it is `condemned`, and once a committed snapshot
lacks it, `forgotten`. Its row is deleted after its object.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ckptfs.catalog.db import Database
from ckptfs.errors import Damaged
from ckptfs.repository.codecs.parts import ROUNDED_PART
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs_accel import Codec

T = TypeVar("T")
_LIVE = (
    "WITH RECURSIVE live (hash) AS (SELECT hash FROM extents WHERE version NOT IN ({}) "
    "UNION SELECT c.base FROM live l JOIN chunks c ON c.hash = l.hash WHERE c.base IS NOT NULL) "
)


_WORTH_DETACHING = 0.1
"""Deltas are stored again only if that frees this share of the bytes that it writes."""
_ROWS_A_TRANSACTION = 256
_CHUNKS_A_TRANSACTION = 1024


def _in_batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Saves wait for each transaction, so none has more than one of these."""
    return (values[at : at + _ROWS_A_TRANSACTION] for at in range(0, len(values), _ROWS_A_TRANSACTION))


class PackUse(NamedTuple):
    id: int
    name: str
    size: int
    state: str
    state_at: float
    chunks: int
    live: int
    """How many of its chunks a version needs, itself or as a base."""
    live_bytes: int
    bad: int
    """How many of the live ones are known to be damaged."""


class Garbage:
    def __init__(self, db: Database) -> None:
        self._db = db

    def require_whole_index(self) -> None:
        """Raise Damaged unless all packs and extents are loaded. Otherwise live chunks would look dead."""
        with self._db.read() as tx:
            query = "SELECT 1 FROM index_parts WHERE loaded = 0 UNION ALL SELECT 1 FROM unloaded LIMIT 1"
            if tx.row(query):
                raise Damaged("Some of the volume's index is missing, so gc stopped. Run `ckptfs verify`.")

    def usage(self, without: Collection[int] = ()) -> list[PackUse]:
        """Return every pack, oldest first, as it would be used if the versions `without` were gone."""
        with self._db.read() as tx:
            rows = tx.rows(
                _LIVE.format(", ".join(f"{version:d}" for version in (0, *without)))
                + "SELECT p.id, p.name, p.size, p.state, p.state_at, "
                "(SELECT COUNT(*) FROM chunks WHERE pack = p.id), "
                "COALESCE(u.live, 0), COALESCE(u.bytes, 0), COALESCE(u.bad, 0) FROM packs p LEFT JOIN "
                "(SELECT pack, COUNT(*) AS live, SUM(length) AS bytes, SUM(bad) AS bad "
                "FROM live l JOIN chunks c ON c.hash = l.hash GROUP BY pack) u ON u.pack = p.id ORDER BY p.id"
            )
        return [PackUse(*row) for row in rows]

    def withdraw_keyframes(self, hashes: Collection[bytes]) -> None:
        """Offer these chunks to no new delta, because they are meant to go."""
        for batch in _in_batches(sorted(hashes)):
            with self._db.write() as tx:
                query = "SELECT name FROM chunks JOIN packs ON id = pack WHERE slot + 0 >= 0 AND hash IN ({})"
                for (name,) in set(tx.rows_among(query, batch)):
                    tx.changed("pack", name.encode())
                query = "UPDATE chunks SET slot = NULL, sketch = NULL, serving = 0 WHERE hash IN ({})"
                tx.run_among(query, batch)

    def on_withdrawn_keyframes(self) -> list[bytes]:
        """Return the deltas that alone keep a withdrawn keyframe, and that take less room without it."""
        with self._db.read() as tx:
            rows = tx.rows(
                "SELECT k.hash, k.length, d.hash, d.length, d.standalone FROM chunks d "
                "JOIN chunks k ON k.hash = d.base WHERE d.codec + 0 = ? AND k.slot IS NULL "
                "AND NOT EXISTS (SELECT 1 FROM extents WHERE hash = k.hash) ORDER BY d.pack, d.start",
                int(Codec.DELTA),
            )
        gains = {keyframe: float(length) for keyframe, length, *_ in rows}
        for keyframe, _, _, length, standalone in rows:
            gains[keyframe] += length - standalone * (1 + _WORTH_DETACHING)
        return [delta for keyframe, _, delta, *_ in rows if gains[keyframe] > 0]

    def derived_from(self, masters: Collection[bytes]) -> list[bytes]:
        """Return the chunks that are stored as one of these, rounded."""
        with self._db.read() as tx:
            query = "SELECT hash FROM chunks WHERE codec + 0 IN (?, ?) AND base IN ({})"
            return [hash for (hash,) in tx.rows_among(query, masters, ROUNDED, ROUNDED_PART)]

    def freed_by_replacing(self, hashes: Collection[bytes], versions: Collection[int]) -> int:
        """Estimate what is freed once these versions stop using these chunks, and their dependants too."""
        with self._db.read() as tx:
            users = tx.rows_among("SELECT hash, version FROM extents WHERE hash IN ({})", hashes)
            going = set(hashes) - {hash for hash, version in users if version not in versions}
            lengths = dict(tx.rows_among("SELECT hash, length FROM chunks WHERE hash IN ({})", going))
            growth = defaultdict[bytes, int](int)
            query = "SELECT hash, base, standalone - length FROM chunks WHERE base IN ({})"
            for hash, base, more in tx.rows_among(query, going):
                growth[base] += more * (hash not in going)
        return sum(max(0, length - growth[hash]) for hash, length in lengths.items())

    def pack_names(self, state: str | None = None) -> set[str]:
        with self._db.read() as tx:
            return set(tx.column("SELECT name FROM packs WHERE state = COALESCE(?, state)", state))

    def oldest_work(self, pending_since: float) -> int:
        """Return an id that is no later than that of any pack that a running packer has begun."""
        with self._db.read() as tx:
            version = tx.value("SELECT MIN(id) FROM versions WHERE stored = 0 AND damaged = 0")
            query = "SELECT MIN(id) FROM packs WHERE state = 'pending' AND created_at > ?"
            return int(min(filter(None, (version, tx.value(query, pending_since), tx.last_id() + 1))))

    def holders(self, prefix: bytes) -> list[bytes]:
        with self._db.read() as tx:
            query = "SELECT DISTINCT holder FROM holds WHERE holder >= ? AND holder < ?"
            return tx.column(query, prefix, prefix + b"\xff")

    def drop_dead_chunks(self, packs: Sequence[PackUse]) -> int:
        """Delete these packs' chunks that are in no version and are no chunk's base. Return their number."""
        query = (
            "DELETE FROM chunks WHERE pack IN ({}) "
            "AND NOT EXISTS (SELECT 1 FROM extents e WHERE e.hash = chunks.hash) "
            "AND NOT EXISTS (SELECT 1 FROM chunks d WHERE d.base = chunks.hash) RETURNING pack"
        )
        count, left = 0, deque(packs)
        while left:
            names, chunks = dict[int, str](), 0
            while left and chunks < _CHUNKS_A_TRANSACTION:
                pack = left.popleft()
                names[pack.id], chunks = pack.name, chunks + 1 + pack.chunks
            with self._db.write() as tx:
                self.require_whole_index()
                dropped = [pack for (pack,) in tx.rows_among(query, names)]
                tx.changed("pack", *(names[pack].encode() for pack in set(dropped)))
            count += len(dropped)
        return count

    def condemn(self, names: Sequence[str], due: float) -> set[str]:
        """Mark for deletion those of these packs that have no chunks, and return them.

        Their objects may be deleted from the time `due`.
        """
        query = (
            "UPDATE packs SET state = 'condemned', state_at = ? WHERE name IN ({}) "
            "AND state IN ('pending', 'stored') "
            "AND NOT EXISTS (SELECT 1 FROM chunks WHERE pack = packs.id) RETURNING name"
        )
        condemned = set[str]()
        for batch in _in_batches(names):
            with self._db.write() as tx:
                empty = [name for (name,) in tx.rows_among(query, batch, due)]
                tx.changed("pack", *(name.encode() for name in empty))
            condemned.update(empty)
        return condemned

    def forget(self, names: Sequence[str]) -> None:
        self._change("UPDATE packs SET state = 'forgotten' WHERE name IN ({}) AND state = 'condemned'", names)

    def _change(self, statement: str, names: Sequence[str]) -> None:
        for batch in _in_batches(names):
            with self._db.write() as tx:
                tx.run_among(statement, batch)

    def forgotten(self) -> dict[str, tuple[int, float]]:
        """Return each forgotten pack's size, and when it is due to be deleted."""
        with self._db.read() as tx:
            rows = tx.rows("SELECT name, size, state_at FROM packs WHERE state = 'forgotten'")
        return {name: (size, due) for name, size, due in rows}

    def remove(self, names: Sequence[str]) -> None:
        self._change("DELETE FROM packs WHERE name IN ({}) AND state = 'forgotten'", names)

    def record_bytes(self) -> int:
        """Return the size that the last snapshot's records would have as one uncompressed segment."""
        with self._db.read() as tx:
            query = "SELECT SUM(LENGTH(key) + LENGTH(value)) FROM records WHERE value IS NOT NULL"
            return int(tx.value(query) or 0)

    def symlinks(self) -> list[tuple[int, bytes]]:
        """Return each symbolic link's inode and target."""
        with self._db.read() as tx:
            return tx.rows("SELECT id, target FROM inodes WHERE target IS NOT NULL")
