"""The kernels' source, as one text that needs no include path."""

import math
import zlib
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

import numpy as np

THREADS = 256  # in a thread block
CRC_STRETCH = 256  # bytes that one thread sums
MAX_INPUT = 16 << 20  # the longest chunk or payload that the kernels' tables cover
KERNELS = ("hash_tiles", "hash_trees", "split_planes", "code_planes", "join_planes", "sum_payloads")
OPTIONS = ("--std=c++17", "--fmad=false")  # A fused multiply-add would round otherwise than the CPU does.

_FILES = (
    "native/element.h",
    "native/forms.h",
    "cuda/threads.cu",
    "cuda/blake3.cu",
    "cuda/planes.cu",
    "cuda/chunks.cu",
)
_SAMPLE = 8 * THREADS
_ONES = 0xFFFFFFFF


@cache
def kernel_source() -> str:
    tile = THREADS * CRC_STRETCH
    # From the same libm as the CPU codec's table, since the device's log2 may differ in the last bit.
    n_log_n = (float(np.float32(n * math.log2(n or 1))) for n in range(_SAMPLE + 1))
    parts = [
        f"enum {{ THREADS = {THREADS}, CRC_STRETCH = {CRC_STRETCH} }};",
        _table("float", "N_LOG_N", (f"{value!r}f" for value in n_log_n)),
        _table("unsigned", "CRC_OF_BYTE", (f"{_remainder(bytes([byte]), 0)}u" for byte in range(256))),
        _table("unsigned", "CRC_PAST_STRETCHES", _powers_of_x(CRC_STRETCH, THREADS)),
        _table("unsigned", "CRC_PAST_TILES", _powers_of_x(tile, MAX_INPUT // tile)),
        *(files("ckptfs_accel").joinpath(name).read_text("utf-8") for name in _FILES),
    ]
    return "\n".join(parts)


def _table(kind: str, name: str, values: Iterable[str]) -> str:
    return f"__device__ const {kind} {name}[] = {{{', '.join(values)}}};"


def _remainder(data: bytes, state: int) -> int:
    """Return CRC-32's register after these bytes, without its inversions."""
    return zlib.crc32(data, state ^ _ONES) ^ _ONES


def _powers_of_x(step: int, count: int) -> Iterable[str]:
    """Yield the factors that move a remainder past 0, 1, 2 and so on times `step` bytes."""
    power, zeros = 1 << 31, bytes(step)
    for _ in range(count):
        yield f"{power}u"
        power = _remainder(zeros, power)
