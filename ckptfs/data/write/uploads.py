"""Fill packs, upload several at once, and enter them in the catalog in the order they were filled."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.write.stages import Result
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.packs import PackBuilder
from ckptfs.repository.repository import Repository

FIRST_PACK = 2 << 20  # Packs start small and double, so that the link has work at once.
MAX_PACK = 32 << 20
MAX_CHUNKS = 512  # Bounds the transaction that commits a pack.
STREAMS = 8


class Upload(NamedTuple):
    name: str
    size: int
    chunks: list[Chunk]
    retired: list[bytes]
    future: Future[None]


class Uploads:
    """For one thread. The order matters because a chunk is accepted only after its base."""

    def __init__(self, index: PackingIndex, repository: Repository, epoch: int, memory: int) -> None:
        self._index, self._repository, self._epoch, self._memory = index, repository, epoch, memory
        self._largest = min(MAX_PACK, memory // 5)
        self._pool = ThreadPoolExecutor(STREAMS, "put")
        self._pack = PackBuilder(epoch)
        self._retired: list[bytes] = []
        self._sent = 0
        self.flying: deque[Upload] = deque()
        self.committed = 0

    @property
    def mark(self) -> int:
        """What `committed` will be once everything added so far is in the catalog."""
        return self.committed + len(self.flying) + bool(self._pack.chunks)

    @property
    def full(self) -> bool:
        held = sum(upload.size for upload in self.flying)
        return held + self._largest > self._memory or len(self.flying) >= STREAMS

    def add(self, result: Result) -> None:
        self._pack.add(result.chunk, result.payload)
        if result.retires:
            self._retired.append(result.retires)
        target = min(self._largest, max(FIRST_PACK, self._sent))
        if self._pack.size >= target or len(self._pack.chunks) >= MAX_CHUNKS:
            self.flush()

    def flush(self) -> None:
        if not self._pack.chunks:
            return
        pack = self._pack
        pack.seal()
        self._index.begin_pack(pack.name, pack.size)
        future = self._pool.submit(self._repository.write_pack, pack)
        self.flying.append(Upload(pack.name, pack.size, pack.chunks, self._retired, future))
        self._pack, self._retired = PackBuilder(self._epoch), []
        self._sent += pack.size

    def commit_oldest(self) -> list[Chunk]:
        """Wait for the oldest upload, and raise its error if it failed."""
        upload = self.flying.popleft()
        upload.future.result()
        with self._index.db.write():
            self._index.retire(upload.retired)
            self._index.commit_pack(upload.name, upload.chunks)
        self.committed += 1
        return upload.chunks

    def salvage(self, *, wait: bool) -> None:
        """After a failure, keep the packs that did arrive: the next attempt need not send their chunks."""
        for upload in self.flying:
            if (wait or upload.future.done()) and not upload.future.exception():
                self._index.commit_pack(upload.name, upload.chunks)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
