"""Choosing a back end."""

from ckptfs_accel.cpu import CpuBackend
from ckptfs_accel.types import AccelError, Backend


def open_backend(accel: str = "cpu", device: int = 0, memory: int = 256 << 20) -> Backend:
    if accel == "cuda":
        raise AccelError("no CUDA device can be used")
    return CpuBackend()
