"""The CUDA back end against the blake3 package and the CPU codec: on the host, and on a GPU if any."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from accel.arrays import TEXTURES, jobs, make_job, seeded
from accel.host_cupy import HostCupy
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from ckptfs_accel import AccelError, Codec, DType, Job, _native, open_backend
from ckptfs_accel.backends import FallingBack
from ckptfs_accel.cuda import batches, timing
from ckptfs_accel.cuda.backend import MIN_MEMORY, CudaBackend
from ckptfs_accel.cuda.batches import TILE_BYTES
from ckptfs_accel.cuda.samples import sample_jobs
from ckptfs_accel.plan import plan_encoding

CPU = open_backend("cpu")
NOISE = memoryview(np.random.default_rng(0).bytes(5 << 20))


@pytest.fixture(scope="module", params=["host", pytest.param("device", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "host":
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cupy", HostCupy())
            return open_backend("cuda", memory=64 << 20)
    wanted = os.environ.get("CKPTFS_TEST_GPU")
    try:
        return open_backend("cuda", int(wanted or 0))
    except AccelError as error:
        (pytest.fail if wanted else pytest.skip)(str(error))


@pytest.fixture
def install(monkeypatch):
    def install(**options):
        monkeypatch.setitem(sys.modules, "cupy", HostCupy(**options))
        return sys.modules["cupy"]

    return install


def check_hashes(backend, lengths):
    messages = [NOISE[i % 7 :][:length] for i, length in enumerate(lengths)]
    found = backend.hash(messages)
    assert [len(m) for m, digest in zip(messages, found, strict=True) if digest != blake3(m).digest()] == []


def check_encodings(backend, work):
    pairs = zip(backend.encode(work), CPU.encode(work), strict=True)
    assert [index for index, (ours, cpus) in enumerate(pairs) if ours != cpus] == []


def around(boundaries):
    return [boundary + step for boundary in boundaries for step in (-1, 0, 1)]


def test_hashes_of_every_length_up_to_two_leaves(gpu):
    check_hashes(gpu, range(2048 + 66))


def test_hashes_around_tree_boundaries(gpu):
    check_hashes(
        gpu, around(1024 * n for n in [*range(3, 18), 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257])
    )
    check_hashes(gpu, around(TILE_BYTES * n for n in [*range(1, 10), 16]))


def test_every_type_and_codec_matches_the_cpu(gpu):
    kinds = [(DType.F32, "twin"), *((dtype, base) for dtype in DType for base in (None, "base"))]
    check_encodings(
        gpu, [make_job(dtype, texture, 2500, base) for dtype, base in kinds for texture in TEXTURES]
    )


def test_encodings_around_block_boundaries(gpu):
    for n in around([_native.BLOCK, 2 * _native.BLOCK]):
        check_encodings(gpu, [*sample_jobs(n), make_job(DType.BF16, "moment", n, None)])


@seeded(30)
@given(work=st.lists(jobs, max_size=6))
def test_any_batch_matches_the_cpu(gpu, work):
    check_encodings(gpu, work)


def test_more_threads_than_lanes(gpu):
    def call(seed):
        check_hashes(gpu, [700_000 + seed] * 6)
        check_encodings(gpu, [make_job(DType.F32, "weights", 20_000, "base", seed)])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(call, range(12)))


def test_the_start_up_check_reaches_every_method():
    methods = {plan_encoding(job).method for job in sample_jobs()}
    assert methods == {Codec.PLANES, Codec.DELTA, Codec.PAIR, _native.GRID}


@seeded(50)
@given(st.lists(jobs, min_size=1, max_size=3))
def test_a_batch_takes_no_more_than_its_cost(some):
    work, chunks = [(job, plan_encoding(job)) for job in some], [job.data for job in some]
    assert batches.encode_batch(work).layout.end <= sum(map(batches.encode_cost, work))
    assert batches.hash_batch(chunks).layout.end <= sum(map(batches.hash_cost, chunks))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("tile.first_leaf + t", "t"),
        ("p * block.n + i]", "p * block.n + (i ^ 1)]"),
        ("counts[p * 256 + byte]", "counts[p * 256 + (byte ^ 1)]"),
    ],
)
def test_a_broken_kernel_fails_the_start_up_check_and_these_tests(install, monkeypatch, right, wrong):
    install(edit=lambda code: code.replace(right, wrong))
    with pytest.raises(AccelError, match="differ from the CPU's"):
        open_backend("cuda", memory=MIN_MEMORY)
    monkeypatch.setattr(CudaBackend, "_check_against_cpu", lambda self: None)
    broken = open_backend("cuda", memory=MIN_MEMORY)
    with pytest.raises(AssertionError):
        check_hashes(broken, around([TILE_BYTES]))
        test_encodings_around_block_boundaries(broken)


def test_memory_is_capped_and_batches_overlap(install):
    cupy = install(devices=2)
    backend = open_backend("cuda", device=1, memory=MIN_MEMORY)
    cupy.most_in_flight = cupy.launches = 0
    check_hashes(backend, [1 << 20] * 20)
    assert (cupy.device, cupy.allocated) == (1, MIN_MEMORY)
    assert cupy.most_in_flight > 1
    assert cupy.launches >= 20


def test_chunks_too_big_for_the_cap_or_not_for_planes_stay_on_the_cpu(install):
    install()
    backend = open_backend("cuda", memory=MIN_MEMORY)
    check_hashes(backend, [10, 3 << 20, 20])
    big, small = (make_job(DType.F32, "weights", n, "base") for n in (1 << 18, 1000))
    check_encodings(backend, [small, big, Job(b"text " * 999, DType.BYTES), Job(b"", DType.F32), small])


@pytest.mark.parametrize(
    ("machine", "options", "reason"),
    [
        (None, {}, r"pip install '\.\[cuda\]'"),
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
    assert cupy is None or cupy.allocated == 0
    with pytest.raises(AccelError, match=reason):
        open_backend("cuda", **options)
    assert len(caplog.messages) == 1


def test_auto_loses_nothing_when_the_device_fails_in_use(install, caplog):
    cupy = install()
    backend = open_backend("auto", memory=MIN_MEMORY)
    with pytest.raises(AccelError, match="over the limit"):
        backend.encode([Job(bytes(65 << 20), DType.F32)])
    assert backend.name == "cuda"
    cupy.fault = "cudaErrorECCUncorrectable:\nuncorrectable ECC error"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: check_encodings(backend, sample_jobs(seed=seed)), range(4)))
    check_hashes(backend, [5000])
    assert (backend.name, backend.batch_bytes) == ("cpu", CPU.batch_bytes)
    assert cupy.allocated == 0
    (line,) = caplog.messages
    assert "uncorrectable ECC error" in line
    assert "\n" not in line


def test_a_later_fault_does_not_stop_cuda_either(install):
    cupy = install()
    backend = open_backend("cuda", memory=MIN_MEMORY)
    cupy.fault = "cudaErrorLaunchFailure"
    check_hashes(backend, [5000])
    assert backend.name == "cpu"


def test_a_wrong_hash_after_start_up_is_caught(caplog):
    silent = SimpleNamespace(hash=lambda chunks: [bytes(32)] * len(chunks))
    check_hashes(FallingBack(silent, 0), [5000, 70])
    assert "wrong hash" in caplog.text


def test_an_unknown_back_end_is_refused():
    with pytest.raises(AccelError, match='must be "cpu", "cuda" or "auto"'):
        open_backend("tpu")


def test_timing_reports_both_back_ends(install, monkeypatch, capsys):
    install()
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "CHUNK_ELEMENTS", 50_000)
    timing.main(["--mib", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert {("cpu", "1"), ("cuda", "1")} <= {(name, threads) for name, threads, _, _ in rows}
