"""The part of CuPy that the back end calls, running the real kernel source on the host.

Work queued on a stream happens only when the stream is synchronised, and device memory is separate from host
memory and starts dirty, so a missing wait, copy or clear gives wrong results here as it could on a GPU.
"""

import ctypes
import functools
import subprocess
import tempfile
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

_one_launch = threading.Lock()
_thread = threading.local()


@functools.cache
def build(code, options):
    with tempfile.TemporaryDirectory() as directory:
        library = f"{directory}/kernels.so"
        shim = Path(__file__).with_name("host_cuda.h")
        # A misaligned access faults on a GPU, so it must here.
        flags = ["-O1", "-shared", "-fPIC", "-fsanitize=alignment,bounds", "-fno-sanitize-recover"]
        command = ["g++", *options, *flags, "-fno-strict-aliasing", "-include", shim, "-x", "c++", "-"]
        subprocess.run([*command, "-o", library], input=code.encode(), check=True, timeout=120)
        built = ctypes.CDLL(library)
    built.launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.c_void_p]
    built.launch.restype = ctypes.c_bool
    return built


class Allocation:
    def __init__(self, size):
        self.bytes = (ctypes.c_ubyte * size)()
        self.ptr, self.size = ctypes.addressof(self.bytes), size
        ctypes.memset(self.ptr, 0xA5, size)


class Pointer:
    def __init__(self, mem, offset):
        self.mem, self.offset, self.ptr = mem, offset, mem.ptr + offset

    def __add__(self, offset):
        return Pointer(self.mem, self.offset + offset)

    def copy_from_host_async(self, source, size):
        self._queue(size, ctypes.memmove, self.ptr, source)

    def copy_to_host_async(self, target, size):
        self._queue(size, ctypes.memmove, target, self.ptr)

    def memset_async(self, value, size):
        self._queue(size, ctypes.memset, self.ptr, value)

    def _queue(self, size, function, *args):
        assert self.offset + size <= self.mem.size, "past the end of device memory"
        _thread.stream.queued.append(lambda: function(*args, size))


def pinned_pointer(mem, offset):
    view = type("PinnedMemoryPointer", (ctypes.c_byte * (mem.size - offset),), {}).from_buffer(
        mem.bytes, offset
    )
    view.ptr = mem.ptr + offset
    return view


class Stream:
    def __init__(self, cupy, *, non_blocking):
        self.cupy, self.queued = cupy, []

    def __enter__(self):
        _thread.stream = self

    def __exit__(self, *_):
        del _thread.stream

    def record(self, event):
        """An event at the end of the queue: waiting for it is waiting for the stream."""
        return self

    def synchronize(self):
        self.cupy.most_in_flight = max(
            self.cupy.most_in_flight, sum(bool(s.queued) for s in self.cupy.streams)
        )
        work, self.queued = self.queued, []
        if self.cupy.fault:
            raise RuntimeError(self.cupy.fault)
        for step in work:
            step()


class HostCupy:
    """Stands in for the `cupy` module. `edit` changes the kernels' source, and `fault` fails every wait."""

    def __init__(self, devices=1, memory=1 << 30, edit=lambda code: code):
        self.devices, self.memory, self.edit = devices, memory, edit
        self.fault = self.device = None
        self.launches = self.most_in_flight = 0
        self.allocations, self.streams = weakref.WeakSet(), []
        self.cuda = SimpleNamespace(
            runtime=SimpleNamespace(
                getDeviceCount=self._count, setDevice=lambda n: setattr(_thread, "device", n)
            ),
            Memory=self._allocate,
            MemoryPointer=Pointer,
            PinnedMemory=Allocation,
            PinnedMemoryPointer=pinned_pointer,
            Stream=self._stream,
            Event=lambda *, block, disable_timing: object(),
        )

    @property
    def allocated(self):
        return sum(allocation.size for allocation in self.allocations)

    def RawModule(self, *, code, options):
        library = build(self.edit(code), options)
        return SimpleNamespace(get_function=lambda name: functools.partial(self._launch, library, name))

    def _count(self):
        if not self.devices:
            raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return self.devices

    def _allocate(self, size):
        if self.allocated + size > self.memory:
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
        self.device = _thread.device
        self.allocations.add(allocation := Allocation(size))
        return allocation

    def _stream(self, **options):
        self.streams.append(Stream(self, **options))
        return self.streams[-1]

    def _launch(self, library, name, grid, block, args):
        assert _thread.device == self.device, "launched on another device than the memory's"
        assert min(grid) > 0
        kernel, addresses = ctypes.cast(library[name], ctypes.c_void_p), [arg.ptr for arg in args]

        def run():
            with _one_launch:
                self.launches += 1
                assert library.launch(kernel, *grid, *block, *addresses), "threads diverged at a barrier"

        _thread.stream.queued.append(run)
