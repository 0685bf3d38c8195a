"""Decide what a new chunk may rest on, and get that chunk's bytes."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.read.local_copies import read_copy
from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.write.sketches import SKETCH_BYTES, delta_limit, nearest
from ckptfs.data.write.sources import Item
from ckptfs.errors import Cancelled, CkptfsError
from ckptfs.repository.chunks import Chunk, Copy
from ckptfs.repository.codecs import may_use_base
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs_accel import Buffer, Codec, DType

CANDIDATES = 256  # keyframes of one slot, from every rank and run
# A sketch's estimate is rough. By this much it may miss the limit and the keyframe still be tried.
LOCAL_SLACK = 0.25
REMOTE_SLACK = 0.02


class Base(NamedTuple):
    chunk: Chunk
    codec: int  # of the chunk that would rest on it
    copies: list[Copy]
    limit: float = 1.0  # a delta pays under this share of the standalone size

    @property
    def is_cold(self) -> bool:
        """Whether it is worth reading, and only the remote has it."""
        return bool(self.limit) and not self.copies


class Bases:
    """The catalog's chunks, together with those of this call that are not in it yet. For one thread."""

    def __init__(self, index: PackingIndex) -> None:
        self._index = index
        self._met: dict[bytes, Copy] = {}
        self._fresh: dict[bytes, Chunk] = {}
        self._fresh_by_key: dict[int | bytes, list[Chunk]] = {}  # by slot, twin key and base, newest first

    def is_new(self, item: Item) -> bool:
        """Say whether this item must be stored. It is then not new a second time."""
        if item.hash in self._met:
            return False
        self._met[item.hash] = (item.task.source.file, item.piece.offset)
        return self._index.good(item.hash) is None

    def encoded(self, chunk: Chunk) -> None:
        self._fresh[chunk.hash] = chunk
        for key in _keys(chunk):
            self._fresh_by_key.setdefault(key, []).insert(0, chunk)

    def committed(self, chunk: Chunk) -> None:
        fresh = self._fresh.pop(chunk.hash)
        for key in _keys(chunk):
            self._fresh_by_key[key].remove(fresh)
            if not self._fresh_by_key[key]:
                del self._fresh_by_key[key]

    def choose(self, item: Item) -> Base | None:
        if item.slot is None or self._index.is_known(item.hash):
            return None  # A chunk that is stored again stands alone, since others may rest on it.
        return self._twin(item) or self._keyframe(item, item.slot)

    def _twin(self, item: Item) -> Base | None:
        if item.twin is None:
            return None
        master = item.piece.dtype == DType.F32
        codec, size = (Codec.PAIR, item.piece.size // 2) if master else (ROUNDED, item.piece.size * 2)
        for chunk in (*self._fresh_by_key.get(item.twin, ()), *self._index.twins(item.twin, size)):
            if chunk.size == size and may_use_base(codec, chunk):
                return Base(chunk, codec, self._copies(chunk.hash))
        return None

    def _keyframe(self, item: Item, slot: int) -> Base | None:
        fresh = [(chunk.hash, chunk.sketch) for chunk in self._fresh_by_key.get(slot, ())]
        known = (*fresh, *self._index.sketches(slot, CANDIDATES))
        candidates = [(hash, sketch) for hash, sketch in known if sketch and len(sketch) == SKETCH_BYTES]
        if not candidates or not item.sketch:
            return None
        chosen, bits = nearest(item.sketch, [sketch for _, sketch in candidates], item.piece.dtype)
        hash = candidates[chosen][0]
        chunk = self._fresh.get(hash) or self._index.good(hash)
        if chunk is None or chunk.size != item.piece.size or not may_use_base(Codec.DELTA, chunk):
            return None
        deltas = self._index.dependants(hash) + [
            each.length for each in self._fresh_by_key.get(hash, ()) if each.codec == Codec.DELTA
        ]
        limit = delta_limit(chunk.length, deltas)
        expected = bits / 8 * chunk.size / item.piece.dtype.width / max(chunk.length, 1)
        copies = self._copies(hash) if expected < limit + LOCAL_SLACK else []
        # Not worth reading is a limit of nothing. The keyframe is still named, so that it gets retired.
        return Base(chunk, Codec.DELTA, copies, limit if copies or expected < limit + REMOTE_SLACK else 0)

    def _copies(self, hash: bytes) -> list[Copy]:
        met = [self._met[hash]] if hash in self._met else []
        return met + self._index.local_copies([hash]).get(hash, [])


def load(bases: Iterable[Base], reader: ChunkReader) -> dict[bytes, Buffer]:
    """The bytes of these bases by hash, from local files where possible. Unreadable ones are left out."""
    found: dict[bytes, Buffer] = {}
    cold = []
    for chunk, copies in {
        base.chunk.hash: (base.chunk, base.copies) for base in bases if base.limit
    }.values():
        if data := read_copy(chunk, copies):
            found[chunk.hash] = data
        else:
            cold.append(chunk.hash)
    for hash, fetched in reader.fetch(cold) if cold else ():
        if not isinstance(fetched, CkptfsError):
            found[hash] = fetched
        elif isinstance(fetched, Cancelled):
            raise fetched
    return found


def _keys(chunk: Chunk) -> set[int | bytes]:
    return {key for key in (chunk.slot, chunk.twin, chunk.base) if key is not None}
