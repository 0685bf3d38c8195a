"""The pipeline: read and hash, plan, encode, upload, commit, finish.

Reading, encoding and uploading happen on pools. Every decision and every write to the catalog happens on
the calling thread, batch by batch in order, so it needs no locks, and a base always precedes its dependants.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from ckptfs.catalog import limits
from ckptfs.catalog.db import Database
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.read.local_copies import IMPORTED
from ckptfs.data.read.reader import RECHECK_PAUSES, ChunkReader
from ckptfs.data.write import stages
from ckptfs.data.write.bases import Bases
from ckptfs.data.write.batches import batches
from ckptfs.data.write.neighbours import Neighbours
from ckptfs.data.write.sources import Batch, Item, Source, Task, sha256_of
from ckptfs.data.write.uploads import Uploads
from ckptfs.errors import Cancelled, CkptfsError, Damaged
from ckptfs.linux.heap import release_buffers, share_buffers
from ckptfs.remote import Denied
from ckptfs.repository.chunks import Extent
from ckptfs.repository.repository import Repository
from ckptfs_accel import Backend

log = logging.getLogger(__name__)
T = TypeVar("T")

ROWS_PER_TRANSACTION = 256
COPIES = 4  # A batch in flight holds its bytes, their bases and their payloads, and may run over its size.
POLL_SECONDS = 0.05
SHARED_GROUP = 16  # So many batches share their lookups in a cluster's catalog, if they fit in memory.
BYTES_PER_INDEX_BYTE = 2000  # An upload waits for one byte of the index for each this many of its own.


class Packer:
    """`memory` bounds the buffers: half for batches being encoded, half for packs on their way."""

    def __init__(
        self,
        db: Database,
        repository: Repository,
        epoch: int,
        backend: Backend,
        *,
        threads: int = 4,
        memory: int = 192 << 20,
        sha256: bool = False,
    ) -> None:
        share_buffers()
        self.index = PackingIndex(db)
        self.repository, self.epoch, self.backend = repository, epoch, backend
        self.threads, self.memory, self.sha256 = threads, memory, sha256

    def pack(
        self,
        sources: Iterable[Source],
        progress: Callable[[int], None] | None = None,
        cancel: threading.Event | None = None,
    ) -> dict[int, CkptfsError]:
        """Store these versions. Of one that is already stored, store again the chunks that are bad.

        Returns the versions whose file was of no use, each with the cause. A version whose file went to a
        writer, or that lost a chunk to gc, is just left unstored. `progress` is told of each step in bytes.
        """
        sources, cancel = list(sources), cancel or threading.Event()
        self._load_index(sum(source.size for source in sources), cancel)
        with self.index.db.lock(Lock.PACKING, shared=True):
            started, neighbours = time.time(), Neighbours(self.index)
            early = {source.version: source for source in sources if neighbours.is_early(source)}
            backend = self.backend.name  # It changes after a device's fault, which may leave some unstored.
            failures = _Run(self, progress, cancel).run(s for s in sources if s.version not in early)
            if early:
                neighbours.wait_for(early.values(), cancel)
                failures |= _Run(self, progress, cancel).run(early.values())
            if self._condemn_vanished(sources, started) or self.backend.name != backend:
                failures |= _Run(self, None, cancel).run(s for s in sources if s.version not in failures)
            return failures

    def _load_index(self, size: int, cancel: threading.Event) -> None:
        """Load the rest of the index, unless that would cost an upload of `size` more than deltas save."""
        if (
            0
            < self.index.parts.unloaded_bytes()
            <= max(limits.INDEX_WAIT_BYTES, size // BYTES_PER_INDEX_BYTE)
        ):
            with suppress(Damaged):
                self.index.load_all([self.repository], cancel)

    def _condemn_vanished(self, sources: list[Source], before: float) -> bool:
        """Ask for the last byte of each older pack that these now rest on. A bucket rule may expire it."""

        def is_gone(pack: tuple[str, int]) -> bool:
            for pause in (0, *RECHECK_PAUSES[:2]):
                time.sleep(pause)
                with suppress(Damaged):
                    with suppress(Denied):
                        self.repository.require_pack(*pack)
                    return False
            return True

        packs = list({pack for source in sources for pack in self.index.packs_under(source.version, before)})
        with ThreadPoolExecutor(self.repository.downloads.most, "confirm") as pool:
            gone = [
                name for (name, _), missing in zip(packs, pool.map(is_gone, packs), strict=True) if missing
            ]
        for name in gone:
            log.error(
                "%s/%s is missing or cut short. Run `ckptfs verify --repair`.", self.repository.url, name
            )
            self.index.mark_pack_bad(name)
        return bool(gone)


class _Encoding(NamedTuple):
    batch: Batch
    keys: set[tuple[int | None, int]]
    downloads: bool  # It waits for the remote, and so has a thread of its own.
    future: Future[list[stages.Result]]


def _keys(items: Iterable[Item]) -> set[tuple[int | None, int]]:
    """Return the keys by which later chunks would look for these as their bases."""
    keys = (key for item in items for key in ((item.slot, 0), (item.twin, item.piece.size)))
    return {key for key in keys if key[0] is not None}


class _Run:
    def __init__(
        self, packer: Packer, progress: Callable[[int], None] | None, cancel: threading.Event
    ) -> None:
        self._packer, self._index, self._progress, self._cancel = packer, packer.index, progress, cancel
        share = max(2 << 20, packer.memory // (2 * COPIES * (packer.threads + 2)))  # Work for every thread.
        self._batch_bytes = min(packer.backend.batch_bytes, share, packer.memory // (4 * COPIES))
        self._most_batches = packer.memory // (2 * COPIES * self._batch_bytes)
        group = min(SHARED_GROUP, self._most_batches - min(packer.threads, self._most_batches // 2))
        self._group = max(1, group) if self._index.db.shared else 1
        self._has_read_all = False
        self._pool = ThreadPoolExecutor(packer.threads, "pack")
        self._downloaders = ThreadPoolExecutor(packer.repository.downloads.most, "bases")
        self._summers = ThreadPoolExecutor(packer.threads, "sha256")
        self._reader = ChunkReader(self._index, [packer.repository], packer.threads, packer.memory // 2)
        self._bases = Bases(self._index)
        self._news = threading.Event()
        self._uploads = Uploads(
            self._index, packer.repository, packer.epoch, packer.memory // 2, self._news.set
        )
        self._left = self._downloading = 0
        self._reading: deque[Future[Batch]] = deque()
        self._encoding: deque[_Encoding] = deque()
        self._landing: deque[tuple[int, int, list[Task]]] = deque()  # a mark of uploads, bytes, ended tasks
        self._over = threading.Event()
        self._failures: dict[int, CkptfsError] = {}

    def run(self, sources: Iterable[Source]) -> dict[int, CkptfsError]:
        sources = list(sources)
        self._left = sum(source.size for source in sources)
        try:
            most = self._packer.backend.batch_bytes
            for batch in batches(self._tasks(sources), self._index, self._batch_bytes, most):
                self._reading.append(self._submit(self._pool, stages.read, batch, self._packer.backend))
                self._advance(self._has_room)
            self._has_read_all = True
            self._advance(lambda: not self._reading and not self._encoding)
            self._uploads.flush()
            self._advance(lambda: not self._landing)
            self._uploads.withdraw()
        except CkptfsError:
            self._uploads.salvage(wait=not self._cancel.is_set())
            raise
        finally:
            self._over.set()
            for pool in (self._pool, self._downloaders, self._summers):
                pool.shutdown(wait=False, cancel_futures=True)
            self._uploads.close()
            self._reader.close()
            release_buffers()
        return self._failures

    def _tasks(self, sources: Iterable[Source]) -> Iterator[Task]:
        for source in sources:
            backend = self._packer.backend.name
            if self._index.is_stored(source.version):
                bad = {each.offset: each for each in self._index.bad_extents(source.version)}
                yield Task(source, bad, backend)
                continue
            task = Task(source, None, backend)
            if self._packer.sha256:
                task.sha256 = self._summers.submit(sha256_of, task, self._cancel, self._over)
            yield task

    def _submit(self, pool: ThreadPoolExecutor, stage: Callable[..., T], *args: Any) -> Future[T]:
        future = pool.submit(stage, *args)
        future.add_done_callback(lambda _: self._news.set())
        return future

    def _has_room(self) -> bool:
        """Say whether to read another batch. Those that wait for their bases keep no CPU busy."""
        waiting = min(self._downloading, self._packer.repository.downloads.limit)
        working = min(3 * self._packer.threads + self._group - 1, self._packer.backend.most_batches)
        most = min(working + waiting, self._most_batches)
        return len(self._reading) + len(self._encoding) < most

    def _advance(self, until: Callable[[], bool]) -> None:
        """Do whatever can be done, latest stage first, and wait for more until the condition holds."""
        uploads = self._uploads
        while not self._cancel.is_set():
            self._news.clear()
            if uploads.has_news:
                uploads.collect()
            elif self._commit():
                pass
            elif self._encoding and self._encoding[0].future.done() and not uploads.full:
                self._collect()
            elif group := self._next_group():
                self._plan(group)
            elif self._landing and self._landing[0][0] <= uploads.committed:
                self._finish()
            elif until():
                return
            else:
                self._news.wait(POLL_SECONDS)
        raise Cancelled("Packing was cancelled.")

    def _next_group(self) -> list[Batch]:
        """Return the batches to plan now, which end before one whose bases may be yet to be encoded."""
        futures = list(islice(self._reading, self._group))
        may_grow = not self._has_read_all and (self._encoding or self._has_room())
        if (len(futures) < self._group and may_grow) or not all(future.done() for future in futures):
            return []
        group, coming = list[Batch](), [encoding.keys for encoding in self._encoding]
        for batch in (future.result() for future in futures):
            wanted = {(item.slot, 0) for item in batch.items} | {item.wanted_twin for item in batch.items}
            if not all(map(wanted.isdisjoint, coming)):
                break
            group.append(batch)
            coming.append(_keys(batch.items))
        return group

    def _plan(self, group: list[Batch]) -> None:
        planned = dict(
            self._bases.plan([item for each in group for item in each.items if self._accept(item)])
        )
        for batch in group:
            self._reading.popleft()
            work = [(item, planned[item]) for item in batch.items if item in planned]
            downloads = any(base and base.is_cold for _, base in work)
            pool = self._downloaders if downloads else self._pool
            future = self._submit(pool, stages.encode, batch, work, self._packer.backend, self._reader)
            self._encoding.append(_Encoding(batch, _keys(item for item, _ in work), downloads, future))
            self._downloading += downloads

    def _accept(self, item: Item) -> bool:
        """Note the item's extent, and say whether the remote must have its chunk."""
        task, extent = item.task, Extent(item.piece.offset, item.piece.size, item.hash)
        task.reported += extent.size
        if task.repairs is None:
            if item.hash:
                task.extents.append(extent)
                if task.source.hot is None and (item.piece.tensor is None or item.piece.guessed):
                    IMPORTED.note(item.hash, (task.source.file, extent.offset))
            return bool(item.hash) and not task.error
        if task.repairs[extent.offset] != extent:
            name = task.source.path.decode(errors="replace")
            task.mismatch = Damaged(f"Cannot repair {name}: {task.source.file} is damaged in the same place.")
            return False
        return True

    def _collect(self) -> None:
        batch, _, downloads, future = self._encoding.popleft()
        self._left, self._downloading = self._left - batch.size, self._downloading - downloads
        for result in future.result():
            self._bases.encoded(result.chunk)
            self._uploads.add(result, self._left)
        skipped = sum(task.source.size - task.reported for task in batch.ends)
        self._landing.append((self._uploads.mark, batch.size + skipped, batch.ends))

    def _commit(self) -> bool:
        """Commit packs if that is due, and say whether it was."""
        chunks = self._uploads.commit(next((mark for mark, _, ended in self._landing if ended), None))
        for chunk in chunks:
            self._bases.committed(chunk)
        return bool(chunks)

    def _finish(self) -> None:
        _, size, ended = self._landing.popleft()
        tasks = deque((task, task.sha256.result() if task.sha256 else None) for task in ended)
        while tasks:
            rows, some = 0, []
            while tasks and rows < ROWS_PER_TRANSACTION:
                some.append(tasks.popleft())
                rows += 1 + len(some[-1][0].extents)
            self._index.db.concurrently(partial(self._conclude_all, some))
            for task, _ in some:
                task.extents = []
        if self._progress:
            self._progress(size)

    def _conclude_all(self, tasks: Iterable[tuple[Task, bytes | None]]) -> None:
        for task, sha256 in tasks:
            self._conclude(task, sha256)

    def _conclude(self, task: Task, sha256: bytes | None) -> None:
        version, hot = task.source.version, task.source.hot
        if task.backend != self._packer.backend.name:
            pass  # The device has failed, so any hash that it gave may be wrong. `pack` does this file again.
        elif error := task.error or task.mismatch:
            if self._index.has_hot(version, hot):  # Otherwise the file was a writer's to change.
                self._failures[version] = error
        elif task.repairs is None:
            self._index.finish(version, hot, sorted(task.extents), task.nans, sha256)
