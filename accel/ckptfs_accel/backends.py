"""Chooses a back end, and falls back to the CPU when the GPU fails."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from ckptfs_accel.cpu import CpuBackend, digest
from ckptfs_accel.types import AccelError, Backend, Buffer, DeviceError, Encoded, Job

log = logging.getLogger(__name__)

R = TypeVar("R")


def open_backend(accel: str = "cpu", device: int = 0, memory: int = 256 << 20) -> Backend:
    """Open the back end that `accel` names. `memory` caps what is allocated on the device, in bytes."""
    if accel == "cpu":
        return CpuBackend()
    if accel not in ("cuda", "auto"):
        raise AccelError(f'accel is "{accel}", but must be "cpu", "cuda" or "auto"')
    from ckptfs_accel.cuda.backend import CudaBackend  # imports numpy

    try:
        gpu = CudaBackend(device, memory)
    except DeviceError as error:
        if accel == "cuda":
            raise AccelError(
                f'CUDA device {device} cannot be used: {error}. Set accel to "cpu" or "auto" instead.'
            ) from error
        _log_fallback(device, error)
        return CpuBackend()
    return FallingBack(gpu, device)


class FallingBack:
    """Uses the GPU until its first fault, then repeats that call on the CPU and stays there."""

    def __init__(self, gpu: Backend, device: int) -> None:
        self._current, self._device = gpu, device
        self._cpu = CpuBackend()
        self._lock = threading.Lock()
        self._calls = itertools.count()

    @property
    def name(self) -> str:
        return self._current.name

    @property
    def batch_bytes(self) -> int:
        return self._current.batch_bytes

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]:
        """Hash chunks, and check one hash of each call on the CPU.

        A wrong hash makes a chunk unreadable, and no decoding would show it.
        """

        def checked(backend: Backend) -> list[bytes]:
            hashes = backend.hash(chunks)
            if chunks and backend is not self._cpu:
                sample = next(self._calls) % len(chunks)
                if hashes[sample] != digest(chunks[sample]):
                    raise DeviceError("it gave a wrong hash")
            return hashes

        return self._call(checked)

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]:
        return self._call(lambda backend: backend.encode(jobs))

    def _call(self, work: Callable[[Backend], R]) -> R:
        try:
            return work(self._current)
        except DeviceError as error:
            with self._lock:
                if self._current is not self._cpu:
                    self._current = self._cpu  # the device's memory goes with the last reference
                    _log_fallback(self._device, error)
        return work(self._cpu)


def _log_fallback(device: int, error: DeviceError) -> None:
    # As text: a log record that held the error would hold the device's memory through its traceback.
    log.warning("Using the CPU, because CUDA device %d cannot be used: %s.", device, str(error))
