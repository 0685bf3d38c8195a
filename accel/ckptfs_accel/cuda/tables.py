"""Lays work out for the kernels, and reads their answers. Nothing here touches a device.

An arena has the same offsets on the device and in pinned host memory. Its first part holds the inputs: chunks
and bases. The rest holds, for one pass of kernels, their table, their answers and their output.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ckptfs_accel import _native
from ckptfs_accel.cuda.source import CRC_STRETCH, THREADS
from ckptfs_accel.plan import Plan
from ckptfs_accel.types import Codec, DType, Job

METHODS = frozenset({Codec.PLANES, Codec.DELTA, Codec.PAIR, _native.GRID})
"""What the kernels can do. A chunk with any other plan is encoded by the CPU."""

ALIGNMENT = 16
TILE_BYTES = THREADS * 1024
MOST_CHUNKS = 4096  # in one pass, which keeps well within the 65,535 rows of a launch

# The structs of the same names in blake3.cu and chunks.cu.
MESSAGE, DIGEST = struct.Struct("<4I"), struct.Struct("<32sQ")
CHUNK, ANSWER = struct.Struct("<13I20s"), struct.Struct("<4I")
_NODE, _HEAD, _GRID_HEADER, _HAS_GRID = 32, 20, 4, 0x80
_SHARE = _native.BLOCK // 8


class Arena(NamedTuple):
    size: int

    @property
    def inputs(self) -> int:
        """The length of the first part."""
        return aligned(self.size * 21 // 32)

    @property
    def batch_bytes(self) -> int:
        """So much data fits with its bases and its planes, and leaves a little for tables and grids."""
        return self.size * 10 // 32


class Pass(NamedTuple):
    """A table that goes to the start of the second part, and the kernels that work through it."""

    table: bytes
    launches: list[tuple[str, tuple[int, int]]]  # each kernel with its grid
    answers: range  # zeroed before the first launch, and brought back after the last
    end: int


class Placed(NamedTuple):
    """A job whose inputs are in the arena."""

    job: Job
    plan: Plan
    data: int
    base: int  # for a delta or a pair


def aligned(size: int) -> int:
    return _pieces(size, ALIGNMENT) * ALIGNMENT


def hash_pass(arena: Arena, messages: Sequence[tuple[int, int]]) -> Pass:
    """Hash messages, each given as an offset and a size that is not zero."""
    answers = _after(arena.inputs + len(messages) * MESSAGE.size, len(messages) * DIGEST.size)
    rows, end = [], aligned(answers.stop)
    for (offset, size), answer in zip(messages, answers[:: DIGEST.size], strict=True):
        rows.append(MESSAGE.pack(offset, size, end, answer))
        end += _pieces(size, TILE_BYTES) * _NODE
    tiles = _pieces(max(size for _, size in messages), TILE_BYTES)
    return Pass(
        b"".join(rows), [("hash_tiles", (tiles, len(rows))), ("hash_trees", (1, len(rows)))], answers, end
    )


def is_supported(job: Job, plan: Plan) -> bool:
    return plan.method in METHODS and job.dtype <= DType.WORD64 and _elements(job, plan) > 0


def payload_bound(job: Job, plan: Plan) -> int:
    return aligned(_HEAD + len(_grid(plan)) + len(job.data) + _planes(job, plan))


def encode_cost(job: Job, plan: Plan) -> int:
    """Return the most that a job takes of the second part. Of the first, it takes two payloads' bounds."""
    tables = CHUNK.size + ANSWER.size + 4 * _planes(job, plan) + 3 * ALIGNMENT
    return tables + aligned(len(_grid(plan))) + payload_bound(job, plan)


def encode_pass(arena: Arena, work: Sequence[Placed]) -> tuple[Pass, int]:
    """Encode supported jobs, and write over the inputs. Returns also where the payloads will begin."""
    grids = [bytes(_grid(each.plan)) for each in work]
    grids = [grid.ljust(aligned(len(grid)), b"\0") for grid in grids]
    bounds = [payload_bound(job, plan) for job, plan, _, _ in work]
    counts = [_planes(job, plan) for job, plan, _, _ in work]
    grid_at = arena.inputs + len(work) * CHUNK.size
    answers = _after(grid_at + sum(map(len, grids)), len(work) * ANSWER.size)
    sizes, payloads = answers.stop, aligned(answers.stop + 4 * sum(counts))
    rows, offset, total = [], 0, sum(bounds)
    for index, (job, plan, data, base) in enumerate(work):
        head, period = _head(job, plan), int.from_bytes(grids[index][:2], "little")
        inputs = data + plan.lead, grid_at if period else base + plan.lead
        places = payloads + offset, offset, total + offset, sizes, payloads, answers[index * ANSWER.size]
        shape = _elements(job, plan), job.dtype, plan.method, period
        rows.append(CHUNK.pack(*inputs, *places, *shape, len(head), head))
        grid_at, sizes, offset = (
            grid_at + len(grids[index]),
            sizes + 4 * counts[index],
            offset + bounds[index],
        )
    parts = {
        "split_planes": _pieces(max(_elements(job, plan) for job, plan, _, _ in work), _SHARE),
        "code_planes": max(counts),
        "join_planes": max(counts),
        "sum_payloads": _pieces(max(bounds), THREADS * CRC_STRETCH),
    }
    launches = [(kernel, (count, len(work))) for kernel, count in parts.items()]
    return Pass(b"".join(rows + grids), launches, answers, payloads + total), payloads


def head_size(job: Job, plan: Plan) -> int:
    return len(_head(job, plan))


def _head(job: Job, plan: Plan) -> bytes:
    """Return the start of the plane stream: the type, the edges and the grid's header."""
    grid, tail = _grid(plan), plan.lead + _elements(job, plan) * job.dtype.width
    start = bytes([job.dtype | (_HAS_GRID if grid else 0), plan.lead])
    return b"".join([start, job.data[: plan.lead], job.data[tail:], grid[:_GRID_HEADER]])


def _grid(plan: Plan) -> memoryview:
    return memoryview(plan.base if plan.base and plan.method == _native.GRID else b"")


def _after(offset: int, size: int) -> range:
    return range(aligned(offset), aligned(offset) + size)


def _pieces(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _elements(job: Job, plan: Plan) -> int:
    return (len(job.data) - plan.lead) // job.dtype.width


def _planes(job: Job, plan: Plan) -> int:
    return _pieces(_elements(job, plan), _native.BLOCK) * job.dtype.width + 2 * (plan.method == _native.GRID)
