"""Estimate what rounding frees in the remote, from a few samples of each file."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.garbage import Garbage
from ckptfs_accel import Job, open_backend
from ckptfs_lifecycle.retention.rounding.edits import Edited
from ckptfs_lifecycle.retention.rounding.roles import Role
from ckptfs_lifecycle.retention.rounding.rounder import File

_SAMPLES = 16
_SAMPLE_BYTES = 256 << 10
_GOLDEN = 0.6180339887
"""Its multiples are spread evenly, and do not fall in step with two moments that take turns."""


class Saving:
    def __init__(self, catalog: Catalog) -> None:
        self._garbage = Garbage(catalog)
        self._versions, self._chunks, self._added = set[int](), set[bytes](), 0.0

    def add(self, files: Iterable[File]) -> None:
        for file in files:
            self._versions.add(file.version)
            self._chunks |= file.chunks()
            self._added += _size_of_moments(file)  # A master that equals its copy takes next to nothing.

    def total(self) -> int:
        return max(0, self._garbage.freed_by_replacing(self._chunks, self._versions) - int(self._added))


def _size_of_moments(file: File) -> float:
    if not (edits := file.edits(Role.MOMENT)):
        return 0
    ends, edited, jobs = list(accumulate(edit.size for edit in edits)), Edited(file.exact, edits), []
    for at in sorted(int(number * _GOLDEN % 1 * ends[-1]) for number in range(1, _SAMPLES + 1)):
        edit = edits[index := bisect_right(ends, at)]
        size = min(_SAMPLE_BYTES, edit.size)
        start = max(edit.offset, edit.end - size - (ends[index] - at) // _SAMPLE_BYTES * _SAMPLE_BYTES)
        jobs.append(Job(edited.read(start, size), edit.dtype))
    encoded = open_backend("cpu").begin(0).encode(jobs)
    ratios = [len(each.payload) / len(job.data) for job, each in zip(jobs, encoded, strict=True)]
    return ends[-1] * sum(ratios) / len(ratios)
