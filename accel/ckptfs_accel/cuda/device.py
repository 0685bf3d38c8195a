"""Every call into CuPy."""

import importlib
from typing import Any

import numpy as np

from ckptfs_accel.cuda.batches import Layout
from ckptfs_accel.cuda.source import KERNELS, OPTIONS, THREADS, kernel_source
from ckptfs_accel.types import DeviceError


class Lane:
    """A stream with its own arena on the device and a pinned copy of it. One thread uses it at a time."""

    def __init__(self, cuda: Any, device: int, kernels: dict[str, Any], size: int) -> None:
        self._cuda, self._device, self._kernels = cuda, device, kernels
        self._stream = cuda.Stream(non_blocking=True)
        self._done = cuda.Event(block=True, disable_timing=True)  # Waiting on the stream would spin a core.
        # Not from CuPy's pools, which would keep the memory after a fall back to the CPU.
        self._arena = cuda.MemoryPointer(cuda.Memory(size), 0)
        self._pinned = cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0)
        self._host = np.frombuffer(self._pinned, np.uint8, size)

    def start(self, layout: Layout) -> None:
        """Queues the upload, the kernels and the download, and returns without waiting for them."""
        for offset, data in layout.inputs:
            self._host[offset : offset + len(data)] = np.frombuffer(data, np.uint8)  # releases the GIL
        self._cuda.runtime.setDevice(self._device)  # each thread has its own current device
        outputs, size = self._arena + layout.outputs_at, layout.end - layout.outputs_at
        with self._stream:
            self._arena.copy_from_host_async(self._pinned.ptr, layout.outputs_at)
            outputs.memset_async(0, size)
            for launch in layout.launches:
                self._kernels[launch.kernel](
                    launch.grid, (THREADS,), (self._arena, self._arena + launch.tasks)
                )
            outputs.copy_to_host_async(self._pinned.ptr + layout.outputs_at, size)

    def wait(self) -> memoryview:
        """Wait for the batch and return the arena, which is valid until the next `start`."""
        self._stream.record(self._done).synchronize()
        return self._host.data


def open_lanes(device: int, count: int, size: int) -> list[Lane]:
    try:
        cupy = importlib.import_module("cupy")
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"{error.name} is not installed (run `pip install '.[cuda]'` in ckptfs's source)"
        ) from error
    present = cupy.cuda.runtime.getDeviceCount()
    if not 0 <= device < present:
        raise DeviceError(f"this machine has {present} CUDA device{'' if present == 1 else 's'}")
    cupy.cuda.runtime.setDevice(device)
    module = cupy.RawModule(code=kernel_source(), options=OPTIONS)
    kernels = {name: module.get_function(name) for name in KERNELS}
    return [Lane(cupy.cuda, device, kernels, size) for _ in range(count)]
