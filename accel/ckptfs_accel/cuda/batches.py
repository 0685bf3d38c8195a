"""Laying work out for the GPU, and reading the results. Nothing here touches a device.

A batch lives in one arena, at the same offsets on the device and in pinned host memory: first the inputs
and the kernels' task tables, then the outputs. So it takes one copy each way, however many chunks it holds.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ckptfs_accel import _native
from ckptfs_accel.cuda.source import THREADS
from ckptfs_accel.plan import Plan, settle
from ckptfs_accel.types import Buffer, Codec, Encoded, Job

ALIGNMENT = 16
OVERHEAD = 128  # covers the padding and fixed parts of one chunk

NODE = 32
TILE_LEAVES = THREADS
TILE_BYTES = TILE_LEAVES * 1024
HISTOGRAM = 256 * 4
SHARES = 8  # thread blocks for each block of the stream, so that a small batch still fills the GPU

# The structs of the same names in blake3.cu and planes.cu.
TILE = struct.Struct("<5I")
TREE = struct.Struct("<3I")
BLOCK = struct.Struct("<10I")

R = TypeVar("R")


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, int]
    tasks: int  # the offset of its table


@dataclass
class Layout:
    inputs: list[tuple[int, Buffer]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    outputs_at: int = 0  # the outputs are zeroed before the first launch
    end: int = 0

    def reserve(self, size: int) -> int:
        offset = self.end
        self.end += _ceil(size, ALIGNMENT) * ALIGNMENT
        return offset

    def add_input(self, data: Buffer) -> int:
        offset = self.reserve(len(data))
        self.inputs.append((offset, data))
        return offset

    def add_launch(self, kernel: str, table_at: int, tasks: Sequence[bytes], shares: int = 1) -> None:
        if tasks:
            self.inputs.append((table_at, b"".join(tasks)))
            self.launches.append(Launch(kernel, (len(tasks), shares), table_at))


@dataclass(frozen=True)
class Batch(Generic[R]):
    layout: Layout
    results: Callable[[memoryview], list[R]]  # from the arena, of which they keep no view


def group(costs: Sequence[int], target: int) -> list[range]:
    """Group neighbours into runs that cost at most `target` each. An item that costs more is alone."""
    groups, start, total = [], 0, 0
    for index, cost in enumerate(costs):
        if index > start and total + cost > target:
            groups.append(range(start, index))
            start, total = index, 0
        total += cost
    return [*groups, range(start, len(costs))] if costs else []


def hash_cost(chunk: Buffer) -> int:
    """Return an upper bound on the bytes of the arena that hashing a chunk takes."""
    return len(chunk) + _tile_count(chunk) * (TILE.size + NODE) + OVERHEAD


def hash_batch(chunks: Sequence[Buffer]) -> Batch[bytes]:
    """Lay out a batch of hashes. One thread block joins a chunk's tiles, so no chunk may be over 64 MiB."""
    layout = Layout()
    places = [layout.add_input(chunk) for chunk in chunks]
    tiles_at = layout.reserve(sum(map(_tile_count, chunks)) * TILE.size)
    trees_at = layout.reserve(len(chunks) * TREE.size)
    layout.outputs_at = layout.end
    tiles, trees, digests = [], [], []
    for chunk, place in zip(chunks, places, strict=True):
        count = _tile_count(chunk)
        nodes = layout.reserve(count * NODE)
        for tile in range(count):
            start = tile * TILE_BYTES
            size = min(TILE_BYTES, len(chunk) - start)
            tiles.append(TILE.pack(place + start, size, tile * TILE_LEAVES, count == 1, nodes + tile * NODE))
        digests.append(nodes if count == 1 else layout.reserve(NODE))
        if count > 1:
            trees.append(TREE.pack(nodes, count, digests[-1]))
    layout.add_launch("hash_tiles", tiles_at, tiles)
    layout.add_launch("hash_trees", trees_at, trees)
    return Batch(layout, lambda arena: [bytes(arena[at : at + NODE]) for at in digests])


def encode_cost(work: tuple[Job, Plan]) -> int:
    """Return an upper bound on the bytes of the arena that a job takes."""
    job, plan = work
    per_block = BLOCK.size + job.dtype.width * HISTOGRAM
    return 2 * len(job.data) + len(plan.base or b"") + _block_count(job, plan) * per_block + OVERHEAD


def encode_batch(work: Sequence[tuple[Job, Plan]]) -> Batch[Encoded]:
    layout = Layout()
    inputs = [_add_inputs(layout, job, plan) for job, plan in work]
    blocks_at = layout.reserve(sum(_block_count(job, plan) for job, plan in work) * BLOCK.size)
    layout.outputs_at = layout.end
    blocks, outputs = [], []
    for (job, plan), (data, base) in zip(work, inputs, strict=True):
        width, total = job.dtype.width, _element_count(job, plan)
        sizes = (total * width, _block_count(job, plan) * width * HISTOGRAM, 4)
        planes, counts, nans = (slice(at := layout.reserve(size), at + size) for size in sizes)
        outputs.append((planes, counts, nans))
        for block, first in enumerate(range(0, total, _native.BLOCK)):
            places = (data, base, planes.start + first * width, counts.start + block * width * HISTOGRAM)
            elements = (first, min(_native.BLOCK, total - first), total)
            blocks.append(BLOCK.pack(*places, nans.start, *elements, job.dtype, plan.method))
    layout.add_launch("split_planes", blocks_at, blocks, SHARES)

    def results(arena: memoryview) -> list[Encoded]:
        return [
            _finish(job, plan, arena[planes], arena[counts], int.from_bytes(arena[nans], "little"))
            for (job, plan), (planes, counts, nans) in zip(work, outputs, strict=True)
        ]

    return Batch(layout, results)


def _add_inputs(layout: Layout, job: Job, plan: Plan) -> tuple[int, int]:
    """Add a job's data and base to the arena, without the leading bytes, so that elements are aligned."""
    base = memoryview(plan.base or b"")[plan.lead if plan.codec == Codec.DELTA else 0 :]
    return layout.add_input(memoryview(job.data)[plan.lead :]), layout.add_input(base)


def _finish(job: Job, plan: Plan, planes: Buffer, counts: Buffer, nans: int) -> Encoded:
    payload = _native.encode_prepared(job.data, job.dtype, plan.method, plan.lead, plan.base, planes, counts)
    return settle(job, plan, payload, nans)


def _ceil(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _tile_count(chunk: Buffer) -> int:
    return max(1, _ceil(len(chunk), TILE_BYTES))


def _element_count(job: Job, plan: Plan) -> int:
    return (len(job.data) - plan.lead) // job.dtype.width


def _block_count(job: Job, plan: Plan) -> int:
    return _ceil(_element_count(job, plan), _native.BLOCK)
