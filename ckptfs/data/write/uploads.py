"""Fill packs, upload many at once, and enter each in the catalog as soon as it and its bases have arrived."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ckptfs.catalog.chunks import Uploaded
from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.write.stages import Result
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.packs import PackBuilder
from ckptfs.repository.repository import Repository

END_PACK = 3 << 19  # About one chunk. The first packs give the link work at once, and the last end together.
MIN_PACK = 4 << 20
MAX_PACK = 32 << 20
MAX_CHUNKS = 512  # Bounds the transaction that commits a pack.
GROWTH, TAPER = 16, 40  # A pack is at most these fractions of what has been sent, and of what is left.
LAST_PACKS = 128  # What is left fills the window, up to this many packs, so that the link is full to the end.
AHEAD_BYTES = 256 << 20  # So many may wait in sealed packs, for a window that is about to grow.
SHARED_NAMES, SHARED_SECONDS = 64, 10.0
"""A cluster's catalog is told of so many packs in advance, and this soon of one that has arrived."""


@dataclass(eq=False)
class _Upload:
    pack: PackBuilder
    number: int
    retired: list[bytes] = field(default_factory=list)
    needs: set[int] = field(default_factory=set)  # the numbers of the packs that hold its chunks' bases

    def uploaded(self) -> Uploaded:
        return Uploaded(self.pack.name, self.pack.size, self.pack.chunks, self.retired)


class Uploads:
    """For one thread. A chunk is accepted only after its base, and no other order is kept.

    `wake` is called, from any thread, when an upload has ended.
    """

    def __init__(
        self, index: PackingIndex, repository: Repository, epoch: int, memory: int, wake: Callable[[], None]
    ) -> None:
        self._index, self._repository, self._epoch, self._memory = index, repository, epoch, memory
        self._window, self._wake = repository.uploads, wake
        self._pool = ThreadPoolExecutor(self._window.most, "put")
        self._filling = _Upload(repository.new_pack(epoch), 0)
        self._next: deque[PackBuilder] = deque()  # the empty packs that follow it
        self._begun: set[str] = set()  # the packs that the catalog expects, and that have not been sent
        self._committed_at = time.monotonic()
        self._ready: deque[_Upload] = deque()
        self._flying: dict[Future[None], _Upload] = {}
        self._ended: deque[Future[None]] = deque()
        self._arrived: list[_Upload] = []  # These wait for their bases, and hold no payloads.
        self._uncommitted: dict[int, None] = {}  # by number, in order
        self._homes: dict[bytes, int] = {}  # the pack of each chunk that is not committed
        self._sent = self._held = self._waiting = 0

    @property
    def mark(self) -> int:
        """What `committed` will be once everything added so far is in the catalog."""
        return self._filling.number + bool(self._filling.pack.chunks)

    @property
    def committed(self) -> int:
        """How many of the first packs are all in the catalog."""
        return next(iter(self._uncommitted), self._filling.number)

    @property
    def full(self) -> bool:
        over = self._held + self._filling.pack.size > self._memory - self._largest
        return self._waiting >= AHEAD_BYTES or (over and bool(self._flying))

    @property
    def has_news(self) -> bool:
        return bool(self._ended)

    @property
    def _largest(self) -> int:
        """The size at which a full window of packs fits in memory."""
        return min(MAX_PACK, self._memory // 5, max(MIN_PACK, self._memory // self._window.limit))

    def add(self, result: Result, left: int) -> None:
        """Put a chunk in a pack. About `left` more bytes are to come."""
        upload, pack = self._filling, self._filling.pack
        pack.add(result.chunk, result.payload, result.crc32)
        self._homes[result.chunk.hash] = upload.number
        if (home := self._homes.get(result.chunk.base or b"", upload.number)) != upload.number:
            upload.needs.add(home)
        if result.retires:
            upload.retired.append(result.retires)
        share = max(MIN_PACK, left // min(LAST_PACKS, self._window.limit))
        target = min(self._largest, share, max(END_PACK, min(self._sent // GROWTH, left // TAPER)))
        if pack.size >= target or len(pack.chunks) >= MAX_CHUNKS:
            self.flush()

    def flush(self) -> None:
        upload, pack = self._filling, self._filling.pack
        if not pack.chunks:
            return
        pack.seal()
        self._ready.append(upload)
        self._uncommitted[upload.number] = None
        following = self._next.popleft() if self._next else self._repository.new_pack(self._epoch)
        self._filling = _Upload(following, upload.number + 1)
        self._sent, self._held = self._sent + pack.size, self._held + pack.size
        self._waiting += pack.size
        self._send()

    def _send(self) -> None:
        while self._ready and len(self._flying) < self._window.limit:
            pack = (upload := self._ready.popleft()).pack
            self._waiting -= pack.size
            if pack.name not in self._begun:
                self._begin(pack)
            self._begun.remove(pack.name)
            self._flying[future := self._pool.submit(self._repository.write_pack, pack)] = upload
            future.add_done_callback(self._note_end)

    def _begin(self, pack: PackBuilder) -> None:
        """Tell the catalog of a pack. In a cluster, once a few have been sent, also of those to come."""
        packs = [pack, *(upload.pack for upload in self._ready)]
        if self._index.db.shared and self._filling.number > 1:
            self._next += (self._repository.new_pack(self._epoch) for _ in range(SHARED_NAMES - len(packs)))
            packs += [self._filling.pack, *self._next]
        self._index.begin_packs({each.name: each.size for each in packs})
        self._begun.update(each.name for each in packs)

    def _note_end(self, future: Future[None]) -> None:
        self._ended.append(future)
        self._wake()

    def collect(self) -> None:
        """Take note of the uploads that have ended, and start others. Raise the error of one that failed."""
        while self._ended:
            upload = self._flying.pop(future := self._ended.popleft())
            self._held -= upload.pack.size
            future.result()
            self._arrived.append(upload)
        self._send()

    def commit(self, wanted: int | None) -> list[Chunk]:
        """Commit what can be, and return its chunks. `wanted` is a mark at which a file would be stored.

        In a cluster this waits until a transaction is full, or until it would reach that mark.
        """
        due, chunks = list[_Upload](), list[Chunk]()
        left = dict(self._uncommitted) if self._arrived else {}
        for upload in sorted(self._arrived, key=lambda upload: upload.number):
            if len(chunks) < MAX_CHUNKS and left.keys().isdisjoint(upload.needs):
                del left[upload.number]
                due.append(upload)
                chunks += upload.pack.chunks
        ends_file = wanted is not None and wanted <= next(iter(left), self._filling.number)
        is_early = self._index.db.shared and time.monotonic() < self._committed_at + SHARED_SECONDS
        if not due or (is_early and len(chunks) < MAX_CHUNKS and not ends_file):
            return []
        self._index.commit_packs([upload.uploaded() for upload in due])
        self._arrived = [upload for upload in self._arrived if upload.number in left]
        self._uncommitted, self._committed_at = left, time.monotonic()
        for chunk in chunks:
            del self._homes[chunk.hash]
        return chunks

    def withdraw(self) -> None:
        """Tell the catalog that the packs that have not been sent never will be."""
        if self._begun:
            self._index.commit_packs([], self._begun)

    def salvage(self, *, wait: bool) -> None:
        """After a failure, keep the packs that did arrive: the next attempt need not send their chunks."""
        landed = [
            u for future, u in self._flying.items() if (wait or future.done()) and not future.exception()
        ]
        for upload in sorted(self._arrived + landed, key=lambda upload: upload.number):
            self._index.commit_packs([upload.uploaded()])
        self.withdraw()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
