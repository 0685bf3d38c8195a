"""Fill packs, upload many at once, and enter each in the catalog as soon as it and its bases have arrived."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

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


@dataclass(eq=False)
class _Upload:
    pack: PackBuilder
    number: int
    retired: list[bytes] = field(default_factory=list)
    needs: set[int] = field(default_factory=set)  # the numbers of the packs that hold its chunks' bases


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
        self._filling = _Upload(self._repository.new_pack(self._epoch), upload.number + 1)
        self._sent, self._held = self._sent + pack.size, self._held + pack.size
        self._waiting += pack.size
        self._send()

    def _send(self) -> None:
        while self._ready and len(self._flying) < self._window.limit:
            pack = (upload := self._ready.popleft()).pack
            self._waiting -= pack.size
            self._index.begin_pack(pack.name, pack.size)
            self._flying[future := self._pool.submit(self._repository.write_pack, pack)] = upload
            future.add_done_callback(self._note_end)

    def _note_end(self, future: Future[None]) -> None:
        self._ended.append(future)
        self._wake()

    def commit(self) -> list[Chunk]:
        """Commit what can be, and return its chunks. Raise the error of an upload that failed."""
        while self._ended:
            upload = self._flying.pop(future := self._ended.popleft())
            self._held -= upload.pack.size
            future.result()
            self._arrived.append(upload)
        self._send()
        chunks: list[Chunk] = []
        for upload in sorted(self._arrived, key=lambda upload: upload.number):
            if self._uncommitted.keys().isdisjoint(upload.needs):
                with self._index.db.write():
                    self._index.retire(upload.retired)
                    self._index.commit_pack(upload.pack.name, upload.pack.chunks)
                self._arrived.remove(upload)
                del self._uncommitted[upload.number]
                chunks += upload.pack.chunks
        for chunk in chunks:
            del self._homes[chunk.hash]
        return chunks

    def salvage(self, *, wait: bool) -> None:
        """After a failure, keep the packs that did arrive: the next attempt need not send their chunks."""
        landed = [
            u for future, u in self._flying.items() if (wait or future.done()) and not future.exception()
        ]
        for upload in sorted(self._arrived + landed, key=lambda upload: upload.number):
            self._index.commit_pack(upload.pack.name, upload.pack.chunks)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
