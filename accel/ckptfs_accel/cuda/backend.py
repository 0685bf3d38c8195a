"""Gives each batch a lane, so that one's copies overlap another's kernels while the CPU proves a third."""

import itertools
import zlib
from queue import Empty, SimpleQueue

from ckptfs_accel.cpu import CpuBackend
from ckptfs_accel.cuda.device import Device, Lane, device_faults
from ckptfs_accel.cuda.samples import sample_jobs, sample_messages
from ckptfs_accel.cuda.tables import Arena
from ckptfs_accel.cuda.trip import Trip
from ckptfs_accel.types import DeviceError

MIN_MEMORY = 16 << 20
LANE_BYTES = 32 << 20
FEWEST_LANES, MOST_LANES = 2, 16
PAGE = 2 << 20  # The driver rounds an allocation up to this.
SPOT_CHECK = 64  # The CPU hashes one chunk in so many.


class CudaBackend:
    """Hashes and encodes on a GPU. Whatever goes wrong on the device raises DeviceError."""

    def __init__(self, device: int, memory: int) -> None:
        if memory < MIN_MEMORY:
            raise DeviceError(f"the memory cap is under {MIN_MEMORY >> 20} MiB")
        self.lanes = min(max(memory // LANE_BYTES, FEWEST_LANES), MOST_LANES)
        self.arena = Arena(min(memory // self.lanes // PAGE * PAGE, LANE_BYTES))
        self._spot_checks = itertools.cycle([True, *[False] * (SPOT_CHECK - 1)])
        self._idle: SimpleQueue[Lane] = SimpleQueue()
        with device_faults():
            opened = Device(device)
            for _ in range(self.lanes):
                self._idle.put(Lane(opened, self.arena.size))
        self._check_against_cpu()

    def trip(self) -> Trip | None:
        """Start a trip, unless every lane is taken."""
        try:
            return Trip(self._idle.get_nowait(), self.arena, self._idle.put, self._spot_checks)
        except Empty:
            return None

    def _check_against_cpu(self) -> None:
        cpu, messages, jobs = CpuBackend(), sample_messages(), sample_jobs()
        hashing, encoding = self.trip(), self.trip()
        assert hashing and encoding
        if hashing.hash(messages) != cpu.hash(messages):
            raise DeviceError("its hashes differ from the CPU's in the start-up check")
        found = encoding.encode(jobs)
        if found != cpu.encode(jobs) or any(
            each.crc32 not in (None, zlib.crc32(each.payload)) for each in found
        ):
            raise DeviceError("its encodings differ from the CPU's in the start-up check")
