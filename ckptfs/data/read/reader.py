"""Read chunks from the remotes, and return none that does not match its hash.

A fetch first takes the fast path: a few large GETs, and one hash for each chunk, which checks its bases too.
Only for a chunk that fails is each base read from each remote, to find a good copy or the damaged chunk.
"""

import heapq
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

from ckptfs.catalog.lazy_index import LazyIndex
from ckptfs.data.read.local_copies import RecentCopies, read_copy
from ckptfs.data.read.outage import Outage, Unanswered
from ckptfs.data.read.slots import Slots
from ckptfs.data.read.spans import GROUP_BYTES, Span, coalesce, groups
from ckptfs.errors import Cancelled, CkptfsError, Damaged
from ckptfs.linux.heap import release_buffers, share_buffers
from ckptfs.remote.base import Buffer
from ckptfs.remote.window import MOST, Window
from ckptfs.repository.chunks import MAX_CHAIN, Chunk, Extent, Place, copy_overlap, overlapping
from ckptfs.repository.codecs import decode_chunk, verified
from ckptfs.repository.repository import Repository
from ckptfs_accel import DecodeError, digest

log = logging.getLogger(__name__)

IDLE_SECONDS = 1
MAX_GROUP_BYTES = 32 << 20
LOOKUPS = 2  # How many threads may query the catalog at once. Each takes a connection.
CACHED_CHUNKS = 4  # How many chunks `read` keeps.
BACKOFF_SECONDS = 30  # For this long, a remote that did not answer is asked last.
RECHECK_PAUSES = (0.1, 0.4, 1.5)  # The pauses before a chunk that no remote has good is asked for again.
SETTLED_SECONDS = 30  # After damage is confirmed, more is believed at once for this long.

Work = Callable[[], None]
_UNUSED = Window()  # For a reader that has no remote.


