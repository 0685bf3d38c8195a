"""The index of chunks, which loads from a remote the parts that a question needs.

A version's records say which parts have its extents and its chunks. The second is only a hint: if a chunk is
not there, the other parts are loaded until it is found. No method here may be called in a write transaction
unless its answer is already loaded.
"""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ckptfs.catalog.chunks import ChunkIndex
from ckptfs.catalog.db import Database
from ckptfs.catalog.index_parts import IndexParts
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.published import Published
from ckptfs.catalog.state import ATTEMPTED, MISSED_A_PART, VOLUME, WROTE
from ckptfs.errors import Cancelled, CkptfsError, Damaged, Unreachable
from ckptfs.repository.chunks import MAX_CHAIN, Extent, Place
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import IndexPart, Record

log = logging.getLogger(__name__)

Sources = Sequence[Repository]
"""The remotes to ask, in order."""

_BATCH = 8
_RECHECK_PAUSES = (0.1, 0.4, 1.5)
"""A gateway may answer 404 or send wrong bytes for a moment, so damage is believed only if it lasts."""
_SETTLED_SECONDS = 30
"""For this long a damaged part is not asked for again."""


class _Replaced(CkptfsError):
    """A version was deleted while its part was loading. Having no extents, it would read as zeros."""


class _Outage(NamedTuple):
    """A load to which these remotes gave no answer."""

    sources: Sources
    started: float
    message: str


