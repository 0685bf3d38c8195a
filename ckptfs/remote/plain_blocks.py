"""Serves the many small reads of packing from few large requests, for objects that are read in turn."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ckptfs.remote.base import ObjectInfo
from ckptfs.remote.plain import Plain

BLOCK_BYTES = 4 << 20
PROBE_BYTES = 64 << 10
"""A read of up to this size may be for a header, far from what is read next. It fetches no more than that."""
_FEWEST_BLOCKS = 12


class _Range(NamedTuple):
    key: str
    offset: int
    size: int


class Blocks:
    """Reads objects ahead, into the next ones too, and holds about `memory` bytes. Thread-safe."""

    def __init__(self, plain: Plain, objects: Sequence[ObjectInfo], memory: int) -> None:
        self._plain, self._room = plain, max(memory, _FEWEST_BLOCKS * BLOCK_BYTES)
        self._blocks = [block for each in objects for block in _cover(each, 0, each.size, BLOCK_BYTES)]
        self._positions = {block: position for position, block in enumerate(self._blocks)}
        self._held, self._size = OrderedDict[_Range, Future[bytes]](), 0
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(plain.downloads.most, "import")

    def read(self, source: ObjectInfo, offset: int, size: int) -> bytes:
        if (size := min(size, source.size - offset)) <= 0:
            return b""
        with self._lock:
            wanted = _cover(source, offset, size, BLOCK_BYTES)
            is_probe = size <= PROBE_BYTES and source.size > BLOCK_BYTES
            if is_probe and not all(block in self._held for block in wanted):
                wanted = _cover(source, offset, size, PROBE_BYTES)
            futures = list(map(self._fetch, wanted))
            if not is_probe:
                start = self._positions[wanted[-1]] + 1
                count = min(self._plain.downloads.limit, self._room // (3 * BLOCK_BYTES))
                for block in self._blocks[start : start + count]:
                    self._fetch(block)
        return b"".join(
            memoryview(future.result())[max(0, offset - part.offset) : offset + size - part.offset]
            for part, future in zip(wanted, futures, strict=True)
        )

    def _fetch(self, part: _Range) -> Future[bytes]:
        if part not in self._held:
            self._held[part], self._size = self._pool.submit(self._plain.read, *part), self._size + part.size
        self._held.move_to_end(part)
        while self._size > self._room:
            self._size -= self._held.popitem(last=False)[0].size
        return self._held[part]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _cover(source: ObjectInfo, offset: int, size: int, unit: int) -> list[_Range]:
    starts = range(offset - offset % unit, offset + size, unit)
    return [_Range(source.key, start, min(unit, source.size - start)) for start in starts]
