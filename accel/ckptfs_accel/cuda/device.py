"""Every call into CuPy.

Memory and streams come from its runtime API, not from its classes. Their pools would keep the memory after a
fall back to the CPU, and their destructors would print tracebacks after a fault, or wait for a hung device.
"""

import contextlib
import ctypes
import importlib
import time
import weakref
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ckptfs_accel.cuda.source import KERNELS, OPTIONS, THREADS, kernel_source
from ckptfs_accel.types import DeviceError

OLDEST_CUPY = 14
DEADLINE = 30.0  # seconds, for work that takes about a millisecond
FIRST_PAUSE, LONGEST_PAUSE = 200e-6, 10e-3
_NOT_READY = 600  # cudaErrorNotReady


class _Held(NamedTuple):
    streams: list[int]
    arenas: list[int]
    pinned: list[int]


class Device:
    """The kernels, and all that the lanes hold. That is freed when no lane or view of one is left."""

    def __init__(self, number: int) -> None:
        try:
            self.cupy = importlib.import_module("cupy")
        except ModuleNotFoundError as error:
            raise DeviceError(
                f"{error.name} is not installed (in ckptfs's source, run `pip install '.[cuda12]'` or "
                "`pip install '.[cuda13]'`, for the CUDA version that nvidia-smi shows)"
            ) from error
        if int(self.cupy.__version__.partition(".")[0]) < OLDEST_CUPY:
            raise DeviceError(
                f"CuPy {self.cupy.__version__} is too old (upgrade it to {OLDEST_CUPY} or later)"
            )
        self.number, self.runtime = number, self.cupy.cuda.runtime
        present = self.runtime.getDeviceCount()
        if not 0 <= number < present:
            raise DeviceError(f"this machine has {present} CUDA device{'' if present == 1 else 's'}")
        self.runtime.setDevice(number)
        module = self.cupy.RawModule(code=kernel_source(), options=OPTIONS)
        self.kernels = {name: module.get_function(name) for name in KERNELS}
        self.held = _Held([], [], [])
        weakref.finalize(self, _free, self.runtime, number, self.held).atexit = False


def _free(runtime: Any, device: int, held: _Held) -> None:
    """Freeing waits for the device, so one that has failed or is still busy keeps its memory."""
    with contextlib.suppress(Exception):
        runtime.setDevice(device)
        if not any(runtime.streamQuery(stream) for stream in held.streams):
            for free, handles in zip(
                (runtime.streamDestroy, runtime.free, runtime.freeHost), held, strict=True
            ):
                for handle in handles:
                    free(handle)


class Lane:
    """A stream with an arena on the device and one as long in pinned memory. One thread uses it at a time.

    Only `wait` waits. All offsets are from an arena's start, and a copy has the same on both sides.
    """

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._size = device, size
        self._runtime = runtime = device.runtime
        device.held.streams.append(stream := runtime.streamCreateWithFlags(runtime.streamNonBlocking))
        device.held.arenas.append(arena := runtime.malloc(size))
        device.held.pinned.append(pinned := runtime.hostAlloc(size, runtime.hostAllocDefault))
        self._arena, self._pinned = arena, pinned
        self._stream = device.cupy.cuda.Stream.from_external(
            SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        )

    def host_memory(self) -> ctypes.Array[ctypes.c_ubyte]:
        """Return a new object for the pinned memory. The caller keeps this lane alive for as long."""
        return (ctypes.c_ubyte * self._size).from_address(self._pinned)

    def enter(self) -> None:
        """Make this the calling thread's device. It comes before the other calls."""
        self._runtime.setDevice(self._device.number)

    def upload(self, part: range) -> None:
        self._copy(self._arena, self._pinned, part, self._runtime.memcpyHostToDevice)

    def download(self, part: range) -> None:
        self._copy(self._pinned, self._arena, part, self._runtime.memcpyDeviceToHost)

    def clear(self, part: range) -> None:
        self._runtime.memsetAsync(self._arena + part.start, 0, len(part), self._stream.ptr)

    def launch(self, launches: Iterable[tuple[str, tuple[int, int]]], table: int) -> None:
        pointers = np.uint64(self._arena), np.uint64(self._arena + table)
        for kernel, grid in launches:
            self._device.kernels[kernel](grid, (THREADS,), pointers, stream=self._stream)

    def wait(self) -> None:
        """Sleep until the stream is idle. CUDA's own waits have no deadline, and by default spin a core."""
        started, pause = time.monotonic(), FIRST_PAUSE
        while (status := self._runtime.streamQuery(self._stream.ptr)) == _NOT_READY:
            if pause == LONGEST_PAUSE and time.monotonic() - started > DEADLINE:
                raise DeviceError(f"it has not answered for {DEADLINE:.0f} s")
            time.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)
        if status:
            raise self._runtime.CUDARuntimeError(status)

    def _copy(self, target: int, source: int, part: range, kind: int) -> None:
        self._runtime.memcpyAsync(target + part.start, source + part.start, len(part), kind, self._stream.ptr)


@contextlib.contextmanager
def device_faults() -> Iterator[None]:
    """Turn any exception into DeviceError.

    CuPy's errors share no base class, and a missing driver can surface as nearly anything.
    """
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        raise DeviceError(" ".join(f"{type(error).__name__}: {error}".split())[:300]) from error
