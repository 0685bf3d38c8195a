import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from accel.arrays import TEXTURES, base_of, jobs, make_job, second_moment, seeded, to_bf16, to_bytes
from hypothesis import example, given

from accel import reference
from ckptfs_accel import (
    DELTA_THRESHOLD,
    AccelError,
    Codec,
    DType,
    Job,
    _native,
    decode,
    delta_ratio,
    open_backend,
    same,
)
from ckptfs_accel.types import MAX_CHUNK

CPU = open_backend("cpu")
N = 100_000


def encode(job):
    (encoded,) = CPU.encode([job])
    assert same(decode(encoded.codec, encoded.payload, len(job.data), base_of(job, encoded)), job.data)
    return encoded


def share(job):
    return len(encode(job).payload) / len(job.data)


@seeded(150)
@given(jobs)
@example(make_job(DType.F32, "moment", 70001, None))
@example(make_job(DType.BF16, "moment", 70001, None))
@example(make_job(DType.F32, "specials", 70001, "twin"))
def test_the_reference_reads_what_native_code_writes(job):
    encoded = encode(job)
    assert len(encoded.payload) <= min(len(job.data), encoded.standalone)
    assert encoded.nans == reference.count_nans(job.data, job.dtype)
    if encoded.codec >= Codec.PLANES:
        assert (
            reference.decode(encoded.codec, encoded.payload, len(job.data), base_of(job, encoded)) == job.data
        )


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("codec", [Codec.PLANES, Codec.DELTA])
def test_every_bit_pattern_survives_against_an_unrelated_base(dtype, codec):
    rng = np.random.default_rng(0)
    data, base = rng.permutation(65536).astype("u2").tobytes() + b"odd", rng.bytes(131075)
    payload, nans = _native.encode(data, dtype, codec, 0, base)
    assert (
        decode(codec, payload, len(data), base) == reference.decode(codec, payload, len(data), base) == data
    )
    assert nans == reference.count_nans(data, dtype)


def test_every_instruction_set_writes_and_reads_the_same_bytes():
    kinds = [(DType.F32, "twin"), *((dtype, base) for dtype in DType for base in (None, "base"))]
    work = [make_job(dtype, texture, 17003, base, start=1) for dtype, base in kinds for texture in TEXTURES]
    expected = [encode(job) for job in work]
    for name in _native.instruction_sets():  # ends on the one in use before
        _native.use_instruction_set(name)
        assert [encode(job) for job in work] == expected, name


def test_threads_do_not_disturb_each_other():
    work = [make_job(DType.F32, texture, N, base) for texture in TEXTURES for base in (None, "base", "twin")]
    work.append(Job(b"some text, " * N, DType.BYTES))
    expected = [encode(job) for job in work]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(encode, work * 4)) == expected * 4


def test_a_result_stays_intact_while_memory_is_recycled():
    job = make_job(DType.F32, "weights", N, None)
    kept = memoryview(decode(Codec.PLANES, encode(job).payload, len(job.data), None))[8:]
    for seed in range(3):
        encode(make_job(DType.F32, "weights", N, None, seed + 1))
    assert kept == job.data[8:]


def test_a_master_costs_its_low_half_and_little_more():
    job = make_job(DType.F32, "weights", N, "twin")
    assert encode(job).codec == Codec.PAIR
    assert share(job) < 0.502
    exceptions = np.frombuffer(job.twin, "u2").copy()
    exceptions[::500] ^= 0xFFFF
    assert share(Job(job.data, DType.F32, twin=exceptions.tobytes())) < 0.51


def test_a_twin_comes_before_a_base():
    job = make_job(DType.F32, "weights", N, "base")
    twin = to_bf16(np.frombuffer(job.data, "f4")).tobytes()
    assert encode(Job(job.data, DType.F32, job.base, twin)).codec == Codec.PAIR


def test_references_that_do_not_fit_or_pay_are_ignored():
    job, other = (make_job(DType.F32, "weights", N, "twin", seed) for seed in (0, 1))
    for base, twin in [(other.data, other.twin), (job.data[4:], job.twin[2:]), (b"", b"")]:
        assert encode(Job(job.data, DType.F32, base, twin)) == encode(Job(job.data, DType.F32))
    assert delta_ratio(job.data, job.data[4:], DType.F32) > 1


@pytest.mark.parametrize(("step", "codec"), [(1e-5, Codec.DELTA), (1e-3, Codec.DELTA), (0.1, Codec.PLANES)])
def test_a_delta_is_used_only_where_it_pays(step, codec):
    rng = np.random.default_rng(0)
    before = rng.normal(size=N)
    base, data = (x.astype("f4").tobytes() for x in (before, before + rng.normal(scale=step, size=N)))
    encoded, alone = encode(Job(data, DType.F32, base)), len(encode(Job(data, DType.F32)).payload)
    ratio = delta_ratio(data, base, DType.F32)
    assert encoded.codec == codec
    assert (ratio < DELTA_THRESHOLD) == (codec == Codec.DELTA)
    assert encoded.standalone == pytest.approx(alone, rel=0.02)
    assert len(_native.encode(data, DType.F32, Codec.DELTA, 0, base)[0]) == pytest.approx(
        ratio * alone, rel=0.03
    )


@pytest.mark.parametrize("columns", [384, 1000, 1536, 4096])
@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
def test_a_second_moment_is_predicted_whatever_its_row_length(dtype, columns):
    rng = np.random.default_rng(columns)
    values = second_moment(rng, (1 << 18) // columns, columns)
    data = to_bytes(values, dtype)
    assert int.from_bytes(_native.fit_grid(data, dtype)[:2], "little") == columns
    saved = share(Job(to_bytes(rng.permutation(values), dtype), dtype)) - share(Job(data, dtype))
    assert saved * 8 * dtype.width > 2  # bits an element


@pytest.mark.parametrize(
    ("job", "codec", "most"),
    [
        (Job(bytes(4 * N), DType.F32), Codec.PLANES, 0.0001),
        (Job(bytes(N), DType.BYTES), Codec.PLANES, 0.0001),
        (Job(np.random.default_rng(0).bytes(N), DType.BYTES), Codec.RAW, 1),
        (Job(np.random.default_rng(0).bytes(N), DType.WORD32), Codec.RAW, 1),
        (Job(b'{"loss": 0.25}, ' * N, DType.BYTES), Codec.ZSTD, 0.01),
        (Job(np.tile(np.arange(512), 200).tobytes(), DType.I64), Codec.ZSTD, 0.01),
        (make_job(DType.F32, "weights", N, None), Codec.PLANES, 0.835),
        (make_job(DType.BF16, "weights", N, None), Codec.PLANES, 0.67),
        (make_job(DType.WORD16, "weights", N, None, trim=1), Codec.PLANES, 0.67),
        (make_job(DType.F32, "zero rows", N, None), Codec.PLANES, 0.56),
    ],
)
def test_each_kind_of_data_gets_its_codec(job, codec, most):
    assert encode(job).codec == codec
    assert share(job) <= most


def test_a_chunk_past_the_limit_is_refused():
    with pytest.raises(AccelError, match="over the limit of 64 MiB"):
        CPU.encode([Job(bytes(MAX_CHUNK + 1), DType.F32)])


def test_the_cpu_back_end_imports_nothing_heavy():
    script = "import sys, ckptfs_accel; ckptfs_accel.open_backend(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
