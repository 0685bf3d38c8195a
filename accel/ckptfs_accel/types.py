"""The values that cross this package's boundary."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeAlias

Buffer: TypeAlias = bytes | bytearray | memoryview
"""Contiguous bytes: a memoryview has format "B"."""

MAX_CHUNK = 64 << 20


class AccelError(Exception):
    """A back end cannot be used, or a chunk is past its limits."""


class DeviceError(AccelError):
    """The GPU is missing or has failed. The CPU can do the same work."""


class DecodeError(Exception):
    """A payload is not what an encoder wrote for a chunk of this size."""


class DType(IntEnum):
    """An element type. The numbers are stored in the remote, and native/element.h has the same ones."""

    BYTES = 0
    F64 = 1
    F32 = 2
    BF16 = 3
    F16 = 4
    F8_E4M3 = 5
    F8_E5M2 = 6
    I8 = 7
    I16 = 8
    I32 = 9
    I64 = 10
    # Guessed from the bytes: coded like floats, but never searched for NaNs.
    WORD16 = 11
    WORD32 = 12
    WORD64 = 13

    @property
    def width(self) -> int:
        return _WIDTHS[self]

    @property
    def is_float(self) -> bool:
        return DType.F64 <= self <= DType.F8_E5M2

    @property
    def is_guessed(self) -> bool:
        return self >= DType.WORD16


_WIDTHS = (1, 8, 4, 2, 2, 1, 1, 1, 2, 4, 8, 2, 4, 8)


class Codec(IntEnum):
    """How a chunk is stored. The numbers are stored in the remote."""

    RAW = 0
    ZSTD = 1
    PLANES = 2
    DELTA = 3  # decodes with the job's base
    PAIR = 4  # decodes with the job's twin


@dataclass(frozen=True, slots=True)
class Job:
    """A chunk to encode. A base or twin that does not fit or does not pay is ignored."""

    data: Buffer
    dtype: DType
    base: Buffer | None = None  # the same chunk in the keyframe
    twin: Buffer | None = None  # the bf16 copy of fp32 data


@dataclass(frozen=True, slots=True)
class Encoded:
    codec: Codec
    payload: Buffer  # never longer than the data; for RAW, the job's own buffer
    nans: int
    standalone: int  # the size with no base or twin; an estimate for DELTA and PAIR


class Backend(Protocol):
    """Hashes and encodes chunks, from any number of threads. Every back end returns the same bytes."""

    @property
    def name(self) -> str: ...

    @property
    def batch_bytes(self) -> int:
        """How much to hand over in one call."""

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]: ...

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]: ...