class ChunkReader:
    """Fetches and decodes chunks. Thread-safe.

    Each download has a thread, which holds one group of extents. There are as many as the link's window and
    `memory` allow, and `threads` of them may decode at a time.
    """

    def __init__(
        self, index: LazyIndex, repositories: Sequence[Repository], threads: int = 8, memory: int = 192 << 20
    ) -> None:
        share_buffers()
        self.index = index
        self.repositories = list(repositories)
        self.cpu = Slots(threads)
        """Held while hashing or decoding, and never while waiting for a remote."""
        self._lookups = Slots(LOOKUPS)
        self.memory = memory
        self.group_bytes = min(MAX_GROUP_BYTES, max(GROUP_BYTES, memory // MOST))
        """The most in one group. A request costs Python the same whatever its size."""
        self.recent = RecentCopies()
        self._last_read: dict[bytes, Buffer] = {}
        self._damaged_until = 0.0
        self._backoff_until: dict[int, float] = {}
        self._outage = Outage(len(self.repositories))
        self._requests = ThreadPoolExecutor(self.window.most, "get")
        self._queue: list[tuple[int, int, Work, Work]] = []  # A heap.
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._workers = self._busy = 0
        self._closed = False

    @property
    def window(self) -> Window:
        """The widest of the remotes' windows, since one that does not answer has its own narrowed."""
        return max(
            (each.downloads for each in self.repositories), key=lambda each: each.limit, default=_UNUSED
        )

    @property
    def streams(self) -> int:
        """How many groups may be under way, each with as much again for its bases."""
        return max(1, min(self.memory // (2 * self.group_bytes), self.window.limit))

    def extents(self, version: int) -> list[Extent]:
        """Return a version's extents. If they must be loaded, wait for the remotes as long as a read does."""
        return self.index.extents(version, self.repositories)

    def read(self, extents: Sequence[Extent], offset: int, size: int) -> bytes:
        """Read a small range of a version. The caller keeps the range within the version's size."""
        result = bytearray(size)
        wanted = [extents[position] for position in overlapping(extents, offset, size)]
        for extent, data in self._read_extents(wanted):
            copy_overlap(extent, data, result, offset)
        return bytes(result)

    def _read_extents(self, extents: Sequence[Extent]) -> Iterator[tuple[Extent, Buffer]]:
        """Yield each extent's bytes.

        The last few are cached, since a parser rereads a file's head and tail.
        """
        kept, missing = self._last_read, []
        for extent in extents:
            if len(kept.get(extent.hash, b"")) == extent.size:
                yield extent, kept[extent.hash]
            else:
                missing.append(extent)
        for run in groups(missing):
            for position, data in self.fetch_extents(missing, run):
                if isinstance(data, CkptfsError):
                    raise data
                self._last_read = dict(
                    [*self._last_read.items(), (missing[position].hash, data)][-CACHED_CHUNKS:]
                )
                yield missing[position], data

    def fetch_extents(
        self,
        extents: Sequence[Extent],
        positions: Iterable[int],
        *,
        local: bool = False,
        queued_at: float = math.inf,
    ) -> Iterator[tuple[int, Buffer | CkptfsError]]:
        """Like `fetch`, by position in `extents`."""
        users: dict[bytes, list[int]] = {}
        for position in positions:
            users.setdefault(extents[position].hash, []).append(position)
        for hash, data in self.fetch(list(users), local=local, queued_at=queued_at):
            for position in users[hash]:
                if isinstance(data, CkptfsError) or len(data) == extents[position].size:
                    yield position, data
                else:
                    yield position, _damaged(hash, "is not of the size that its file records")

    def fetch(
        self, hashes: Sequence[bytes], *, local: bool = False, queued_at: float = math.inf
    ) -> Iterator[tuple[bytes, Buffer | CkptfsError]]:
        """Yield each chunk's bytes, or the error that says why there are none.

        All payloads are in memory at once, so ask for few. With `local`, a chunk or base that a local file
        holds is not downloaded, so success says nothing about the remotes. A caller that has waited
        its turn since `queued_at`, while another fetch gave up on them, does not wait for them again.
        """
        places = self._locate(hashes, queued_at)
        known, needed = self._find_locally(hashes, places) if local else ({}, places)
        unanswered = self._outage.sat_through(queued_at)
        started, asks = time.monotonic(), not unanswered
        payloads = self._payloads(coalesce(needed.values()), unanswered)
        if asks:
            self._outage.note_fetch(started, unanswered)

        for hash in hashes:
            data: Buffer | CkptfsError | None = known.get(hash)
            if data is None:
                with self.cpu, suppress(KeyError, DecodeError):
                    decoded = _decoded(hash, places, payloads, known, MAX_CHAIN)
                    data = decoded if digest(decoded) == hash else None
                if data is None:
                    try:
                        data = self._search(hash, unanswered, MAX_CHAIN)
                    except CkptfsError as error:
                        data = error.with_traceback(None)  # which would keep the payloads alive
            yield hash, data

    def _locate(self, hashes: Sequence[bytes], queued_at: float = math.inf) -> dict[bytes, Place]:
        queued_at = min(queued_at, time.monotonic())
        with self._lookups:
            return self.index.locate(hashes, self.repositories, queued_at)

    def _find_locally(
        self, hashes: Sequence[bytes], places: dict[bytes, Place]
    ) -> tuple[dict[bytes, Buffer], dict[bytes, Place]]:
        """Follow each chunk's chain of bases until a local file has one.

        Return the bytes that were found locally, and the places of the chunks that must still be downloaded.
        """
        known: dict[bytes, Buffer] = {}
        needed: dict[bytes, Place] = {}
        with self._lookups:
            hot = self.index.local_copies(places)
        for wanted in hashes:
            hash: bytes | None = wanted
            while hash in places and hash not in known and hash not in needed:
                chunk, copies = places[hash].chunk, self.recent.copies(hash) or hot.get(hash)
                with self.cpu if copies else nullcontext():
                    data = read_copy(chunk, copies or ())
                if data:
                    known[hash] = data
                else:
                    needed[hash], hash = places[hash], chunk.base
        return known, needed

    def _payloads(self, spans: list[Span], unanswered: Unanswered) -> dict[bytes, Buffer]:
        payloads: dict[bytes, Buffer] = {}

        def get(span: Span) -> None:
            for _, found in self._copies(span.pack, span.chunks, unanswered):
                payloads.update(found)
                return

        try:
            others = [self._requests.submit(get, span) for span in spans[1:]]
        except RuntimeError:
            raise Cancelled("The reader is closed.") from None
        if spans:
            get(spans[0])
        for other in others:
            other.result()
        if self._closed:
            raise Cancelled("The reader is closed.")
        return payloads

    def _copies(
        self, pack: str, chunks: list[Chunk], unanswered: Unanswered
    ) -> Iterator[tuple[str, dict[bytes, Buffer]]]:
        """Yield these chunks' payloads from each repository that has them, with its URL."""
        if not any(chunk.length for chunk in chunks):
            yield "", {chunk.hash: b"" for chunk in chunks}
            return
        now = time.monotonic()
        for number in sorted(
            range(len(self.repositories)), key=lambda each: self._backoff_until.get(each, 0) > now
        ):
            if number in unanswered:
                continue
            try:
                payloads = self.repositories[number].read_payloads(pack, chunks)
            except Damaged:
                continue
            except CkptfsError as error:
                unanswered[number] = error
                self._backoff_until[number] = time.monotonic() + BACKOFF_SECONDS
                continue
            self._outage.note_answer()
            yield self.repositories[number].url, payloads

    def _search(self, hash: bytes, unanswered: Unanswered, links: int) -> Buffer:
        """Try every copy, and look again for as long as gc or a repair keeps moving the chunk.

        A gateway may answer 404 or send wrong bytes for a moment, so damage is believed only if it lasts.
        """
        tried: Place | None = None
        pauses = list(RECHECK_PAUSES)
        while (place := self._locate([hash]).get(hash)) and links:
            if tried and tried.pack == place.pack:
                if unanswered:
                    raise next(iter(unanswered.values()))  # The good copy may be there.
                if not pauses:
                    self._damaged_until = time.monotonic() + SETTLED_SECONDS
                    self.index.mark_bad(hash, place.pack)
                if not pauses or place.chunk.bad:
                    raise _damaged(hash, f"in {place.pack} is missing or damaged in every remote")
                time.sleep(pauses.pop(0) * (time.monotonic() > self._damaged_until))
            tried, chunk = place, place.chunk
            try:
                base = self._search(chunk.base, unanswered, links - 1) if chunk.base else None
            except Damaged:
                if self._locate([hash]).get(hash) == place:
                    raise
                tried = None
                continue
            for url, payloads in self._copies(place.pack, [chunk], unanswered):
                if (data := verified(chunk, payloads[hash], base)) is not None:
                    return data
                if len(pauses) == len(RECHECK_PAUSES):
                    log.warning("The chunk %s is damaged in %s/%s.", hash.hex()[:16], url, place.pack)
        raise _damaged(hash, "is in no known pack")

    def schedule(self, priority: int, work: Work, abandon: Work) -> None:
        """Call `work` on one of the threads, lowest priority first; or `abandon`, if the reader closes."""
        with self._changed:
            if not self._closed:
                heapq.heappush(self._queue, (priority, next(self._order), work, abandon))
                self._add_workers()
                self._changed.notify()
                return
        abandon()

    def _add_workers(self) -> None:
        while self._workers < min(self.streams, self._busy + len(self._queue)):
            try:
                threading.Thread(target=self._serve, name="download", daemon=True).start()
            except RuntimeError:
                if self._workers:  # Those that there are will do the work.
                    return
                raise CkptfsError(
                    "A download cannot start a thread. Raise `ulimit -u`, or the container's limit on pids."
                ) from None
            self._workers += 1

    def _serve(self) -> None:
        while work := self._next_work():
            try:
                work()
            finally:
                del work
                with self._changed:
                    self._busy -= 1
        if not self._workers:
            release_buffers()

    def _next_work(self) -> Work | None:
        """Wait for work. Return None if the thread is to end, as it is idle or the window has shrunk."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed, IDLE_SECONDS)
            if not self._queue or self._workers > self.streams:
                self._workers -= 1
                self._changed.notify()
                return None
            work = heapq.heappop(self._queue)[2]
            self._busy += 1
            self._add_workers()
            return work

    def close(self) -> None:
        """Cancel the downloads that have work left. Requests under way are not waited for."""
        with self._changed:
            self._closed, left, self._queue = True, self._queue, []
            self._changed.notify_all()
        for *_, abandon in left:
            abandon()
        self._requests.shutdown(wait=False)


def _decoded(
    hash: bytes,
    places: dict[bytes, Place],
    payloads: dict[bytes, Buffer],
    known: dict[bytes, Buffer],
    links: int,
) -> Buffer:
    if hash in known:
        return known[hash]
    chunk = places[hash].chunk
    base = _decoded(chunk.base, places, payloads, known, links - 1) if chunk.base and links > 1 else None
    return decode_chunk(chunk, payloads[hash] if chunk.length else b"", base)


def _damaged(hash: bytes, what: str) -> Damaged:
    return Damaged(f"The chunk {hash.hex()[:16]} {what}. Run `ckptfs verify --repair`.")
