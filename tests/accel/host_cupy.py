"""The part of CuPy 14 that the back end calls, running the real kernel source on the host.

It is stricter than a GPU. Queued work happens only when its stream is asked for the second time, and device
memory is separate from host memory and starts dirty. When checked, the target of a download is spoilt until
it has happened, the source of an upload must not change until then, and host_device.cpp checks the kernels.
"""

import ctypes
import functools
import mmap
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ckptfs_accel import same
from ckptfs_accel.cuda.source import THREADS

HERE = Path(__file__).parent
NOT_READY = 600
ERRORS = {
    2: "cudaErrorMemoryAllocation: out of memory",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    214: "cudaErrorECCUncorrectable:\nuncorrectable ECC error encountered",
    719: "cudaErrorLaunchFailure: unspecified launch failure",
}
_one_launch = threading.Lock()


def _compile(*arguments, source=None):
    with tempfile.TemporaryDirectory() as directory:
        command = ["g++", "-fPIC", "-c", *arguments, "-o", f"{directory}/code.o"]
        subprocess.run(command, input=source, check=True, timeout=300)
        return Path(directory, "code.o").read_bytes()


@functools.cache
def _device_object():
    return _compile("-O2", "-fvisibility=hidden", "-fcf-protection=none", HERE / "host_device.cpp")


@functools.cache
def build(code, checked):
    flags = ["-std=c++17", "-fno-strict-aliasing", "-ffp-contract=off", f"-DCHECKED={checked:d}"]
    flags += ["-O1", "-fsanitize=thread,alignment,bounds,shift-exponent"] if checked else ["-O2"]
    source = code.replace("#pragma unroll", "#pragma GCC unroll 16").encode()
    kernels = _compile(*flags, "-include", HERE / "host_cuda.h", "-x", "c++", "-", source=source)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernels.o").write_bytes(kernels)
        Path(directory, "device.o").write_bytes(_device_object())
        command = ["g++", "-shared", "-Wl,-z,defs", "kernels.o", "device.o", "-o", "kernels.so"]
        subprocess.run(command, cwd=directory, check=True, timeout=120)
        built = ctypes.CDLL(f"{directory}/kernels.so")
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    built.launch.argtypes = [pointer, *[ctypes.c_uint] * 3, pointer, pointer, size, pointer]
    built.launch.restype = ctypes.c_char_p
    built.note_written.argtypes = [pointer, size, size]
    return built


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(ERRORS[status])


class Allocation:
    def __init__(self, size, fill=None):
        self.bytes = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self.ptr, self.size, self.stream = self.bytes.ctypes.data, size, None
        if fill is not None:
            self.bytes[:] = fill


