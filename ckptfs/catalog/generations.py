"""The table of generations. Each refers to its versions, so they are not deleted.

Lists are oldest first: by `Generation.order` for a path, a run or a version, and by id for a state.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from ckptfs.catalog.changes import GENERATION
from ckptfs.catalog.db import Database
from ckptfs.catalog.refs import set_all_refs
from ckptfs.repository.generation import Generation, State

_PAGE = 32
_CACHED_GENERATIONS = 16


def holder_of(generation: int, *, keeps: bool) -> bytes:
    return (b"g" if keeps else b"u") + generation.to_bytes(8)


def _in_order(generations: Iterable[Generation]) -> list[Generation]:
    return sorted(generations, key=lambda generation: generation.order)


class Generations:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._names = lru_cache(_CACHED_GENERATIONS)(self._read_names)
        self._seen = lru_cache(_CACHED_GENERATIONS)(self._read_seen)

    def _where(self, condition: str, *args: object, order: str = "id") -> list[Generation]:
        with self._db.read() as tx:
            query = (
                f"SELECT id, path, files, state, state_at, info, evidence FROM generations "
                f"WHERE {condition} ORDER BY {order}"
            )
            return [Generation.from_row(*row) for row in tx.rows(query, *args)]

    def find(self, generation: int) -> Generation | None:
        return next(iter(self._where("id = ?", generation)), None)

    def at(self, path: bytes) -> list[Generation]:
        """Return the generations of the checkpoint at `path`."""
        return _in_order(self._where("path = ?", path))

    def under(self, top: bytes = b"") -> list[Generation]:
        if not top:
            return _in_order(self._where("TRUE"))
        return _in_order(self._where("path = ? OR (path > ? AND path < ?)", top, top + b"/", top + b"0"))

    def shown_under(self, top: bytes) -> list[bytes]:
        """Return the paths of the visible generations below `top`."""
        below = (top + b"/", top + b"0") if top else (b"", b"\xff" * 256)
        with self._db.read() as tx:
            rows = tx.rows("SELECT path, state FROM generations WHERE path > ? AND path < ?", *below)
        return [path for path, state in rows if state in (State.CURRENT, State.PARTIAL)]

    def runs(self) -> set[bytes]:
        with self._db.read() as tx:
            return set(tx.column("SELECT DISTINCT run FROM generations"))

    def in_run(self, run: bytes) -> list[Generation]:
        return _in_order(self._where("run = ?", run))

    def latest_first(self, run: bytes) -> Iterator[Generation]:
        """Yield a run's generations from the highest id down, reading a page at a time."""
        below = 1 << 62
        while page := self._where("run = ? AND id < ?", run, below, order=f"id DESC LIMIT {_PAGE}"):
            below = page[-1].id
            yield from page

    def in_state(self, state: State) -> list[Generation]:
        return self._where("state = ?", state.value)

    def unsettled(self) -> list[Generation]:
        """Return those whose verdict may yet change."""
        return self._where("settled = 0")

    def having(self, versions: Collection[int]) -> list[Generation]:
        """Return the generations that have any of these versions."""
        with self._db.read() as tx:
            holders = tx.rows_among("SELECT holder FROM holds WHERE version IN ({})", versions)
            ids = {int.from_bytes(holder[1:]) for (holder,) in holders if holder[:1] in b"gu"}
            return _in_order(filter(None, map(self.find, ids)))

    def any_below(self, directory: bytes) -> bool:
        with self._db.read() as tx:
            query = "SELECT 1 FROM generations WHERE path > ? AND path < ? LIMIT 1"
            return bool(tx.row(query, directory + b"/", directory + b"0"))

    def keeps(self, version: int) -> bool:
        """Say whether a version belongs to a generation that is, or may be, whole."""
        with self._db.read() as tx:
            return any(
                h[:1] == b"g" for h in tx.column("SELECT holder FROM holds WHERE version = ?", version)
            )

    def is_whole_since(self, version: int, moment: int) -> bool:
        """Say whether a version is in a current generation that the tree showed after the id `moment`."""
        with self._db.read() as tx:
            holders = tx.column("SELECT holder FROM holds WHERE version = ?", version)
            later = [n for h in holders if h[:1] == b"g" and (n := int.from_bytes(h[1:])) > moment]
            query = "SELECT id FROM generations WHERE state = ? AND id IN ({})"
            return any(self._seen(id) > moment for (id,) in tx.rows_among(query, later, State.CURRENT.value))

    def _read_seen(self, generation: int) -> int:
        return found.order[0] if (found := self.find(generation)) else 0

    def kept_as(self, version: int) -> Iterator[bytes]:
        """Yield the names that a version has in the generations that keep it, latest first."""
        with self._db.read() as tx:
            query = "SELECT holder FROM holds WHERE version = ?"
            keepers = [int.from_bytes(h[1:]) for h in tx.column(query, version) if h[:1] == b"g"]
        for generation in sorted(keepers, reverse=True):
            if version not in self._names(generation):  # The id was first used in a failed transaction.
                self._names.cache_clear()
            yield from self._names(generation).get(version, ())

    def _read_names(self, generation: int) -> dict[int, list[bytes]]:
        """Return each version's names in a generation. They never change, so the result can be cached."""
        names: dict[int, list[bytes]] = {}
        for name, version in found.versions().items() if (found := self.find(generation)) else ():
            names.setdefault(version, []).append(name)
        return names

    def save(self, generation: Generation) -> None:
        number, state = generation.id, generation.state
        with self._db.write() as tx:
            tx.run("DELETE FROM generations WHERE id = ?", number)
            tx.run(
                "INSERT INTO generations (id, run, path, files, state, state_at, info, evidence, settled) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                *(number, generation.run, *generation.row()),
                *(generation.evidence_bytes(), int(generation.is_settled)),
            )
            keeps = generation.whole or state in (State.FROZEN, State.QUARANTINED)
            self._refer(number, generation.versions().values(), keeps=keeps)

    def remove(self, generation: int) -> None:
        with self._db.write() as tx:
            tx.run("DELETE FROM generations WHERE id = ?", generation)
            self._refer(generation, (), keeps=False)

    def _refer(self, generation: int, versions: Collection[int], *, keeps: bool) -> None:
        with self._db.write() as tx:
            set_all_refs(
                tx, {holder_of(generation, keeps=not keeps): (), holder_of(generation, keeps=keeps): versions}
            )
            tx.changed(GENERATION, generation.to_bytes(8))
