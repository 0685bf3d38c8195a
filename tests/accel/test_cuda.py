"""The kernels against the blake3 package, zlib and the CPU codec: on the host, and on a GPU if any."""

import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from accel.arrays import TEXTURES, jobs, make_job, seeded
from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from ckptfs_accel import Codec, DType, Job, _native, open_backend
from ckptfs_accel.cpu import carry_out
from ckptfs_accel.cuda import tables, trip
from ckptfs_accel.cuda.samples import sample_jobs
from ckptfs_accel.cuda.tables import TILE_BYTES
from ckptfs_accel.plan import Plan, plan_encoding

CPU = open_backend("cpu")
NOISE = memoryview(np.random.default_rng(0).bytes(5 << 20))
BLOCK = _native.BLOCK
GRID_TYPES = (DType.BF16, DType.WORD16, DType.WORD32)


def check_hashes(gpu, lengths):
    messages, coder = [NOISE[i % 7 :][:length] for i, length in enumerate(lengths)], gpu.gpu.trip()
    found = coder.hash(messages)
    assert [len(m) for m, digest in zip(messages, found, strict=True) if digest != blake3(m).digest()] == []
    assert all(map(coder.confirms, messages))
    assert len(coder._sums) == sum(map(bool, lengths)), "some were hashed on the CPU"


def check_encodings(gpu, work):
    found = gpu.gpu.trip().encode(work)
    assert [i for i, pair in enumerate(zip(found, CPU.encode(work), strict=True)) if pair[0] != pair[1]] == []
    for job, encoded in zip(work, found, strict=True):
        on_device = encoded.codec != Codec.RAW and plan_encoding(job).method in tables.METHODS
        assert encoded.crc32 == (zlib.crc32(encoded.payload) if on_device else None)


def check_planes(gpu, monkeypatch, planes):
    """Code each as the low plane of 16-bit integers, whatever the planner would say. Returns their forms."""
    work = [Job(plane.astype(np.uint8).astype("<u2").tobytes(), DType.I16) for plane in planes]
    monkeypatch.setattr(trip, "plan_encoding", lambda job: Plan(Codec.PLANES, 0))
    found, wanted = gpu.gpu.trip().encode(work), [carry_out(job, Plan(Codec.PLANES, 0)) for job in work]
    assert [i for i, (ours, cpus) in enumerate(zip(found, wanted, strict=True)) if ours != cpus] == []
    coded = [each for each in found if each.codec == Codec.PLANES]
    assert [each.crc32 for each in coded] == [zlib.crc32(each.payload) for each in coded]
    return [bytes(each.payload[2:]) for each in coded]


def around(boundaries):
    return [boundary + step for boundary in boundaries for step in (-1, 0, 1)]


def test_hashes_of_short_messages(gpu):
    check_hashes(gpu, [*range(200), *range(950, 1100), *range(1980, 2048 + 66)])


def test_hashes_around_tree_boundaries(gpu):
    check_hashes(gpu, around(1024 * n for n in [*range(3, 18), 31, 32, 33, 64, 127, 129, 257]))
    check_hashes(gpu, [*around([TILE_BYTES, 2 * TILE_BYTES]), 5 * TILE_BYTES + 1, 7 * TILE_BYTES])


@pytest.mark.slow(on="host")
def test_hashes_of_every_length_and_tree(gpu):
    check_hashes(gpu, range(2048 + 66))
    for tiles in [*range(3, 10), 16]:
        check_hashes(gpu, around([tiles * TILE_BYTES]))


def test_every_type_and_codec_matches_the_cpu(gpu):
    kinds = [(DType.F32, "twin"), *((dtype, base) for dtype in DType for base in (None, "base"))]
    work = [make_job(dtype, texture, 2500, base) for dtype, base in kinds for texture in TEXTURES]
    check_encodings(
        gpu, [*work, *(make_job(DType.WORD64, "weights", 2500, "base", trim=n) for n in range(8))]
    )


