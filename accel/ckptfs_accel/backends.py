"""Chooses a back end, and falls back to the CPU when the GPU fails."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from ckptfs_accel.cpu import CpuBackend
from ckptfs_accel.types import AccelError, Backend, Buffer, Coder, DeviceError, Encoded, Job

if TYPE_CHECKING:
    from ckptfs_accel.cuda.backend import CudaBackend

log = logging.getLogger(__name__)

R = TypeVar("R")

SMALL_BATCH = 64 << 10  # The CPU is done with less before a device has been asked.
_CPU = CpuBackend()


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
        _log_fallback(device, str(error))
        return CpuBackend()
    return FallingBack(gpu, device)


class FallingBack:
    """Uses the GPU until its first fault, and the CPU from then on, as it does while no lane is free."""

    def __init__(self, gpu: "CudaBackend", device: int) -> None:
        self.gpu: CudaBackend | None = gpu
        self._device, self._lock = device, threading.Lock()

    @property
    def name(self) -> str:
        return "cuda" if self.gpu else _CPU.name

    @property
    def batch_bytes(self) -> int:
        return gpu.arena.batch_bytes if (gpu := self.gpu) else _CPU.batch_bytes

    @property
    def most_batches(self) -> int:
        return gpu.lanes if (gpu := self.gpu) else _CPU.most_batches

    def begin(self, size: int) -> Coder:
        trip = gpu.trip() if size >= SMALL_BATCH and (gpu := self.gpu) else None
        return _Guarded(trip, self) if trip else _CPU

    def distrust(self, reason: str) -> None:
        with self._lock:
            gpu, self.gpu = self.gpu, None  # The device's memory goes with the last reference.
        if gpu:
            _log_fallback(self._device, reason)


class _Guarded:
    """Repeats on the CPU a call that failed on the device, whose inputs are still in host memory."""

    def __init__(self, trip: Coder, backend: FallingBack) -> None:
        self._trip, self._backend = trip, backend

    def reserve(self, size: int) -> memoryview | None:
        return self._trip.reserve(size) if self._backend.gpu else None

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]:
        return self._call(lambda coder: coder.hash(chunks))

    def confirms(self, chunk: Buffer) -> bool:
        if not (confirmed := self._trip.confirms(chunk)):
            self._backend.distrust("its copy of a chunk was wrong")
        return confirmed

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]:
        return self._call(lambda coder: coder.encode(jobs))

    def _call(self, work: Callable[[Coder], R]) -> R:
        if self._backend.gpu:
            try:
                return work(self._trip)
            except DeviceError as error:
                self._backend.distrust(str(error))
        return work(_CPU)


def _log_fallback(device: int, reason: str) -> None:
    # As text: a log record that held the error would hold the device's memory through its traceback.
    log.warning("Using the CPU, because CUDA device %d cannot be used: %s.", device, reason)
