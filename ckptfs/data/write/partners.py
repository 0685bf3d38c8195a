"""Pair masters with copies where their chunks' own keys cannot: in flat buffers, and with copies in fp16.

Whichever of the two is packed later is cut to fit the chunks of the earlier, and each of its pieces names the
part that it rests on. Within one call the copies are the earlier.
"""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from ckptfs.data.write.matches import Array, Match, Stretch, find_matches
from ckptfs.data.write.sketches import sampled_elements, twin_of
from ckptfs.data.write.sources import Partner, Source, StreamedPath
from ckptfs.formats import Piece, Tensor
from ckptfs.formats.chunker import ELEMENTS, SMALL_TENSOR
from ckptfs_accel import DType
from ckptfs_accel.hints import TWIN_ELEMENTS

COPIES = (DType.BF16, DType.F16)
NEAR_FILES = 64
"""A partner is sought among so many files on either side, in the order of packing."""
REMEMBERED_TENSORS = 100_000

Paired = tuple[Piece, Partner | None]


class _File(NamedTuple):
    store: Path
    path: bytes
    are_masters: bool
    arrays: list[Array]


class _Fit(NamedTuple):
    first: int
    elements: int
    other: Stretch


class _Recent:
    """The tensors that this process has lately packed on their own, oldest first. Thread-safe."""

    def __init__(self) -> None:
        self.files: list[_File] = []
        self._lock = threading.Lock()

    def add(self, file: _File) -> None:
        with self._lock:
            files = [*(each for each in self.files if each[:3] != file[:3]), file][-2 * NEAR_FILES :]
            while sum(len(each.arrays) for each in files) > REMEMBERED_TENSORS:
                del files[0]
            self.files = files


_RECENT = _Recent()


class Partners:
    """Serves one call of the packer, which passes it every file's copies before any file's masters."""

    def __init__(self, store: Path) -> None:
        earlier = [file for file in _RECENT.files if file.store == store]
        self._store = store
        self._masters = [file for file in reversed(earlier) if file.are_masters]
        self._copies = [file for file in earlier if not file.are_masters]
        self._places: dict[int, int] = {}  # by version: how many files of copies there were, with its own

    def with_masters(
        self, source: Source, tensors: Sequence[Tensor], cut: Iterable[Piece]
    ) -> Iterator[Paired]:
        """Fit a file's copies to masters that were packed before this call."""
        copies, fits = _arrays(source, tensors, COPIES), defaultdict[Array, list[_Fit]](list)
        related = [file.arrays for file in self._masters if copies and is_one_save(file.path, source.path)]
        with closing(_Files()) as files:
            for master, copy, elements in find_matches(files.read, related, copies):
                fits[copy.array].append(_Fit(copy.first, elements, master))
        if own := self._remember(source, False, [copy for copy in copies if copy not in fits]):
            self._copies.append(own)
        if any(tensor.dtype == DType.F32 for tensor in tensors):
            self._places[source.version] = len(self._copies)
        return _fitted(cut, fits)

    def with_copies(
        self, source: Source, tensors: Sequence[Tensor], cut: Iterable[Piece]
    ) -> Iterator[Paired]:
        """Fit a file's masters to the copies that have been packed."""
        if source.rewrite:
            return _fitted(cut, _fits_of_masters(source.rewrite.matches))
        masters = _arrays(source, tensors, [DType.F32])
        place = self._places.pop(source.version, 0)
        near = range(max(0, place - NEAR_FILES), min(place + NEAR_FILES, len(self._copies)) if masters else 0)
        ordered = (self._copies[at] for at in sorted(near, key=lambda at: abs(at - place + 0.75)))
        copies = [copy for file in ordered if is_one_save(file.path, source.path) for copy in file.arrays]
        with closing(_Files()) as files:
            fits = _fits_of_masters(find_matches(files.read, [masters], copies))
        self._remember(source, True, [master for master in masters if master not in fits])
        return _fitted(cut, fits)

    def _remember(self, source: Source, are_masters: bool, arrays: list[Array]) -> _File | None:
        if not arrays:
            return None
        _RECENT.add(file := _File(self._store, source.path, are_masters, arrays))
        return file