class HostCupy:
    """Stands in for the `cupy` module.

    `edit` changes the kernels' source, and `checked` is slow. Once `status` is set, every stream reports it.
    `tamper(way, bytes)` may change what a copy has just written. A misuse fails the call and is kept in
    `misuses`, since the back end would hide it by falling back.
    """

    memcpyHostToDevice, memcpyDeviceToHost, streamNonBlocking, hostAllocDefault = 1, 2, 1, 0
    CUDARuntimeError = CUDARuntimeError
    __version__ = "14.0.1"

    def __init__(self, devices=1, memory=1 << 30, edit=lambda code: code, checked=False):
        self.devices, self.memory, self.edit, self.checked = devices, memory, edit, checked
        self.status = self.device = self.library = self.tamper = None
        self.misuses, self.counts = [], Counter()
        self.most_in_flight = 0
        self.seconds = 0.0  # of CPU time, spent as the device and its copy engines
        self.arenas, self.pinned, self.streams = {}, {}, {}
        self._thread, self._asked, self._lock = threading.local(), set(), threading.Lock()
        self.cuda = SimpleNamespace(runtime=self, Stream=SimpleNamespace(from_external=self._wrap_stream))

    @property
    def allocated(self):
        return sum(allocation.size for allocation in self.arenas.values())

    def getDeviceCount(self):
        if not self.devices:
            raise CUDARuntimeError(100)
        return self.devices

    def setDevice(self, device):
        self._require(0 <= device < self.devices, "no such device")
        self._thread.device = device

    def RawModule(self, *, code, options):
        self._require(type(options) is tuple and "--fmad=false" in options, "options that round otherwise")
        self.device, self.library = getattr(self._thread, "device", 0), build(self.edit(code), self.checked)
        return SimpleNamespace(get_function=lambda name: functools.partial(self._launch, name))

    def malloc(self, size):
        self._require_device()
        if self.allocated + size > self.memory:
            raise CUDARuntimeError(2)
        arena = Allocation(size, 0xA5)
        arena.shadow = Allocation(size * self.library.shadow_bytes() if self.checked else 1)
        self.arenas[arena.ptr] = arena
        return arena.ptr

    def hostAlloc(self, size, flags):
        memory = Allocation(size, 0x5A)
        self.pinned[memory.ptr] = memory
        return memory.ptr

    def streamCreateWithFlags(self, flags):
        self._require_device()
        self._require(flags == self.streamNonBlocking, "a stream that waits for the default stream")
        self.streams[stream := 1000 + len(self.streams)] = []
        return stream

    def free(self, ptr):
        self._release(self.arenas, ptr)

    def freeHost(self, ptr):
        self._release(self.pinned, ptr)

    def streamDestroy(self, stream):
        self._release(self.streams, stream)

    def memcpyAsync(self, target, source, size, kind, stream):
        up = kind == self.memcpyHostToDevice
        self._require(up or kind == self.memcpyDeviceToHost, "an unknown kind of copy")
        arena, there = self._find(self.arenas, target if up else source, size, stream)
        _, here = self._find(self.pinned, source if up else target, size, stream)
        if self.checked:
            before = here.copy()
            if not up:
                here[:] = 0xEE

        def copy():
            if up and self.checked:
                self._require(same(before.data, here.data), "host memory changed before it was copied")
            (self.copy_up if up else self.copy_down)(arena, (target if up else source) - arena.ptr, here)
            self.counts["up" if up else "down"] += size
            if self.tamper:
                self.tamper("up" if up else "down", there if up else here)

        self._queue(stream, copy)

    def memsetAsync(self, ptr, value, size, stream):
        arena, there = self._find(self.arenas, ptr, size, stream)

        def fill():
            there[:] = value
            if self.checked:
                self.library.note_written(arena.shadow.ptr, ptr - arena.ptr, size)

        self._queue(stream, fill)

    def streamQuery(self, stream):
        self._require_device()
        self.most_in_flight = max(self.most_in_flight, sum(map(bool, list(self.streams.values()))))
        if self.status:
            return self.status
        if self.streams[stream] and stream not in self._asked:
            self._asked.add(stream)
            return NOT_READY
        self._asked.discard(stream)
        with self._as_device():
            while self.streams[stream]:
                self.streams[stream].pop(0)()
        return 0

    def copy_up(self, arena, offset, host):
        arena.bytes[offset : offset + len(host)] = host
        if self.checked:
            self.library.note_written(arena.shadow.ptr, offset, len(host))

    def copy_down(self, arena, offset, host):
        host[:] = arena.bytes[offset : offset + len(host)]

    def run_kernel(self, arena, name, grid, table):
        kernel, memory = ctypes.cast(self.library[name], ctypes.c_void_p), (arena.size, arena.shadow.ptr)
        with _one_launch:
            self.counts[name] += 1
            fault = self.library.launch(kernel, *grid, THREADS, arena.ptr, table, *memory)
        self._require(not fault, f"{name}: {fault.decode()}")

    def _wrap_stream(self, stream):
        version, ptr = stream.__cuda_stream__()
        self._require(version == 0 and ptr in self.streams, "not a stream")
        return SimpleNamespace(ptr=ptr)

    def _launch(self, name, grid, block, args, *, stream):
        self._require(
            type(grid) is tuple and all(type(n) is int for n in grid), "a grid that is no tuple of int"
        )
        self._require(
            0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and block == (THREADS,), "a launch out of range"
        )
        self._require([type(arg) for arg in args] == [np.uint64] * 2, "arguments that are not two pointers")
        arena, _ = self._find(self.arenas, int(args[1]), 1, stream.ptr)
        self._require(args[0] == arena.ptr, "a table outside the arena")
        self._queue(stream.ptr, lambda: self.run_kernel(arena, name, grid, int(args[1])))

    def _find(self, allocations, ptr, size, stream):
        self._require(type(ptr) is type(size) is int and size > 0, "an address or a size that is no int")
        for each in allocations.values():
            if each.ptr <= ptr and ptr + size <= each.ptr + each.size:
                self._require(each.stream in (None, stream), "memory that two streams use")
                each.stream = stream
                return each, each.bytes[ptr - each.ptr :][:size]
        return self._require(False, "a copy that is not between device memory and pinned memory")

    def _queue(self, stream, work):
        self._require_device()
        self._require(stream in self.streams, "work outside the lanes' streams")
        self.streams[stream].append(work)

    def _release(self, handles, handle):
        self._require_device()
        self._require(
            not self.status and not any(self.streams.values()), "freeing, which waits for the device"
        )
        del handles[handle]

    def _require_device(self):
        self._require(getattr(self._thread, "device", 0) == self.device, "a call on another device")

    def _require(self, condition, misuse):
        if not condition:
            self.misuses.append(misuse)
            raise AssertionError(misuse)

    @contextmanager
    def _as_device(self):
        started = time.thread_time()
        yield
        with self._lock:
            self.seconds += time.thread_time() - started
