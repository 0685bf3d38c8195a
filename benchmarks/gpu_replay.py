"""A stand-in for CuPy that runs each pass of kernels on the host once, and from then on repeats its answers.

Emulated kernels take far longer than the code around them, and leave its caches cold. So merely taking their
time out of a run would overstate that code's.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import rig  # noqa: F401  It makes the tests' modules importable.
from zlib_ng import zlib_ng

HostCupy: Any = import_module("accel.host_cupy").HostCupy


class Replay(HostCupy):  # type: ignore[misc]
    """A download is known by all that went up to its lane since a chunk went to the lane's start."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[tuple[int, int, int], Any] = {}
        self._uploads: dict[int, int] = {}
        self._put_off: dict[int, list[Callable[[], None]]] = {}

    def copy_up(self, arena: Any, offset: int, host: Any) -> None:
        super().copy_up(arena, offset, host)
        self._uploads[arena.ptr] = zlib_ng.crc32(host, self._uploads.get(arena.ptr, 0) if offset else 0)

    def run_kernel(self, arena: Any, *launch: Any) -> None:
        run = super().run_kernel
        self._put_off.setdefault(arena.ptr, []).append(lambda: run(arena, *launch))

    def copy_down(self, arena: Any, offset: int, host: Any) -> None:
        kernels, key = self._put_off.pop(arena.ptr, []), (self._uploads[arena.ptr], offset, len(host))
        if key not in self.answers:
            for run in kernels:
                run()
            self.answers[key] = arena.bytes[offset : offset + len(host)].copy()
        np.copyto(host, self.answers[key])