def is_one_save(path: bytes, other: bytes) -> bool:
    """Say whether two files may be of one save. They are not if their directories differ by a number."""
    for ours, theirs in zip(path.split(b"/")[:-1], other.split(b"/")[:-1], strict=False):
        if ours != theirs:
            ours, theirs = (re.sub(rb"(rank|process)[_-]?\d+", b"", name) for name in (ours, theirs))
            return not (re.search(rb"\d", ours) and re.search(rb"\d", theirs))
    return True


def _arrays(source: Source, tensors: Iterable[Tensor], dtypes: Sequence[DType]) -> list[Array]:
    return [
        Array(source.file, tensor)
        for tensor in tensors
        if tensor.dtype in dtypes and tensor.size >= SMALL_TENSOR and not tensor.unpacked
    ]


def _fits_of_masters(matches: Iterable[Match]) -> dict[Array, list[_Fit]]:
    fits = defaultdict[Array, list[_Fit]](list)
    for master, copy, elements in matches:
        fits[master.array].append(_Fit(master.first, elements, copy))
    return fits


def _fitted(cut: Iterable[Piece], fits: dict[Array, list[_Fit]]) -> Iterator[Paired]:
    by_name: dict[str | None, Array] = {array.tensor.name: array for array in fits}
    with closing(_Files()) as files:
        for name, group in groupby(cut, key=lambda piece: piece.tensor):
            if array := by_name.get(name):
                pieces = list(group)
                if sum(piece.size for piece in pieces) == array.tensor.size:  # It has no holes.
                    yield from _cut_again(files, array, fits[array])
                    continue
                group = iter(pieces)
            yield from ((piece, None) for piece in group)


def _cut_again(files: "_Files", array: Array, fits: list[_Fit]) -> Iterator[Paired]:
    """Cut what is matched where its partner's chunks end, and the rest where its own would."""
    name, dtype, offset, *_ = array.tensor

    def piece(first: int, end: int) -> Piece:
        identity = (f"{name}#part", first) if first % ELEMENTS else (name, first // ELEMENTS)
        return Piece(offset + first * dtype.width, (end - first) * dtype.width, dtype, *identity)

    done = 0
    for first, elements, (other, other_first) in sorted(fits, key=lambda fit: fit.first):
        shift, start, end = other_first - first, max(first, done), first + elements
        if start < end:
            yield from ((piece(*span), None) for span in _spans(done, start))
            for at, stop in _spans(start + shift, end + shift):
                yield piece(at - shift, stop - shift), _partner(files, other, at, stop - at, dtype)
            done = end
    yield from ((piece(*span), None) for span in _spans(done, array.count))


def _spans(first: int, end: int) -> Iterable[tuple[int, int]]:
    """Split a range of a tensor's elements where its chunks end."""
    return pairwise(
        [first, *range(first - first % ELEMENTS + ELEMENTS, end, ELEMENTS), end] if first < end else []
    )


def _partner(files: "_Files", other: Array, first: int, elements: int, own: DType) -> Partner | None:
    """Name the chunk that holds these elements. A whole one with a bf16 copy has the piece's own key."""
    dtype, start = other.tensor.dtype, first - first % ELEMENTS
    count, copy = min(ELEMENTS, other.count - start), dtype if own == DType.F32 else own
    if elements == count and copy == DType.BF16:
        return None
    sample = b"".join(other.take(files.read, start + at, 1) for at in sampled_elements(count, TWIN_ELEMENTS))
    key = twin_of(sample, dtype, count * dtype.width)
    return None if key is None else Partner(key, count * dtype.width, copy, first - start)


class _Files:
    """Reads files that may be gone, with few of them open at a time."""

    def __init__(self) -> None:
        self._open: dict[Path, int] = {}

    def read(self, file: Path, offset: int, length: int) -> bytes:
        if isinstance(file, StreamedPath):
            return file.read(offset, length)
        with suppress(OSError):
            if (fd := self._open.get(file)) is None:
                if len(self._open) >= 4:
                    self.close()
                fd = self._open[file] = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
            return os.pread(fd, length, offset)
        return b""

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
