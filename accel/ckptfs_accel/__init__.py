"""Bytes in, bytes out: hashing, byte planes, deltas and entropy coding, on the CPU or on CUDA."""

from ckptfs_accel._native import count_nans, cut_point, is_zero, narrow, same, widen
from ckptfs_accel.backends import open_backend
from ckptfs_accel.cpu import decode, digest
from ckptfs_accel.hints import guess_dtype, looks_numeric, twin_key
from ckptfs_accel.plan import DELTA_THRESHOLD, delta_ratio
from ckptfs_accel.types import AccelError, Backend, Buffer, Codec, Coder, DecodeError, DType, Encoded, Job

__all__ = [
    "DELTA_THRESHOLD",
    "AccelError",
    "Backend",
    "Buffer",
    "Codec",
    "Coder",
    "DType",
    "DecodeError",
    "Encoded",
    "Job",
    "count_nans",
    "cut_point",
    "decode",
    "delta_ratio",
    "digest",
    "guess_dtype",
    "is_zero",
    "looks_numeric",
    "narrow",
    "open_backend",
    "same",
    "twin_key",
    "widen",
]
