import numpy as np
import pytest
from accel.arrays import make_job

from ckptfs_accel import DType, cut_point, digest, guess_dtype, is_zero, same, twin_key


def chunks(data):
    view = memoryview(data)
    while view:
        length = cut_point(view)
        yield view[:length]
        view = view[length:]


def test_an_insertion_changes_only_nearby_chunks():
    data = np.random.default_rng(0).bytes(16 << 20)
    before, after = (
        {digest(c) for c in chunks(d)} for d in (data, data[:5_000_000] + b"new" + data[5_000_000:])
    )
    assert 1 <= len(after - before) <= 2
    sizes = [len(chunk) for chunk in chunks(data)][:-1]
    assert min(sizes) >= 64 << 10
    assert 256 << 10 < np.mean(sizes) < 512 << 10


def test_cuts_are_where_the_specification_puts_them():
    z = np.arange(1, 257, dtype=np.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    data = np.random.default_rng(1).bytes(1 << 20)
    gears = (z ^ z >> 31)[np.frombuffer(data, np.uint8)]
    hashes = sum(gears[(64 << 10) - 1 - age : len(data) - age] << age for age in range(64))
    assert cut_point(data) == (64 << 10) + np.flatnonzero(hashes >> 46 == 0)[0]


def test_cuts_stay_within_bounds():
    assert [cut_point(bytes(size)) for size in (0, 1, 65536, 65537, 3 << 20)] == [0, 1, 65536, 65537, 2 << 20]


@pytest.mark.parametrize("trim", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("dtype", "guess"),
    [
        (DType.BF16, DType.WORD16),
        (DType.F16, DType.WORD16),
        (DType.F32, DType.WORD32),
        (DType.F64, DType.WORD64),
    ],
)
def test_the_width_is_guessed_from_any_start(dtype, guess, trim):
    assert guess_dtype(make_job(dtype, "weights", 50_000, None, trim=trim).data) == guess


@pytest.mark.parametrize(
    "data", [b"", bytes(100_000), np.random.default_rng(0).bytes(100_000), b"epoch 3, " * 9999], ids=len
)
def test_other_data_is_bytes(data):
    assert guess_dtype(data) == DType.BYTES


@pytest.mark.parametrize("n", [1, 31, 32, 1000])
def test_a_master_and_its_copy_share_a_key(n):
    job, other = (make_job(DType.F32, "weights", n, "twin", seed) for seed in (0, 1))
    key = twin_key(job.data, DType.F32)
    assert key == twin_key(job.twin, DType.BF16) == twin_key(job.data[:128], DType.F32, 4 * n)
    assert key != twin_key(other.twin, DType.BF16)
    assert key != twin_key(job.twin, DType.BF16, 2 * n + 2)


def test_some_chunks_can_have_no_twin():
    for args in [
        (bytes(128), DType.I16),
        (b"", DType.F32),
        (bytes(7), DType.F32),
        (bytes(8), DType.F32, 400),
    ]:
        assert twin_key(*args) is None


@pytest.mark.parametrize("size", [1, 100, 16384, 16385, 100_000])
def test_one_byte_is_noticed_anywhere(size):
    assert is_zero(bytes(size))
    assert not same(bytes(size), bytes(size - 1))
    for at in (0, size // 2, size - 1):
        data = bytearray(size)
        data[at] = 1
        assert not is_zero(data)
        assert not same(data, bytes(size))
