"""zstd blocks come apart and go together again exactly. scripts/sanitize sees any stray access."""

import contextlib
import os
import random

import numpy as np
import pytest
import zstandard
from accel.arrays import make_job
from accel.test_fuzz import exact, mutate

from ckptfs_accel import DecodeError, DType, frames

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))


def contents(size):
    rng = np.random.default_rng(size)
    return {
        "fp32": bytes(make_job(DType.F32, "weights", size // 4, None).data),
        "bf16 zero rows": bytes(make_job(DType.BF16, "zero rows", size // 2, None).data),
        "skewed": bytes(make_job(DType.F32, "skewed", size // 4, None).data),
        "text": b"".join(b"step %d, loss %.3f\n" % (n, rng.random()) for n in range(size // 20)),
        "few symbols": rng.integers(0, 5, size, "u1").tobytes(),
        "noise": rng.bytes(size),
        "zeros": bytes(size),
        "repeats": b"".join(b"\1" * rng.integers(1, 2 << n % 17) + rng.bytes(3) for n in range(99))[:size],
    }


def streamed(data, piece, **options):
    writer = zstandard.ZstdCompressor(**options).compressobj()
    parts = [
        writer.compress(data[at : at + piece]) + writer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for at in range(0, len(data), piece)
    ]
    return b"".join(parts) + writer.flush()


def runs_of(packed, stride):
    start, at = frames.Start(), 0
    while at < len(packed):
        size, content, following = frames.scan(packed[at:], start, stride)
        assert size
        yield packed[at : at + size], start, content
        start, at = following, at + size


def rebuilt(blocks, start):
    content, skeleton = frames.expand(exact(blocks), start)
    return frames.rebuild(exact(skeleton), start.state, exact(content[start.skew :]), len(blocks))


@pytest.mark.parametrize("level", [-3, 1, 3, 9, 16])
def test_every_run_gives_its_content_and_is_rebuilt_without_the_others(level):
    for name, data in (contents(280_000) | {f"{k} 2": v for k, v in contents(200).items()}).items():
        whole = zstandard.compress(data, level)
        assert frames.expand(whole, frames.Start()).content == data, name
        packed = whole + streamed(data, 30_001, level=level, write_checksum=True)
        parts = []
        for blocks, start, size in runs_of(packed, 100_000):
            assert sum(map(len, parts)) % 100_000 == start.skew
            parts.append(frames.expand(blocks, start).content[start.skew :])
            assert len(parts[-1]) == size and rebuilt(blocks, start) == blocks, name
        found = np.frombuffer(b"".join(parts), "u1")
        assert ((found == np.frombuffer(2 * data, "u1")) | (found == 0)).all(), name


def test_a_skeleton_of_weights_is_tiny():
    packed = zstandard.compress(contents(1 << 20)["fp32"], 1)
    assert len(frames.expand(packed, frames.Start()).skeleton) < 0.002 * len(packed)


def test_a_scan_stops_before_what_it_cannot_follow():
    data = contents(300_000)["text"]
    packed = zstandard.compress(data, 1)
    assert frames.scan(packed + b"no frame", frames.Start(), 1 << 20)[:2] == (len(packed), len(data))
    assert 0 < frames.scan(packed[:-1], frames.Start(), 1 << 20)[1] < len(data)
    trained = zstandard.train_dictionary(2000, data.splitlines()[:3000])
    assert (
        frames.scan(zstandard.ZstdCompressor(dict_data=trained).compress(data), frames.Start(), 1 << 20)[0]
        == 0
    )


def test_content_past_the_limit_is_refused():
    with pytest.raises(DecodeError, match="malformed"):
        frames.expand(zstandard.compress(bytes(frames.MAX_CONTENT + 1)), frames.Start())


@pytest.mark.parametrize("level", [1, 16])
@pytest.mark.parametrize("name", list(contents(100)))
def test_fuzz(name, level):
    """Whatever is accepted is rebuilt exactly, and no damaged part makes a result of another size."""
    rng, accepted = random.Random(name), 0
    data = contents(6000)[name]
    seeds = [
        *runs_of(streamed(data, 900, level=level), 2500),
        *runs_of(zstandard.compress(data, level), 9000),
    ]
    for _ in range(ROUNDS):
        blocks, start, _ = rng.choice(seeds)
        content, skeleton = frames.expand(blocks, start)
        state = bytes(mutate(rng, start.state)) if rng.random() < 0.2 else start.state
        damaged, other = bytes(mutate(rng, blocks)), start._replace(state=state)
        size, _, _ = frames.scan(exact(damaged), other, 1 << 20)
        for run in (damaged, damaged[:size]):
            try:
                frames.expand(exact(run), other)
            except DecodeError:
                continue
            assert rebuilt(run, other) == run
            accepted += bool(run)
        parts = [skeleton, bytes(content[start.skew :])]
        which = rng.randrange(2)
        parts[which] = mutate(rng, parts[which])
        with contextlib.suppress(DecodeError):
            assert len(frames.rebuild(exact(parts[0]), state, exact(parts[1]), len(blocks))) == len(blocks)
    assert 0 < accepted < 2 * ROUNDS
