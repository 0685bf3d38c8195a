"""The CPU back end, and the one decoder."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from blake3 import blake3

from ckptfs_accel import _native, zstd
from ckptfs_accel.plan import Plan, plan_encoding, settle
from ckptfs_accel.types import MAX_CHUNK, Buffer, Codec, DecodeError, Encoded, Job


class CpuBackend:
    """It keeps nothing from one call to the next, so it is its own coder."""

    name = "cpu"
    batch_bytes = 16 << 20  # Several chunks share each lookup, and each hand-over between threads.
    most_batches = sys.maxsize

    def begin(self, size: int) -> "CpuBackend":
        return self

    def distrust(self, reason: str) -> None:
        pass

    def reserve(self, size: int) -> None:
        return None

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]:
        return [digest(chunk) for chunk in chunks]

    def confirms(self, chunk: Buffer) -> bool:
        return True

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]:
        return [carry_out(job, plan_encoding(job)) for job in jobs]


def digest(data: Buffer) -> bytes:
    """Return the 32-byte BLAKE3 hash."""
    return blake3(data).digest()


def carry_out(job: Job, plan: Plan) -> Encoded:
    if plan.grouped and plan.base:
        if payload := _native.encode_grouped(job.data, job.dtype, plan.base):
            return settle(job, plan, payload, _native.count_nans(job.data, job.dtype))
        plan = replace(plan, grouped=False)  # The sample was not typical.
    if plan.has_planes:
        return settle(job, plan, *_native.encode(job.data, job.dtype, plan.method, plan.lead, plan.base))
    nans = _native.count_nans(job.data, job.dtype) if job.dtype.is_float else 0
    return settle(job, plan, zstd.compress(job.data) if plan.codec == Codec.ZSTD else job.data, nans)


def decode(codec: int, payload: Buffer, size: int, base: Buffer | None = None) -> Buffer:
    """Decode a payload to `size` bytes. Damage can go unnoticed here, so check the chunk's hash."""
    if not 0 <= size <= MAX_CHUNK:
        raise DecodeError(f"its size of {size} bytes is outside the limit of {MAX_CHUNK >> 20} MiB")
    if codec == Codec.RAW:
        if len(payload) != size:
            raise DecodeError(f"it has {len(payload)} bytes instead of {size}")
        return payload
    if codec == Codec.ZSTD:
        return zstd.decompress(payload, size)
    try:
        return _native.decode(codec, payload, size, base)
    except (ValueError, OverflowError) as error:
        raise DecodeError(str(error)) from error
