"""Keeps several batches in flight, so that copies, kernels and entropy coding overlap."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import TypeVar

from ckptfs_accel.cpu import CpuBackend, carry_out, digest
from ckptfs_accel.cuda import batches
from ckptfs_accel.cuda.batches import Batch
from ckptfs_accel.cuda.device import Lane, open_lanes
from ckptfs_accel.cuda.samples import sample_jobs, sample_messages
from ckptfs_accel.plan import plan_encoding
from ckptfs_accel.types import Buffer, DeviceError, Encoded, Job

LANES = 8
MIN_MEMORY = 16 << 20
MAX_LANE = 64 << 20  # more would only pin host memory, and two hash kernels cover no longer a message
BATCHES_PER_CALL = 4

T = TypeVar("T")
R = TypeVar("R")


class CudaBackend:
    """Hashes and encodes on a GPU. Whatever goes wrong on the device raises DeviceError."""

    name = "cuda"

    def __init__(self, device: int, memory: int) -> None:
        if memory < MIN_MEMORY:
            raise DeviceError(f"the memory cap is under {MIN_MEMORY >> 20} MiB")
        self._lane_bytes = self.batch_bytes = min(memory // LANES, MAX_LANE)
        self._idle: SimpleQueue[Lane] = SimpleQueue()
        with _device_faults():
            for lane in open_lanes(device, LANES, self._lane_bytes):
                self._idle.put(lane)
        self._check_against_cpu()

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]:
        on_gpu = [batches.hash_cost(chunk) <= self._lane_bytes for chunk in chunks]
        done = self._map(batches.hash_batch, batches.hash_cost, _chosen(chunks, on_gpu))
        return [next(done) if gpu else digest(chunk) for chunk, gpu in zip(chunks, on_gpu, strict=True)]

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]:
        work = [(job, plan_encoding(job)) for job in jobs]
        on_gpu = [
            plan.has_planes and batches.encode_cost((job, plan)) <= self._lane_bytes for job, plan in work
        ]
        done = self._map(batches.encode_batch, batches.encode_cost, _chosen(work, on_gpu))
        return [next(done) if gpu else carry_out(*one) for one, gpu in zip(work, on_gpu, strict=True)]

    def _map(
        self, build: Callable[[list[T]], Batch[R]], cost: Callable[[T], int], items: list[T]
    ) -> Iterator[R]:
        costs = [cost(item) for item in items]
        target = min(self._lane_bytes, max(sum(costs), self._lane_bytes) // BATCHES_PER_CALL)
        with _device_faults():
            return iter(self._run(build(items[g.start : g.stop]) for g in batches.group(costs, target)))

    def _run(self, work: Iterable[Batch[R]]) -> list[R]:
        results: list[R] = []
        flying: deque[tuple[Lane, Batch[R]]] = deque()

        def land() -> Lane:
            lane, batch = flying[0]
            results.extend(batch.results(lane.wait()))
            return flying.popleft()[0]

        try:
            for batch in work:
                try:
                    # A thread waits for a lane only while it holds none, so threads cannot deadlock.
                    lane = self._idle.get(block=not flying)
                except Empty:
                    lane = land()
                flying.append((lane, batch))
                lane.start(batch.layout)
            while flying:
                self._idle.put(land())
        finally:
            for lane, _ in flying:
                with contextlib.suppress(Exception):  # the first fault is already on its way up
                    lane.wait()
                self._idle.put(lane)
        return results

    def _check_against_cpu(self) -> None:
        cpu, messages, jobs = CpuBackend(), sample_messages(), sample_jobs()
        if self.hash(messages) != cpu.hash(messages):
            raise DeviceError("its hashes differ from the CPU's in the start-up check")
        if self.encode(jobs) != cpu.encode(jobs):
            raise DeviceError("its encodings differ from the CPU's in the start-up check")


def _chosen(items: Sequence[T], wanted: Sequence[bool]) -> list[T]:
    return [item for item, want in zip(items, wanted, strict=True) if want]


@contextlib.contextmanager
def _device_faults() -> Iterator[None]:
    """Turn any exception into DeviceError.

    CuPy's errors share no base class, and a missing driver can surface as nearly anything.
    """
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        raise DeviceError(" ".join(f"{type(error).__name__}: {error}".split())[:300]) from error
