"""Zstandard for bytes that are not arrays of numbers."""

import threading

import zstandard

from ckptfs_accel.types import Buffer, DecodeError

LEVEL = 3
PROBES = 4
PROBE_BYTES = 8 << 10


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: Buffer) -> bytes:
    return _contexts.compressor.compress(data)


def estimate(data: Buffer) -> int:
    """Estimate the compressed size from a few stretches of the data."""
    if len(data) <= PROBES * PROBE_BYTES:
        return len(compress(data))
    step = (len(data) - PROBE_BYTES) // (PROBES - 1)
    sample = b"".join(data[i * step : i * step + PROBE_BYTES] for i in range(PROBES))
    return len(compress(sample)) * len(data) // len(sample)


def decompress(payload: Buffer, size: int) -> bytes:
    try:
        # The library allocates whatever a frame declares, and checks the output against that.
        if size == 0 or zstandard.frame_content_size(payload) != size:
            raise DecodeError("its zstd frame declares another size")
        return _contexts.decompressor.decompress(payload, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise DecodeError(f"its zstd frame is malformed ({error})") from error
