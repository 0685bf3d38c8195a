"""Damaged payloads give DecodeError or bytes of the right size. scripts/sanitize sees any stray access."""

import ctypes
import random

import pytest
import zstandard
from accel.arrays import TEXTURES, base_of, make_job

from ckptfs_accel import Codec, DecodeError, DType, Job, _native, decode, open_backend

SEEDS = {
    **{texture: make_job(DType.F32, texture, 1501, None) for texture in TEXTURES},
    "two blocks": make_job(DType.F8_E5M2, "rare", 66001, None),
    "nested masks": make_job(DType.I16, "rare", 40001, "base"),
    "grouped": make_job(DType.BF16, "weights", 19001, "base"),
    "grouped specials": make_job(DType.BF16, "specials", 700, "base"),
    "wide delta": make_job(DType.WORD64, "weights", 700, "base", trim=3),
    "pair": make_job(DType.F32, "specials", 3000, "twin"),
    "grid": make_job(DType.BF16, "moment", 17000, None),
    "zstd": Job(b"".join(b"step %d, " % step for step in range(500)), DType.BYTES),
}


def exact(data):
    """A copy with no spare byte behind it, so that the sanitizer sees a read of one too many."""
    return memoryview((ctypes.c_ubyte * len(data)).from_buffer_copy(data)).cast("B") if data else b""


def mutate(rng, payload):
    damaged = bytearray(payload)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(damaged), rng.choice([4, 64, 1 << 30])) or 1)
        damaged[at : at + rng.choice([0, 1, 1, 1, 1, 9])] = rng.choice(
            [b"", bytes([rng.randrange(4)]), b"\xff", rng.randbytes(1), rng.randbytes(1), b"\x03\x00" * 4]
        )
    return damaged


@pytest.mark.parametrize("instructions", _native.instruction_sets())  # ends on the default
@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_payload_is_refused_or_has_the_right_size(name, instructions):
    _native.use_instruction_set(instructions)
    job, rng = SEEDS[name], random.Random(name + instructions)
    (encoded,) = open_backend().encode([job])
    base, refused = exact(base_of(job, encoded)), 0
    for _ in range(1500):
        size = len(job.data) if rng.random() < 0.9 else rng.randrange(2 * len(job.data))
        codec = encoded.codec if rng.random() < 0.9 else rng.randrange(-1, 7)
        try:
            assert len(decode(codec, exact(mutate(rng, encoded.payload)), size, base)) == size
        except DecodeError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize("name", SEEDS)
def test_a_cut_or_padded_payload_is_refused(name):
    job = SEEDS[name]
    (encoded,) = open_backend().encode([job])
    payload = bytes(encoded.payload)
    for damaged in [payload + b"\0", payload[:-1], *(payload[:n] for n in range(0, len(payload), 7))]:
        with pytest.raises(DecodeError):
            decode(encoded.codec, exact(damaged), len(job.data), base_of(job, encoded))


@pytest.mark.parametrize(
    ("codec", "payload", "size", "base", "reason"),
    [
        (9, b"\0\0", 0, None, "codec is unknown"),
        (_native.GRID, b"\2\0", 0, b"\1\0\0\0\0", "codec is unknown"),
        (Codec.PLANES, b"\x7f\0", 0, None, "type is unknown"),
        (Codec.PLANES, b"\2\3", 2, None, "out of place"),
        (Codec.PLANES, b"\x82\0" + bytes(4), 4, None, "grid is malformed"),
        (Codec.PLANES, b"\0\0\2\0\1\x12" + bytes(16), 1, None, "plane is malformed"),  # an incomplete code
        (Codec.PLANES, b"\0\0\3\0\1\xff\1\7", 3, None, "plane is malformed"),  # mask bits past the end
        (Codec.PLANES, b"\0\0" + b"\3\0" * 100_000, 8, None, "plane is malformed"),
        (Codec.PLANES, b"\0\0", 1 << 40, None, "outside the limit"),
        (Codec.PLANES, b"\0\0", -1, None, "outside the limit"),
        (Codec.DELTA, b"\0\0\1\0", 4, None, "base is missing"),
        (Codec.DELTA, b"\0\0\1\0", 4, b"abc", "base is missing"),
        (Codec.DELTA, b"\x43" + bytes(32), 4, b"ab", "base is missing"),
        (Codec.DELTA, b"\x42" + bytes(32), 4, b"abcd", "only whole 16-bit"),
        (Codec.PAIR, b"\2\0", 8, b"ab", "twin is missing"),
        (Codec.PAIR, b"\1\0", 8, b"abcd", "only whole fp32"),
        (Codec.ZSTD, zstandard.compress(bytes(1 << 20)), 100, None, "declares another size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_its_reason(codec, payload, size, base, reason):
    with pytest.raises(DecodeError, match=reason):
        decode(codec, payload, size, base)
