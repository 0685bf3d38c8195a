"""Decide what a new chunk may rest on, and get that chunk's bytes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.read.local_copies import read_copy
from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.write.sketches import SKETCH_BYTES, delta_limit, nearest
from ckptfs.data.write.sources import Item, StreamedPath
from ckptfs.errors import Cancelled, CkptfsError
from ckptfs.repository.chunks import Chunk, Copy
from ckptfs.repository.codecs import DELTAS, may_use_base
from ckptfs.repository.codecs.frames import FRAMES_DELTA
from ckptfs.repository.codecs.parts import PAIR_PART, ROUNDED_PART
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs_accel import Buffer, Codec, DType, digest

CANDIDATES = 256  # keyframes of one slot, from every rank and run
# A sketch's estimate is rough. By this much it may miss the limit and the keyframe still be tried.
LOCAL_SLACK = 0.25
REMOTE_SLACK = 0.02


class Base(NamedTuple):
    chunk: Chunk
    codec: int  # of the chunk that would rest on it
    copies: list[Copy]
    limit: float = 1.0  # a delta pays under this share of the standalone size
    otherwise: "Base | None" = None  # the keyframe of a copy, in case this is not exactly its master

    @property
    def is_cold(self) -> bool:
        """Whether it is worth reading, and only the remote has it."""
        return any(base.limit and not base.copies for base in self.choices)

    @property
    def choices(self) -> list["Base"]:
        return [self, self.otherwise] if self.otherwise else [self]


class Bases:
    """The catalog's chunks, together with those of this call that are not in it yet. For one thread."""

    def __init__(self, index: PackingIndex) -> None:
        self._index = index
        self._has_whole_index = False
        self._met: dict[bytes, Copy] = {}
        self._fresh: dict[bytes, Chunk] = {}
        self._fresh_by_key: dict[int | bytes, list[Chunk]] = {}  # by slot, twin key and base, newest first

    def plan(self, items: Sequence[Item]) -> list[tuple[Item, Base | None]]:
        """Return a batch's items that must be stored, each with its base. Each lookup is for them all."""
        with self._index.db.read():
            new = self._new(items)
            self._has_whole_index = self._has_whole_index or self._index.parts.is_whole()
            if not self._has_whole_index:  # Any of them may be stored already, with others resting on it.
                return [(item, None) for item in new]
            tensors = {item.hash: item for item in new if item.slot is not None}
            for hash in self._index.known_among(tensors):
                del tensors[hash]  # A chunk that is stored again stands alone, since others may rest on it.
            bases = self._twins(list(tensors.values()))
            paired = {hash for hash, base in bases.items() if base.codec in (Codec.PAIR, PAIR_PART)}
            for hash, base in self._keyframes([tensors[h] for h in tensors if h not in paired]).items():
                bases[hash] = bases[hash]._replace(otherwise=base) if hash in bases else base
        return [(item, bases.get(item.hash)) for item in new]

    def _new(self, items: Sequence[Item]) -> list[Item]:
        """Return the items that neither the catalog nor an earlier item has."""
        unmet = {}
        for item in items:
            if item.hash not in self._met:
                self._met[item.hash], unmet[item.hash] = (item.task.source.file, item.piece.offset), item
        stored = self._index.good_among(unmet)
        return [item for hash, item in unmet.items() if hash not in stored]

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

    def _twins(self, items: Sequence[Item]) -> dict[bytes, Base]:
        wanted = {}
        for item in items:
            codecs = (Codec.PAIR, PAIR_PART) if item.piece.dtype == DType.F32 else (ROUNDED, ROUNDED_PART)
            if key := item.wanted_twin:
                wanted[item.hash] = codecs[item.partner is not None], key
        stored, found = self._index.twins([key for _, key in wanted.values()]), {}
        for hash, (codec, (twin, size)) in wanted.items():
            for chunk in (*self._fresh_by_key.get(twin, ()), *stored[twin, size]):
                if chunk.size == size and may_use_base(codec, chunk):
                    found[hash] = chunk, codec
                    break
        copies = self._copies({chunk.hash for chunk, _ in found.values()})
        return {hash: Base(chunk, codec, copies[chunk.hash]) for hash, (chunk, codec) in found.items()}

    def _nearest(self, items: Sequence[Item]) -> Iterator[tuple[Item, bytes, float]]:
        """Yield each item that has a keyframe, with its hash and a delta's likely bits an element."""
        by_slot = {item.slot: item for item in items if item.slot is not None}  # A batch has a slot once.
        for slot, stored in self._index.sketches(list(by_slot), CANDIDATES).items():
            item, fresh = by_slot[slot], [(c.hash, c.sketch) for c in self._fresh_by_key.get(slot, ())]
            known = [(hash, each) for hash, each in (*fresh, *stored) if each and len(each) >= SKETCH_BYTES]
            if known and item.sketch:
                samples = [sketch[:SKETCH_BYTES] for _, sketch in known]
                chosen, bits = nearest(item.sketch[:SKETCH_BYTES], samples, item.piece.sampled_as)
                yield item, known[chosen][0], bits

    def _keyframes(self, items: Sequence[Item]) -> dict[bytes, Base]:
        chosen, found = list(self._nearest(items)), {}
        hashes = {hash for _, hash, _ in chosen}
        stored = self._index.good_among(hashes - self._fresh.keys())
        dependants, all_copies = self._index.dependants(hashes), self._copies(hashes)
        for item, hash, bits in chosen:
            chunk = self._fresh.get(hash) or stored.get(hash)
            piece, codec = item.piece, FRAMES_DELTA if item.piece.run else Codec.DELTA
            if chunk is None or not (piece.run or chunk.size == piece.size) or not may_use_base(codec, chunk):
                continue
            fresh = [each.length for each in self._fresh_by_key.get(hash, ()) if each.codec in DELTAS]
            limit = delta_limit(chunk.length, dependants[hash] + fresh)
            expected = bits / 8 * piece.content / piece.sampled_as.width / max(chunk.length, 1)
            copies = all_copies[hash] if expected < limit + LOCAL_SLACK else []
            # Not worth reading is a limit of nothing. The keyframe is still named, so that it gets retired.
            worth = copies or expected < limit + REMOTE_SLACK
            found[item.hash] = Base(chunk, codec, copies, limit if worth else 0)
        return found

    def _copies(self, hashes: Collection[bytes]) -> dict[bytes, list[Copy]]:
        hot = self._index.local_copies(hashes)
        return {hash: ([self._met[hash]] if hash in self._met else []) + hot.get(hash, []) for hash in hashes}


def load(bases: Iterable[Base], reader: ChunkReader) -> dict[bytes, Buffer]:
    """The bytes of these bases by hash, from local files where possible. Unreadable ones are left out."""
    found: dict[bytes, Buffer] = {}
    cold = []
    for chunk, copies in {
        base.chunk.hash: (base.chunk, base.copies) for base in bases if base.limit
    }.values():
        if data := read_copy(chunk, copies) or _read_streamed(chunk, copies):
            found[chunk.hash] = data
        else:
            cold.append(chunk.hash)
    for hash, fetched in reader.fetch(cold) if cold else ():
        if not isinstance(fetched, CkptfsError):
            found[hash] = fetched
        elif isinstance(fetched, Cancelled):
            raise fetched
    return found


def _read_streamed(chunk: Chunk, copies: Iterable[Copy]) -> bytes | None:
    """Read a base from the object that is being imported, since its pack may not be uploaded yet."""
    found = (file.read(offset, chunk.size) for file, offset in copies if isinstance(file, StreamedPath))
    return next((data for data in found if digest(data) == chunk.hash), None)


def _keys(chunk: Chunk) -> set[int | bytes]:
    return {key for key in (chunk.slot, chunk.twin, chunk.base) if key is not None}
