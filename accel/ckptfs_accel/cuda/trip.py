"""One batch's trip through the device: its chunks go up once, and hashes and payloads come back.

A wrong payload is caught when the caller decodes it. A wrong hash would leave a chunk unreadable, or pass it
off as another. So the device hashes each chunk twice, both hash a probe with every batch, and the CPU hashes
a whole chunk now and then. The device's copy is shown to be right by the payload that was made from it, or
else by `confirms`.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ckptfs_accel import _native
from ckptfs_accel.cpu import carry_out, digest
from ckptfs_accel.cuda import tables
from ckptfs_accel.cuda.device import Lane, device_faults
from ckptfs_accel.cuda.tables import ANSWER, DIGEST, MOST_CHUNKS, Arena, Pass, Placed, aligned
from ckptfs_accel.plan import Plan, plan_encoding, settle
from ckptfs_accel.types import Buffer, Codec, DeviceError, Encoded, Job

PROBE_BYTES = 32 << 10  # from the start of a batch's longest chunk


class Trip:
    """A Coder with a lane of its own. What has no room there, or no kernel, is done on the CPU.

    The lane goes to `release` once the trip and every buffer from `reserve` are gone, so nothing that a
    caller still holds can be written over. `spot_checks` says, chunk by chunk, whether the CPU hashes it too.
    """

    def __init__(
        self, lane: Lane, arena: Arena, release: Callable[[Lane], None], spot_checks: Iterator[bool]
    ) -> None:
        self._lane, self._arena, self._spot_checks = lane, arena, spot_checks
        memory = lane.host_memory()
        weakref.finalize(memory, release, lane).atexit = False
        self._host = memoryview(memory).cast("B")
        self._places: dict[int, tuple[Buffer, int]] = {}  # by id, with the buffer, so that no id is reused
        self._end = 0
        self._uploaded: set[int] = set()
        self._sums: dict[int, int] = {}  # by id

    def reserve(self, size: int) -> memoryview | None:
        if not 0 < size <= min(self._arena.batch_bytes, self._arena.inputs - self._end):
            return None
        view = self._host[self._end : self._end + size]
        self._places[id(view)] = view, self._end
        self._end += aligned(size)
        return view

    def hash(self, chunks: Sequence[Buffer]) -> list[bytes]:
        places = {
            i: at for i, chunk in enumerate(chunks[:MOST_CHUNKS]) if (at := self._place(chunk)) is not None
        }
        if not places:
            return [digest(chunk) for chunk in chunks]
        messages = [(at, len(chunks[i])) for i, at in places.items()]
        probe_at, longest = max(messages, key=lambda message: message[1])
        probe = self._host[probe_at : probe_at + min(longest, PROBE_BYTES)]
        work = tables.hash_pass(self._arena, [*messages, *messages, (probe_at, len(probe))])
        self._start(messages, work)
        known = {
            i: digest(chunk) for i, chunk in enumerate(chunks) if i not in places or next(self._spot_checks)
        }
        answers = list(DIGEST.iter_unpack(self._answers(work)))
        if answers.pop()[0] != digest(probe):
            raise DeviceError("it gave a wrong hash")
        for i, first, second in zip(places, answers, answers[len(places) :], strict=False):
            if first != second or first[0] != known.setdefault(i, first[0]):
                raise DeviceError("it gave a wrong hash")
        self._sums |= {id(chunks[i]): words for i, (_, words) in zip(places, answers, strict=False)}
        return [known[i] for i in range(len(chunks))]

    def confirms(self, chunk: Buffer) -> bool:
        """Compare the sum of the words that the device hashed, which is far quicker than a hash."""
        return id(chunk) not in self._sums or self._sums[id(chunk)] == _word_sum(chunk)

    def encode(self, jobs: Sequence[Job]) -> list[Encoded]:
        plans = [plan_encoding(job) for job in jobs]
        placed = self._place_jobs(jobs, plans)
        if not placed:
            return [self._on_cpu(job, plan) for job, plan in zip(jobs, plans, strict=True)]
        work, payloads = tables.encode_pass(self._arena, list(placed.values()))
        self._start([part for each in placed.values() for part in _inputs(each)], work)
        self._uploaded.clear()  # The kernels write over them.
        done = {i: self._on_cpu(job, plans[i]) for i, job in enumerate(jobs) if i not in placed}
        done.update(zip(placed, self._collect(list(placed.values()), work, payloads), strict=True))
        return [done[i] for i in range(len(jobs))]

    def _place(self, data: Buffer) -> int | None:
        """Return a buffer's offset. One that is not from `reserve` is copied in, if there is room."""
        if id(data) not in self._places:
            if (view := self.reserve(len(data))) is None:
                return None
            np.copyto(np.frombuffer(view, np.uint8), np.frombuffer(data, np.uint8))  # releases the GIL
            self._places[id(data)] = data, self._places[id(view)][1]
        return self._places[id(data)][1]

    def _place_jobs(self, jobs: Sequence[Job], plans: Sequence[Plan]) -> dict[int, Placed]:
        placed, first, second = {}, self._arena.inputs, self._arena.size - self._arena.inputs
        for i, (job, plan) in enumerate(zip(jobs[:MOST_CHUNKS], plans, strict=False)):
            if not tables.is_supported(job, plan):
                continue
            left = first - 2 * tables.payload_bound(job, plan), second - tables.encode_cost(job, plan)
            if min(left) < 0 or (data := self._place(job.data)) is None:
                continue
            if (
                base := self._place(plan.base) if plan.base and plan.codec != Codec.PLANES else 0
            ) is not None:
                placed[i], (first, second) = Placed(job, plan, data, base), left
        return placed

    def _start(self, inputs: Sequence[tuple[int, int]], work: Pass) -> None:
        """Queue the inputs that the device lacks, each an offset and a size, and then the pass."""
        runs: list[range] = []
        for at, size in sorted({part for part in inputs if part[0] not in self._uploaded}):
            start = runs.pop().start if runs and aligned(runs[-1].stop) == at else at
            runs.append(range(start, at + size))
            self._uploaded.add(at)
        table = range(self._arena.inputs, self._arena.inputs + len(work.table))
        with device_faults():
            self._lane.enter()
            self._lane.wait()  # It is idle, unless an exception cut its last trip short.
            self._host[table.start : table.stop] = work.table
            for part in (*runs, table):
                self._lane.upload(part)
            self._lane.clear(work.answers)
            self._lane.launch(work.launches, table.start)
            self._lane.download(work.answers)

    def _answers(self, work: Pass) -> memoryview:
        with device_faults():
            self._lane.wait()
        return self._host[work.answers.start : work.answers.stop]

    def _collect(self, placed: Sequence[Placed], work: Pass, start: int) -> list[Encoded]:
        found, end = [], start
        for each, (at, length, nans, crc) in zip(
            placed, ANSWER.iter_unpack(self._answers(work)), strict=True
        ):
            job, plan = each.job, each.plan
            length += tables.head_size(job, plan)
            if at != end or length > tables.payload_bound(job, plan):
                raise DeviceError("it gave a wrong length")
            if nans and nans != _native.count_nans(job.data, job.dtype):  # No decoding would show this.
                raise DeviceError("it gave a wrong count of NaNs")
            end += length
            found.append((job, plan, self._host[at:end], nans, crc ^ 0xFFFFFFFF))
        with device_faults():
            self._lane.download(range(start, end))
            self._lane.wait()
        return [_settled(*each) for each in found]

    def _on_cpu(self, job: Job, plan: Plan) -> Encoded:
        encoded = carry_out(job, plan)
        return replace(encoded, payload=_copy(job.data)) if encoded.payload is job.data else encoded


def _inputs(placed: Placed) -> Iterator[tuple[int, int]]:
    yield placed.data, len(placed.job.data)
    if placed.plan.base and placed.plan.codec != Codec.PLANES:
        yield placed.base, len(placed.plan.base)


def _settled(job: Job, plan: Plan, payload: memoryview, nans: int, crc32: int) -> Encoded:
    encoded = settle(job, plan, payload, nans)
    return replace(
        encoded, payload=_copy(encoded.payload), crc32=crc32 if encoded.payload is payload else None
    )


def _copy(data: Buffer) -> memoryview:
    """Copy bytes out of a lane, since a pack waits for the link. numpy does so without the GIL."""
    return np.frombuffer(data, np.uint8).copy().data


def _word_sum(data: Buffer) -> int:
    words = len(data) // 8
    return (
        int(np.frombuffer(data, "<u8", words).sum()) + int.from_bytes(data[8 * words :], "little")
    ) % 2**64
