"""Copies live chunks out of packs that are partly dead.

Each chunk is decoded and hashed on the way. Copying a corrupt one would spread it to the replicas, which
delete their good copies of the old pack.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

from ckptfs.catalog.garbage import Garbage, PackUse
from ckptfs.catalog.locks import Lock
from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.read.spans import coalesce
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.remote import Buffer
from ckptfs.repository.chunks import Chunk, Place
from ckptfs.repository.codecs import verified
from ckptfs.repository.lease import Lease
from ckptfs.repository.packs import PackBuilder
from ckptfs.store.remotes import open_reader, pack_streams
from ckptfs.store.store import Store
from ckptfs_accel import Job, guess_dtype, open_backend
from ckptfs_lifecycle.retention.gc import plan

PACK_BYTES = 16 << 20
PACK_CHUNKS = 512  # Bounds the transaction that commits a pack.
GROUP_BYTES = 8 << 20  # Decoded bytes that one stream holds.

_NewPack = tuple[PackBuilder, list[Place]]


class Repacker:
    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._catalog = store.catalog
        self._repository, self._epoch = lease.repository, lease.epoch
        self.written = 0
        self.damaged: list[str] = []

    def repack(self, sources: Sequence[PackUse]) -> None:
        """Move all chunks out of these packs, except out of packs that turn out to be damaged."""
        repository = self._repository
        streams = max(1, pack_streams(self._store, (source.size for source in sources)) // 2)  # Each way.
        reader = open_reader(self._store)  # For bases. It must ask every remote before it calls one bad.
        with closing(reader):
            read = repository.downloads.map(partial(self._read_pack, reader), sources, streams, held=streams)
            for pack, moves in repository.uploads.map(self._upload, self._packs(read), streams):
                self._catalog.chunks.commit_moves(pack.name, moves)
                self.written += pack.size

    def detach(self, hashes: Sequence[bytes]) -> None:
        """Store these chunks again so that they need no base. One that cannot be read stays as it is."""
        if not hashes:
            return
        places, garbage = self._catalog.chunks.loaded_places(hashes), Garbage(self._catalog)
        with self._catalog.lock(Lock.PACKING, shared=True), closing(open_reader(self._store)) as reader:
            groups = _groups([places[hash].chunk for hash in hashes if hash in places])
            alone = (each for group in groups for each in _without_bases(reader, group))
            new = self._packs((places[chunk.hash].pack, [(chunk, payload)]) for chunk, payload in alone)
            for pack, moves in map(self._upload, new):
                with self._catalog.write():
                    self._catalog.chunks.commit_detached(pack.name, moves)
                    for source in {move.pack for move in moves}:
                        garbage.condemn(
                            [source], plan.due_after_move(time.time(), self._store.settings.grace)
                        )
                self.written += pack.size

    def _read_pack(
        self, reader: ChunkReader, source: PackUse
    ) -> tuple[str, list[tuple[Chunk, Buffer]] | None]:
        """Return a pack's name with its live chunks, or with None if it is damaged."""
        chunks = self._catalog.chunks.in_pack(source.name)
        try:
            payloads: dict[bytes, Buffer] = {}
            for span in coalesce(Place(source.name, chunk) for chunk in chunks):
                found = self._repository.read_payloads(source.name, span.chunks)
                payloads |= {hash: bytes(view) for hash, view in found.items()}  # A view keeps the gaps too.
            for group in _groups(chunks):
                _check(reader, group, payloads)
        except Damaged:
            return source.name, None
        return source.name, [(chunk, payloads.get(chunk.hash, b"")) for chunk in chunks]

    def _packs(self, read: Iterable[tuple[str, list[tuple[Chunk, Buffer]] | None]]) -> Iterator[_NewPack]:
        pack, moves = self._repository.new_pack(self._epoch), list[Place]()
        for source, chunks in read:
            if chunks is None:
                self.damaged.append(source)
            for chunk, payload in chunks or ():
                pack.add(chunk, payload)
                moves.append(Place(source, pack.chunks[-1]))
                if pack.size >= PACK_BYTES or len(moves) >= PACK_CHUNKS:
                    yield self._begun(pack), moves
                    pack, moves = self._repository.new_pack(self._epoch), []
        if moves:
            yield self._begun(pack), moves

    def _begun(self, pack: PackBuilder) -> PackBuilder:
        pack.seal()
        self._catalog.chunks.begin_pack(pack.name, pack.size)
        return pack

    def _upload(self, new: _NewPack) -> _NewPack:
        self._repository.write_pack(new[0])
        return new


def _without_bases(reader: ChunkReader, chunks: list[Chunk]) -> Iterator[tuple[Chunk, Buffer]]:
    found = dict(reader.fetch([chunk.hash for chunk in chunks], local=True))
    for old in chunks:
        if isinstance(data := found[old.hash], Damaged):
            continue
        if isinstance(data, CkptfsError):
            raise data
        (encoded,) = open_backend("cpu").begin(0).encode([Job(data, guess_dtype(data))])
        chunk = old._replace(codec=encoded.codec, base=None, length=len(encoded.payload))
        if verified(chunk, encoded.payload, None) is not None:
            yield chunk, encoded.payload


def _check(reader: ChunkReader, chunks: list[Chunk], payloads: dict[bytes, Buffer]) -> None:
    bases = dict(reader.fetch(list({chunk.base for chunk in chunks if chunk.base})))
    for chunk in chunks:
        base = bases[chunk.base] if chunk.base else None
        if isinstance(base, CkptfsError):
            raise base
        with reader.cpu:
            if verified(chunk, payloads.get(chunk.hash, b""), base) is None:
                raise Damaged(f"The chunk {chunk.hash.hex()[:16]} is damaged.")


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