@pytest.mark.slow(on="host")
def test_encodings_around_block_boundaries(gpu):
    for n in around([BLOCK, 2 * BLOCK]):
        check_encodings(gpu, [*sample_jobs(n), *(make_job(t, "moment", n, None) for t in GRID_TYPES)])
    check_encodings(gpu, sample_jobs(8 * BLOCK)[:4])


def test_every_form_of_plane(gpu, monkeypatch):
    rng = np.random.default_rng(1)
    planes = {
        b"\0": rng.integers(0, 256, BLOCK),
        b"\1\7": np.full(BLOCK, 7),
        b"\2\1": rng.geometric(0.5, BLOCK),  # deeper than the longest code
        b"\2\0\1": rng.integers(0, 2, 999),
        b"\2\0\xff": np.minimum(rng.integers(0, 400, BLOCK), 255) * (np.arange(BLOCK) % 2),
        b"\3\0\3\0\3\0\2": np.arange(BLOCK) % 30_000 == 9,
        b"\3\0\3": np.where(np.arange(BLOCK) % 4096 < 1024, 0, rng.integers(1, 9, BLOCK)),
    }
    coded = check_planes(gpu, monkeypatch, planes.values())
    assert [found[: len(start)] for start, found in zip(planes, coded, strict=True)] == list(planes)
    # The sample misleads here: sparse or Huffman coding is tried, and comes out longer than the plane.
    sampled = (np.arange(256)[:, None] * (BLOCK - 8) // 255 + np.arange(8)).ravel()
    misleading = [rng.permutation(BLOCK) % 256 for _ in range(2)]
    misleading[0][sampled[:120]] = 0
    misleading[1][sampled] %= 128
    assert [found[0] for found in check_planes(gpu, monkeypatch, misleading)] == [0, 0]


def test_planes_of_many_lengths_and_on_the_verge_of_each_form(gpu, monkeypatch):
    rng = np.random.default_rng(2)
    lengths = [*range(1, 10), *around([64, 256, 2048]), 40, 5001]
    planes = [rng.geometric(p, n) for n in lengths for p in (0.3, 0.7, 0.995)]
    planes += [rng.integers(0, symbols, 3000) for symbols in range(226, 246)]
    assert {found[0] for found in check_planes(gpu, monkeypatch, planes)} == {0, 1, 2, 3}


@pytest.mark.slow(on="host")
def test_random_planes(gpu, monkeypatch):
    rng = np.random.default_rng(3)

    def plane():
        n, odds = int(2 ** rng.uniform(0, 16.1)), rng.dirichlet(np.full(256, 10 ** rng.uniform(-3, 1.3)))
        symbols, run = rng.choice(256, n, p=odds), int(2 ** rng.uniform(0, 12))
        return np.where(np.repeat(rng.random(n // run + 1), run)[:n] < rng.uniform(-1, 1), 0, symbols)

    for _ in range(4):
        check_planes(gpu, monkeypatch, [plane() for _ in range(300)])


@seeded(15)
@given(work=st.lists(jobs, max_size=6))
def test_any_batch_matches_the_cpu(gpu, work):
    check_encodings(gpu, work)


def test_more_threads_than_lanes(gpu):
    def batch(seed):
        work, coder = [make_job(DType.F32, "weights", 9000, "base", seed)], gpu.begin(1 << 20)
        assert coder.hash([work[0].data]) == CPU.hash([work[0].data])
        assert coder.encode(work) == coder.encode(work) == CPU.encode(work)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(batch, range(24)))


@seeded(50)
@given(st.lists(jobs, min_size=1, max_size=3))
def test_a_pass_takes_no_more_than_its_cost(some):
    work = [(job, plan) for job in some if tables.is_supported(job, plan := plan_encoding(job))]
    arena = tables.Arena(8 << 20)
    if work:
        laid_out, _ = tables.encode_pass(arena, [tables.Placed(*each, 0, 0) for each in work])
        assert laid_out.end - arena.inputs <= sum(tables.encode_cost(*each) for each in work)
