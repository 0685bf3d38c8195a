"""Seeded data for the codec's tests."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from ckptfs_accel import Codec, DType, Job

SPECIALS = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-40, 6e-8, 3.4e38], np.float32)
TEXTURES = ("weights", "specials", "moment", "zero rows", "rare", "constant", "skewed", "noise")


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def to_bytes(values, dtype):
    with np.errstate(all="ignore"):
        if dtype in (DType.BF16, DType.WORD16):
            return to_bf16(values).tobytes()
        if dtype.width == 1:
            return values.astype(np.float16).tobytes()[1::2]
        if dtype in (DType.I16, DType.I32, DType.I64):
            return (values * 1000).astype(f"i{dtype.width}").tobytes()
        return values.astype(f"f{dtype.width}").tobytes()


def second_moment(rng, rows, columns):
    factors = np.outer(rng.lognormal(-10, 1, rows), rng.lognormal(0, 1, columns))
    return (factors * rng.lognormal(0, 0.1, factors.shape)).ravel().astype(np.float32)


def make_values(rng, texture, n):
    values = rng.normal(size=n).astype(np.float32)
    if texture == "specials":
        return np.where(rng.random(n) < 0.2, rng.choice(SPECIALS, n), values)
    if texture == "moment":
        return second_moment(rng, n // 200 + 1, 200)[:n]
    if texture == "zero rows":
        return np.where(np.repeat(rng.random(n // 100 + 1) < 0.4, 100)[:n], 0, values)
    if texture == "rare":
        return np.where(rng.random(n) < 0.001, values, 1)
    if texture == "constant":
        return np.full(n, rng.choice(SPECIALS))
    if texture == "skewed":  # makes Huffman trees deeper than the longest code
        return np.exp2(rng.geometric(0.5, n)).astype(np.float32)
    return np.frombuffer(rng.bytes(4 * n), np.float32) if texture == "noise" else values


def make_job(dtype, texture, n, reference, seed=0, start=0, trim=0):
    """`start` puts the bytes at an unaligned address, and `trim` cuts into the first element."""
    rng = np.random.default_rng(seed)
    values = make_values(rng, texture, n)

    def placed(data):
        return memoryview(bytes(start) + data[trim:])[start:]

    with np.errstate(all="ignore"):
        earlier = np.where(rng.random(n) < 0.01, -values, values * np.float32(1.0001))
        base = placed(to_bytes(earlier, dtype)) if reference == "base" else None
        twin = placed(to_bf16(values).tobytes()) if reference == "twin" else None
    return Job(placed(to_bytes(values, dtype)), dtype, base, twin)


def base_of(job, encoded):
    return {Codec.DELTA: job.base, Codec.PAIR: job.twin}.get(encoded.codec)


jobs = st.builds(
    make_job,
    dtype=st.sampled_from([DType.F32, DType.F32, DType.BF16, *DType]),
    texture=st.sampled_from(TEXTURES),
    n=st.integers(0, 300) | st.integers(2000, 20000) | st.sampled_from([65535, 65536, 65537]),
    reference=st.sampled_from([None, "base", "twin"]),
    seed=st.integers(0, 2**32),
    start=st.integers(0, 7),
    trim=st.sampled_from([0, 0, 0, 1, 3]),
)
