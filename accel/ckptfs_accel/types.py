"""The values that cross this package's boundary."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    payload: Buffer  # never longer than the data; for RAW, perhaps the job's own buffer
    nans: int
    standalone: int  # the size with no base or twin; an estimate for DELTA and PAIR
    crc32: int | None = field(default=None, compare=False)  # of the payload, if a device made it


class Coder(Protocol):
    """Hashes and then encodes one batch, in one thread at a time. Every coder returns the same bytes.

    A buffer must not change once it has been handed over.
    """

    def reserve(self, size: int) -> memoryview | None:
        """Return memory to read a chunk or a base into, which saves a copy, or None if any will do."""

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]: ...

    def confirms(self, chunk: Buffer) -> bool:
        """Say whether the hash of this buffer came from a true copy of it. If not, the device is dropped.

        A device's payload that decodes shows the same, for its chunk and for its base.
        """

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]: ...


class Backend(Protocol):
    """Makes coders, for any number of threads."""

    @property
    def name(self) -> str: ...

    @property
    def batch_bytes(self) -> int:
        """The most that a batch should hold."""

    @property
    def most_batches(self) -> int:
        """How many coders it pays to have at once."""

    def begin(self, size: int) -> Coder:
        """Return a coder for a batch of this many bytes. It never waits."""

    def distrust(self, reason: str) -> None:
        """Stop using the device, if there is one."""
