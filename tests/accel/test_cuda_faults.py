"""The CUDA back end with no device, a full one, a failing one and a lying one."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from accel.arrays import make_job
from accel.host_cupy import NOT_READY, HostCupy

from ckptfs_accel import AccelError, Codec, DType, Job, _native, open_backend
from ckptfs_accel.cuda import device, tables
from ckptfs_accel.cuda.backend import MIN_MEMORY, CudaBackend
from ckptfs_accel.cuda.samples import sample_jobs
from ckptfs_accel.plan import plan_encoding

CPU = open_backend("cpu")
BATCH = 1 << 20
JOBS = [make_job(DType.F32, "specials", 3000, None), make_job(DType.F32, "weights", 3000, "base")]


@pytest.fixture
def started(install, monkeypatch):
    monkeypatch.setattr(CudaBackend, "_check_against_cpu", lambda self: None)
    return install(devices=2), open_backend("cuda", device=1, memory=MIN_MEMORY)


def check(coder, work=JOBS):
    chunks = [job.data for job in work]
    assert coder.hash(chunks) == CPU.hash(chunks)
    found = coder.encode(work)
    assert found == CPU.encode(work)
    return [each.crc32 is not None for each in found]


def test_the_start_up_check_reaches_every_method_even_with_the_least_memory(started):
    assert {plan_encoding(job).method for job in sample_jobs()} == tables.METHODS
    assert all(check(started[1].begin(BATCH), sample_jobs()))


def test_an_old_cupy_is_named(install):
    install().__version__ = "13.6.0"
    with pytest.raises(AccelError, match=r"CuPy 13\.6\.0 is too old \(upgrade it to 14"):
        open_backend("cuda")


BREAKS = [
    (
        "    code.length[t] = (u8)length;\n    __syncthreads();",
        "code.length[t] = (u8)length;",
        "a race|never",
    ),
    ("if (at >= own && at < stop) lane[at] = (u8)word;\n}", "lane[at] = (u8)word;\n}", "a race"),
    ("atomicXor(&answer.crc, ", "answer.crc ^= (", "a race"),
    ("    if (t == 0) best = 0;", "", "never written"),
    ("if (start % sizeof(T) == 0)", "if (true)", "misaligned"),
    ("bool noise = false;", "bool noise = false; if (t) __syncthreads();", "diverged"),
    ("CRC_OF_BYTE[t]", "CRC_OF_BYTE[t + 1]", "index out of bounds"),
    ("arena + c.spare + ", "arena + (1 << 23) + ", "access out of bounds"),
    ("start / LEAF + t", "t", "wrong hash|hashes differ"),
    ("other < count + (s < t)", "other < count + (s > t)", "encodings differ"),
    ("first ? 0 : ~0u", "0", "encodings differ"),
]


@pytest.mark.parametrize(
    ("right", "wrong", "finding"),
    [BREAKS[0], *(pytest.param(*each, marks=pytest.mark.slow) for each in BREAKS[1:])],
)
def test_a_broken_kernel_is_found_at_the_start(monkeypatch, right, wrong, finding):
    monkeypatch.setitem(
        sys.modules, "cupy", HostCupy(edit=lambda code: code.replace(right, wrong), checked=True)
    )
    with pytest.raises(AccelError, match=finding):
        open_backend("cuda", memory=MIN_MEMORY)


def test_the_stand_in_shows_a_missing_wait_and_a_missing_device(started, monkeypatch):
    cupy, backend = started
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(device.Lane, "enter", lambda self: None)
        with pytest.raises(AccelError, match="another device"):
            pool.submit(check, backend.gpu.trip()).result()
    cupy.misuses.clear()
    monkeypatch.setattr(device.Lane, "wait", lambda self: None)
    with pytest.raises(AccelError, match="wrong"):
        check(backend.gpu.trip())


@pytest.mark.parametrize("mib", [16, 33, 100, 1000])
def test_memory_is_capped(install, monkeypatch, mib):
    monkeypatch.setattr(CudaBackend, "_check_against_cpu", lambda self: None)
    cupy, sizes = install(), []
    monkeypatch.setattr(cupy, "malloc", lambda size: sizes.append(size))
    monkeypatch.setattr(cupy, "hostAlloc", lambda size, flags: None)
    monkeypatch.setattr(device, "_free", lambda *_: None)
    assert open_backend("cuda", memory=mib << 20).batch_bytes > 2 << 20
    assert 0.9 * min(mib, 512) <= sum(sizes) / 2**20 <= min(mib, 512)


def test_a_lane_is_not_used_again_while_any_of_its_bytes_are_held(started):
    _, backend = started
    held = [backend.begin(BATCH).reserve(100)[10:] for _ in range(backend.most_batches)]
    assert check(backend.begin(BATCH)) == [False, False]
    held.pop()
    raw = backend.begin(BATCH)
    (noise := raw.reserve(5000))[:] = np.random.default_rng(0).bytes(5000)
    (kept,) = raw.encode([Job(noise, DType.I8)])
    del raw, noise
    assert check(backend.begin(BATCH)) == [True, True]
    assert kept.payload == np.random.default_rng(0).bytes(5000)


def test_what_has_no_room_or_no_kernel_goes_to_the_cpu_chunk_by_chunk(started, monkeypatch):
    _, backend = started
    small, big = JOBS[1], Job(bytes(3 << 20), DType.F32)
    others = [big, Job(b"text " * 999, DType.BYTES), Job(b"", DType.F32), Job(b"abc", DType.F32)]
    assert check(backend.begin(BATCH), [small, *others, small]) == [True, False, False, False, False, True]
    monkeypatch.setattr(tables, "METHODS", tables.METHODS - {Codec.DELTA})
    assert check(backend.begin(BATCH)) == [True, False]
    zeros = [replace(big, data=bytes(1 << 20)) for _ in range(3)]
    assert [each.crc32 is not None for each in backend.begin(BATCH).encode(zeros)] == [True, True, False]
    assert (backend.name, backend.begin(1000).reserve(1000)) == ("cuda", None)


@pytest.mark.parametrize(
    ("machine", "options", "reason"),
    [
        (None, {}, r"pip install '\.\[cuda13\]'"),
        ({"devices": 0}, {}, "no CUDA-capable device"),
        ({"devices": 2}, {"device": 2}, "has 2 CUDA devices"),
        ({"memory": 40 << 20}, {}, "out of memory"),
        ({}, {"memory": 1 << 20}, "cap is under 16 MiB"),
    ],
)
def test_without_a_usable_device_cuda_is_an_error_and_auto_a_log_line(
    monkeypatch, caplog, machine, options, reason
):
    cupy = None if machine is None else HostCupy(**machine)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert open_backend("auto", **options).name == "cpu"
    assert cupy is None or not (cupy.arenas or cupy.pinned or cupy.streams)
    with pytest.raises(AccelError, match=reason):
        open_backend("cuda", **options)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("status", "reason"), [(214, "uncorrectable ECC error"), (NOT_READY, "not answered")]
)
def test_nothing_is_lost_when_the_device_fails_or_hangs(started, monkeypatch, caplog, status, reason):
    cupy, backend = started
    with pytest.raises(AccelError, match="over the limit"):
        backend.begin(BATCH).encode([Job(bytes(65 << 20), DType.F32)])
    coders = [backend.begin(BATCH) for _ in range(4)]
    (view := coders[0].reserve(len(JOBS[0].data)))[:] = JOBS[0].data
    monkeypatch.setattr(device, "DEADLINE", 0)
    cupy.status = status
    with ThreadPoolExecutor(4) as pool:
        assert not any(any(on_device) for on_device in pool.map(check, coders))
    del coders
    assert view == JOBS[0].data
    assert (backend.name, backend.batch_bytes) == ("cpu", CPU.batch_bytes)
    (line,) = caplog.messages
    assert reason in line and "\n" not in line


@pytest.mark.parametrize(
    ("size", "byte", "reason"),
    [
        (5 * tables.DIGEST.size, tables.DIGEST.size, "wrong hash"),
        (2 * tables.ANSWER.size, 0, "wrong length"),
        (2 * tables.ANSWER.size, 7, "wrong length"),
        (2 * tables.ANSWER.size, 8, "wrong count of NaNs"),
    ],
)
def test_a_wrong_answer_is_caught_and_the_memory_is_given_back(started, caplog, size, byte, reason):
    cupy, backend = started

    def tamper(way, copied):
        if (way, len(copied)) == ("down", size):
            copied[byte] ^= 1

    cupy.tamper = tamper
    assert _native.count_nans(JOBS[0].data, DType.F32) > 1
    assert check(backend.begin(BATCH)) == [False, False]
    assert reason in caplog.text
    assert not (cupy.arenas or cupy.pinned or cupy.streams)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(AccelError, match='must be "cpu", "cuda" or "auto"'):
        open_backend("tpu")
