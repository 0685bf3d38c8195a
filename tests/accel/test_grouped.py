"""Deltas that list their changes by the base's exponent, and rounding between precisions."""

import numpy as np
import pytest
from accel.arrays import base_of, to_bf16

from accel import reference
from ckptfs_accel import Codec, DType, Job, _native, decode, delta_ratio, narrow, same, widen
from ckptfs_accel.cpu import CpuBackend


def encode(job):
    (encoded,) = CpuBackend().encode([job])
    assert same(decode(encoded.codec, encoded.payload, len(job.data), base_of(job, encoded)), job.data)
    return encoded


def updated(dtype, count, step):
    """The copy of masters that have moved a little, and the copy before."""
    rng = np.random.default_rng(0)
    base = narrow(rng.normal(0, 0.02, count).astype("f4").tobytes(), dtype)
    masters = (
        np.frombuffer(widen(base), "f4")
        if dtype == DType.F16
        else (np.frombuffer(base, "u2").astype("u4") << 16).view("f4")
    )
    return Job(narrow((masters + rng.normal(0, step, count).astype("f4")).tobytes(), dtype), dtype, base)


@pytest.mark.parametrize(("dtype", "step"), [(DType.BF16, 1e-6), (DType.F16, 1e-7)])
def test_small_updates_cost_far_less_than_in_planes(dtype, step):
    job = updated(dtype, 1 << 19, step)
    encoded = encode(job)
    assert encoded.codec == Codec.DELTA
    assert len(encoded.payload) < 0.75 * len(_native.encode(job.data, dtype, Codec.DELTA, 0, job.base)[0])
    ratio = len(encoded.payload) / encoded.standalone
    assert delta_ratio(job.data, job.base, dtype) == pytest.approx(ratio, rel=0.5)


@pytest.mark.parametrize("instructions", _native.instruction_sets())  # ends on the default
@pytest.mark.parametrize(("count", "share"), [(1, 0), (65, 0.1), (70_001, 0.25), ((1 << 19) + 77, 0.001)])
@pytest.mark.parametrize("one_group", [False, True])
def test_any_bits_survive_and_follow_the_specification(count, share, one_group, instructions):
    _native.use_instruction_set(instructions)
    rng = np.random.default_rng(count)
    base = rng.integers(0, 1 << 16, count, "u2") & (0xF87F if one_group else 0xFFFF)
    data = np.where(rng.random(count) < share, rng.integers(0, 1 << 16, count, "u2"), base).tobytes()
    payload = _native.encode_grouped(data, DType.BF16, base.tobytes())
    if count < 100:
        assert payload is None or decode(Codec.DELTA, payload, len(data), base.tobytes()) == data
        return
    for decoder in (decode, reference.decode):
        assert decoder(Codec.DELTA, payload, len(data), base.tobytes()) == data


def test_a_chunk_that_changed_wherever_the_sample_does_not_look_is_still_stored():
    rng, count = np.random.default_rng(0), 1 << 19
    base, data = rng.integers(0, 1 << 16, (2, count), "u2")
    for first in range(0, 2048, 8):
        at = first * count // 2048 + ((first * 0x9E3779B1 & 0xFFFFFFFF) >> 8) % (count // 256 - 7)
        data[at : at + 8] = base[at : at + 8]
    job = Job(data.tobytes(), DType.BF16, base.tobytes())
    assert _native.estimate_grouped(job.data, job.dtype, job.base)[1] == 0
    assert _native.encode_grouped(job.data, job.dtype, job.base) is None
    assert encode(job).nans == reference.count_nans(job.data, job.dtype)


def test_fp16_is_converted_as_numpy_does_it():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    wide = np.frombuffer(widen(halves.tobytes()), "f4")
    assert np.array_equal(wide, halves.astype("f4"), equal_nan=True)
    near = (wide.view("u4")[:, None] + np.array([0, 1, 0xFFF, 0x1000, 0x1001], "u4")).ravel()
    subnormal_ties = ((np.arange(1100) + 0.5) * 2.0**-24).astype("f4").view("u4")
    masters = np.concatenate(
        [near, subnormal_ties, np.random.default_rng(0).integers(0, 1 << 32, 10**5, "u4")]
    )
    numbers = ~np.isnan(masters.view("f4"))
    found = np.frombuffer(narrow(masters.tobytes(), DType.F16), "u2")
    with np.errstate(all="ignore"):
        assert np.array_equal(found[numbers], masters.view("f4").astype("f2").view("u2")[numbers])
    assert set(found[~numbers]) == {0x7E00, 0xFE00}
    assert narrow(masters.tobytes(), DType.BF16) == to_bf16(masters.view("f4")).tobytes()
