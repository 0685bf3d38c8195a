"""Copies live chunks out of packs that are partly dead.

Each chunk is decoded and hashed on the way. Copying a corrupt one would spread it to the replicas, which
delete their good copies of the old pack.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from ckptfs.catalog.garbage import PackUse
from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.read.spans import coalesce
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.remote import Buffer
from ckptfs.repository.chunks import Chunk, Place
from ckptfs.repository.codecs import verified
from ckptfs.repository.lease import Lease
from ckptfs.repository.packs import PackBuilder
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store

PACK_BYTES = 16 << 20
PACK_CHUNKS = 512  # Bounds the transaction that commits a pack.
GROUP_BYTES = 4 << 20  # Decoded bytes that one thread holds.


class Repacker:
    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._catalog = store.catalog
        self._repository, self._epoch, self._threads = (
            lease.repository,
            lease.epoch,
            min(4, store.settings.threads),
        )
        self._pack = PackBuilder(lease.epoch)
        self._moves: list[Place] = []
        self.written = 0
        self.damaged: list[str] = []

    def repack(self, sources: Sequence[PackUse]) -> None:
        """Move all chunks out of these packs, except out of packs that turn out to be damaged."""
        reader = open_reader(self._store)  # For bases. It must ask every remote before it calls one bad.
        with closing(reader), ThreadPoolExecutor(self._threads, "repack") as pool:
            for source in sources:
                groups = _groups(self._catalog.chunks.in_pack(source.name))
                try:
                    read = list(pool.map(partial(self._read, reader, source.name), groups))
                except Damaged:
                    self.damaged.append(source.name)
                    continue
                for chunk, payload in (each for group in read for each in group):
                    self._add(source.name, chunk, payload)
        self._flush()

    def _read(self, reader: ChunkReader, pack: str, chunks: list[Chunk]) -> list[tuple[Chunk, Buffer]]:
        payloads: dict[bytes, Buffer] = {}
        for span in coalesce(Place(pack, chunk) for chunk in chunks):
            found = self._repository.read_payloads(pack, span.chunks)
            payloads |= {hash: bytes(view) for hash, view in found.items()}  # A view would keep the gaps too.
        bases = dict(reader.fetch(list({chunk.base for chunk in chunks if chunk.base})))
        for chunk in chunks:
            base = bases[chunk.base] if chunk.base else None
            if isinstance(base, CkptfsError):
                raise base
            if verified(chunk, payloads.setdefault(chunk.hash, b""), base) is None:
                raise Damaged(f"The chunk {chunk.hash.hex()[:16]} is damaged.")
        return [(chunk, payloads[chunk.hash]) for chunk in chunks]

    def _add(self, source: str, chunk: Chunk, payload: Buffer) -> None:
        self._pack.add(chunk, payload)
        self._moves.append(Place(source, self._pack.chunks[-1]))
        if self._pack.size >= PACK_BYTES or len(self._moves) >= PACK_CHUNKS:
            self._flush()

    def _flush(self) -> None:
        if not self._moves:
            return
        pack = self._pack
        pack.seal()
        self._catalog.chunks.begin_pack(pack.name, pack.size)
        self._repository.write_pack(pack)
        self._catalog.chunks.commit_moves(pack.name, self._moves)
        self.written += pack.size
        self._pack, self._moves = PackBuilder(self._epoch), []


def _groups(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    group: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if group and size + chunk.size > GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(chunk)
        size += chunk.size
    if group:
        yield group