class LazyIndex(ChunkIndex):
    def __init__(self, db: Database) -> None:
        super().__init__(db)
        self.parts = IndexParts(self)
        self.open_sources: Callable[[], Sources] = list
        """Gives the remotes for a caller that names none."""
        self._loading = threading.Lock()
        self._damage: dict[str, tuple[float, str]] = {}
        self._outage: _Outage | None = None

    def extents(self, version: int, sources: Sources = ()) -> list[Extent]:
        return self.extents_of([version], sources)[version]

    def extents_of(self, versions: Collection[int], sources: Sources = ()) -> dict[int, list[Extent]]:
        found = self.loaded_extents(versions)
        if rest := set(versions) - found.keys():
            found |= self.db.outside(partial(self._load_extents, rest, sources))
        return found

    def _load_extents(self, versions: set[int], sources: Sources) -> dict[int, list[Extent]]:
        numbers = set(self.unloaded_among(versions).values())
        self._load_while(lambda: self.parts.unloaded(numbers), sources)
        with self.db.read() as tx:
            if len([*tx.rows_among("SELECT id FROM versions WHERE id IN ({})", versions)]) < len(versions):
                raise _Replaced("A file was replaced while it was read. Open it again.")
            if len(found := self.loaded_extents(versions)) < len(versions):
                raise Damaged("The volume's index lacks the list of a file's chunks. Run `ckptfs verify`.")
        return found

    def locate(
        self, hashes: Iterable[bytes], sources: Sources = (), queued_at: float = math.inf
    ) -> dict[bytes, Place]:
        """Return where these chunks and their bases are, bad or not. Unknown chunks are left out."""
        with self.db.read():
            places = self.loaded_places(wanted := set(hashes))
            if not _unplaced(wanted, places) or self.parts.is_whole():
                return places
        return self.db.outside(partial(self._load_places, wanted, sources, queued_at))

    def _load_places(self, hashes: set[bytes], sources: Sources, queued_at: float) -> dict[bytes, Place]:
        counts = (1 << n for n in itertools.count())  # The start of a huge file needs only its first part.

        def due() -> list[IndexPart]:
            if not (missing := _unplaced(hashes, self.loaded_places(hashes))):
                return []
            hinted = [part for part in self.parts.unloaded(self._hints(missing)) if not self._fault(part)]
            return hinted[: next(counts)] or self._next(_BATCH)

        with suppress(Damaged):  # The caller finds out which chunks that has cost.
            self._load_while(due, sources, queued_at)
        return self.loaded_places(hashes)

    def _hints(self, hashes: Collection[bytes]) -> list[int]:
        """Return the parts that the versions with these chunks name."""
        query = (
            "SELECT MAX(version) FROM extents WHERE hash IN ({}) "
            "AND (SELECT durable FROM versions WHERE id = version) = 1 GROUP BY hash"
        )
        with self.db.read() as tx:
            found = map(Published(self.db).version, {version for (version,) in tx.rows_among(query, hashes)})
            return [*dict.fromkeys(number for record in found if record for number in record.parts)]

    def load_versions(self, versions: Collection[int], sources: Sources = ()) -> None:
        """Load the parts that these versions need, as far as they have a good copy."""
        for version in () if self.parts.is_whole() else set(versions) - self.sound_among(versions):
            with suppress(Damaged, _Replaced):
                self.locate((extent.hash for extent in self.extents(version, sources)), sources)

    def load_all(self, sources: Sources = (), cancel: threading.Event | None = None) -> None:
        """Load the whole index, a few parts at a time. Raise Damaged if a part has no good copy."""
        while not self.parts.is_whole():
            if cancel and cancel.is_set():
                raise Cancelled("Loading the index was cancelled.")
            sources = sources or self.open_sources()
            self.load_more(_BATCH, sources)

    def load_more(self, count: int, sources: Sources = ()) -> None:
        """Load the newest `count` parts that are left. Raise Damaged if only damaged ones are."""
        with self.db.lock(Lock.INDEX), self._loading:
            if due := self._next(count):
                self._load(due, sources or self.open_sources())
            else:
                self._require_intact(self.parts.next_unloaded(1))

    def _next(self, count: int) -> list[IndexPart]:
        found = self.parts.next_unloaded(count + len(self._damage))
        return [part for part in found if not self._fault(part)][:count]

    def _load_while(
        self, due: Callable[[], list[IndexPart]], sources: Sources, queued_at: float = math.inf
    ) -> None:
        """A caller that waited its turn while another gave up on the same remotes does not wait again."""
        queued_at = min(queued_at, time.monotonic())
        with self._loading:
            while parts := due():
                self._require_intact(parts)
                if (outage := self._outage) and outage.sources is sources and queued_at < outage.started:
                    raise Unreachable(outage.message)
                started, self._outage = time.monotonic(), None
                try:
                    self._load(parts[: 4 * _BATCH], sources := sources or self.open_sources())
                except Unreachable as error:
                    self._outage = _Outage(sources, started, str(error))
                    raise

    def _fault(self, part: IndexPart) -> str | None:
        until, message = self._damage.get(part.key, (0, ""))
        return message if time.monotonic() < until else None

    def _require_intact(self, parts: Iterable[IndexPart]) -> None:
        if fault := next(filter(None, map(self._fault, parts)), None):
            raise Damaged(fault)

    def _load(self, parts: list[IndexPart], sources: Sources) -> None:
        """Load these parts, or find each to be replaced or damaged."""
        for pause in (0, *_RECHECK_PAUSES):
            time.sleep(pause)
            with ThreadPoolExecutor(len(parts), "index") as pool:
                reads = {part.number: pool.submit(_read, sources, part) for part in parts}
                faults = {part.key: self._enter(part, reads.pop(part.number)) for part in parts}
            if any(faults.values()):
                self._follow_newest(sources)
            parts = [
                part for part in parts if faults[part.key] and self.parts.unloaded([part.number]) == [part]
            ]
            if not parts:
                return
        self.db.set(MISSED_A_PART, True)
        for part in parts:
            log.error("%s", faults[part.key])
            self._damage[part.key] = time.monotonic() + _SETTLED_SECONDS, str(faults[part.key])

    def _enter(self, part: IndexPart, read: Future[list[Record]]) -> str | None:
        """Return what is wrong with the part, if anything."""
        advice = "Run `ckptfs verify --repair` on the store that wrote it, or name a replica."
        try:
            self.parts.load(part, read.result())
        except Damaged:
            return (
                f"{part.key}, a part of the volume's index, is missing or damaged in every remote. {advice}"
            )
        except (ValueError, OverflowError) as error:
            return f"{part.key}, a part of the volume's index, is malformed: {error}. {advice}"
        return None

    def _follow_newest(self, sources: Sources) -> None:
        """Take the parts of a later snapshot, since its writer's gc deletes those that it has replaced.

        That leaves the files as they are: chunks and lists of extents are found by their hashes. A store
        loads a snapshot again before it writes with such parts.
        """
        known, newest = self.db.get(ATTEMPTED), None
        for source in sources:
            with suppress(CkptfsError, ValueError):
                if newest is None and (key := source.newest_snapshot(known)):
                    newest = source.read_snapshot(key)
        with self.db.write() as tx:
            if newest is None or (tx.get(ATTEMPTED), tx.get(VOLUME)) != (known, newest.volume):
                return
            if tx.get(WROTE):
                raise CkptfsError(
                    "Another node has written since this store did. Mount it again to catch up."
                )
            self.parts.follow(newest.parts)


def _read(sources: Sources, part: IndexPart) -> list[Record]:
    """Read a part from the first remote that has it. One that does not answer may have the good copy."""
    errors: list[CkptfsError] = []
    for source in sources:
        try:
            return source.read_part(part.key)
        except CkptfsError as error:
            errors.append(error)
    raise next((error for error in errors if not isinstance(error, Damaged)), errors[0])


def _unplaced(hashes: Iterable[bytes], places: dict[bytes, Place]) -> set[bytes]:
    """Return the chunks that have no place, or that rest on one that has none."""

    def is_placed(hash: bytes | None, links: int) -> bool:
        return not (hash and links) or (hash in places and is_placed(places[hash].chunk.base, links - 1))

    return {hash for hash in hashes if not is_placed(hash, MAX_CHAIN)}
