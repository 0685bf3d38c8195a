"""What `show --tensors` says. NaNs were counted on the way to the remote, so no large tensor is read."""

import math
import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from ckptfs.formats import Tensor, find_tensors
from ckptfs.formats.chunker import SMALL_TENSOR
from ckptfs.formats.shapes import DCP_INDEX, Shaped, shapes_in
from ckptfs.model import Version, join, show, split, within
from ckptfs.progress import Notify
from ckptfs.repository.chunks import overlapping
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_accel import count_nans
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.layouts.contents import holds_tensors, may_be_state

_NO_NANS = re.compile(r"bool|u?int\d+")
_COUNTED = {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"}


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """One tensor of a checkpoint."""

    file: str
    """The file that lists it, as a path below the checkpoint."""
    name: str
    dtype: str
    """As PyTorch names it, such as bfloat16."""
    shape: tuple[int, ...]
    nans: int | None
    """None if they have not been counted."""


def tensors_of(store: Store, path: bytes, tell: Notify) -> list[TensorInfo]:
    """List the tensors of the checkpoint at `path`, or of that part of a checkpoint."""
    generation, found, unread = reports.generation_at(store, path), list[TensorInfo](), list[bytes]()
    files = {name: store.catalog.versions[number] for name, number in sorted(generation.versions().items())}
    indexed = {split(name)[0] for name in files if DCP_INDEX.fullmatch(os.fsdecode(split(name)[1]))}
    with Contents(store) as contents:
        counts = _Counts(store, contents, files)
        for name, version in files.items():
            own = name or split(generation.path)[1]
            is_shard = name.endswith(b".distcp") and split(name)[0] in indexed
            if (
                is_shard
                or not within(join(generation.path, name), path)
                or not may_be_state(os.fsdecode(own))
            ):
                continue
            shapes = shapes_in(os.fsdecode(split(own)[1]), partial(contents.read, version.id), version.size)
            unread += [own] * (shapes is None and holds_tensors(os.fsdecode(own), version.size))
            found += [
                TensorInfo(
                    file=os.fsdecode(own), name=t.name, dtype=t.dtype, shape=t.shape, nans=counts.of(name, t)
                )
                for t in shapes or ()
            ]
    if unread:
        others = f" and {len(unread) - 1} more files" if unread[1:] else ""
        tell(f"The tensors of {show(unread[0])}{others} are not listed: the format is not one that is read.")
    return found


class _Counts:
    def __init__(self, store: Store, contents: Contents, files: dict[bytes, Version]) -> None:
        self._chunks, self._contents, self._files = store.catalog.chunks, contents, files
        self._storages = cache(lambda version: list(self._count_storages(version)))

    def of(self, file: bytes, tensor: Shaped) -> int | None:
        if _NO_NANS.fullmatch(tensor.dtype) or not (elements := math.prod(tensor.shape)):
            return 0
        if tensor.dtype not in _COUNTED or not tensor.spans or elements == 1:  # A lone number is a metric.
            return None
        total = 0
        for start, end, other in tensor.spans:
            version = self._files.get(join(split(file)[0], os.fsencode(other)) if other else file)
            if version is None or not version.stored:
                return None
            if version.nans:
                storages = self._storages(version)
                inside = storages[bisect_left(storages, (start,)) : bisect_left(storages, (end,))]
                if not inside:
                    return None
                total += sum(nans for _, nans in inside)
        return None if total and tensor.is_view else total

    def _count_storages(self, version: Version) -> Iterator[tuple[int, int]]:
        """Yield the offset and the NaNs of each tensor's bytes. Small ones share chunks, and are read."""
        read = partial(self._contents.read, version.id)
        extents = self._chunks.extents(version.id)

        def count(tensor: Tensor) -> int:
            if not tensor.dtype.is_float:
                return 0
            if tensor.size < SMALL_TENSOR:
                return count_nans(read(tensor.offset, tensor.size), tensor.dtype)
            hashes = [extents[position].hash for position in overlapping(extents, tensor.offset, tensor.size)]
            places = self._chunks.locate(hashes)
            return sum(places[hash].chunk.nans for hash in hashes if hash in places)

        return ((tensor.offset, count(tensor)) for tensor in find_tensors(read, version.size))
