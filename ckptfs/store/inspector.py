"""Checks one copy of a pack, chunk by chunk. It changes nothing in the catalog."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ckptfs.catalog.lazy_index import LazyIndex
from ckptfs.catalog.repairs import Repairs
from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.read.spans import groups
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.remote import Buffer, NotFound
from ckptfs.repository.chunks import Chunk, Extent
from ckptfs.repository.codecs import verified
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import pack_streams
from ckptfs.store.store import Store
from ckptfs_accel import digest

T = TypeVar("T")


class PackCopy(NamedTuple):
    """What one remote has under a pack's key."""

    data: bytes
    payloads: dict[bytes, Buffer]
    framed: bool
    """It has the right size, and its header and index are sound."""
    failed: frozenset[bytes]
    """The chunks whose payloads are wrong or absent."""
    proven: frozenset[bytes]
    """The chunks that decode to their hashes. A chunk whose base is lost is in neither set."""
    fault: str | None


class _Unmarked(LazyIndex):
    def mark_bad(self, hash: bytes, pack: str | None = None) -> None:
        """Do nothing. The inspector's caller knows whether this catalog may record damage."""


class Inspector:
    """Checks packs and reads chunks for verify and replicas. Thread-safe.

    It takes bases from hot files where it can, else from any of the remotes.
    """

    def __init__(self, store: Store, repositories: Sequence[Repository]) -> None:
        self._store = store
        self._repairs = Repairs(store.catalog)
        self._reader = ChunkReader(_Unmarked(store.catalog), repositories, store.settings.threads)

    def close(self) -> None:
        self._reader.close()

    def map(self, work: Callable[[str], T], packs: Iterable[str], sizes: Iterable[int]) -> Iterator[T]:
        """Yield the result of `work` on each pack, with as many under way as the link and memory allow."""
        return self._reader.window.map(work, packs, pack_streams(self._store, sizes))

    def from_hot(self, hash: bytes) -> bytes | None:
        for hot, offset, size in self._repairs.hot_copies(hash):
            with suppress(OSError), self._store.hot_files.path(hot).open("rb", buffering=0) as file:
                if digest(data := os.pread(file.fileno(), size, offset)) == hash:
                    return data
        return None

    def contents(self, extents: Sequence[Extent]) -> Iterator[tuple[Extent, Buffer | None]]:
        """Yield each extent with its bytes, or with None if no good copy is left."""
        for run in groups(extents):
            found = self._fetch({extents[position].hash for position in run})
            yield from ((extents[position], found.get(extents[position].hash)) for position in run)

    def _fetch(self, hashes: set[bytes]) -> dict[bytes, Buffer]:
        found: dict[bytes, Buffer] = {hash: hot for hash in hashes if (hot := self.from_hot(hash))}
        for hash, data in self._reader.fetch(sorted(hashes - found.keys())):
            if not isinstance(data, CkptfsError):
                found[hash] = data
            elif not isinstance(data, Damaged):
                raise data
            elif (rebuilt := self._over_hot_base(hash)) is not None:
                found[hash] = rebuilt
        return found

    def _over_hot_base(self, hash: bytes, links: int = 2) -> Buffer | None:
        """Decode a chunk whose base is good only in a hot file, where the reader does not look."""
        place = self._store.catalog.chunks.locate([hash]).get(hash)
        if not (links and place and (chunk := place.chunk).base):
            return None
        assert chunk.base
        base = self.from_hot(chunk.base) or self._over_hot_base(chunk.base, links - 1)
        for repository in self._reader.repositories if base is not None else ():
            with suppress(Damaged):
                payload = repository.read_payloads(place.pack, [chunk])[hash]
                if (data := verified(chunk, payload, base)) is not None:
                    return data
        return None

    def inspect(
        self, repository: Repository, name: str, size: int | None, known: Sequence[Chunk]
    ) -> PackCopy:
        """Read a pack whole. Check the chunks that the catalog places in it, and all that its index lists."""
        data, fault, listed = b"", None, list[Chunk]()
        try:
            data = repository.read_pack(name, size or 0)
            listed = repository.pack_index(name, data)
        except NotFound:
            fault = "is missing"
        except Damaged:
            fault = "has a damaged index"
        if fault != "is missing" and size not in (None, len(data)):
            fault = f"has {len(data)} bytes instead of {size}"
        chunks = list({chunk.hash: chunk for chunk in (*listed, *known)}.values())
        payloads = repository.split_pack(name, data, chunks)
        failed, proven = self._check_payloads(chunks, payloads)
        count = f"has {len(failed)} damaged chunk{'s' * (len(failed) > 1)}" if failed else None
        return PackCopy(data, payloads, fault is None, frozenset(failed), frozenset(proven), fault or count)

    def _check_payloads(
        self, chunks: list[Chunk], payloads: dict[bytes, Buffer]
    ) -> tuple[set[bytes], set[bytes]]:
        proven: set[bytes] = set()
        failed = {chunk.hash for chunk in chunks if len(payloads[chunk.hash]) < chunk.length}
        chunks = [chunk for chunk in chunks if chunk.hash not in failed]
        for run in groups([Extent(0, chunk.size, chunk.hash) for chunk in chunks]):
            batch = chunks[run.start : run.stop]
            bases = self._fetch({chunk.base for chunk in batch if chunk.base})
            for chunk in batch:
                payload = payloads[chunk.hash]
                base = bases.get(chunk.base or b"")
                if base is not None or not chunk.base:
                    with self._reader.cpu:
                        (failed if verified(chunk, payload, base) is None else proven).add(chunk.hash)
        return failed, proven
