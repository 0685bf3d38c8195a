"""The packer with the CUDA back end."""

import zlib
from contextlib import closing
from itertools import chain, repeat

import numpy as np
import pytest
from support.dataplane import Node, bf16, directory, drift, noise, safetensors, weights

from ckptfs.repository.chunks import Chunk
from ckptfs.repository.encryption import VolumeKey
from ckptfs.repository.packs import PackBuilder
from ckptfs_accel import Codec, open_backend
from ckptfs_accel.cuda.backend import MIN_MEMORY, CudaBackend
from ckptfs_accel.cuda.tables import DIGEST
from ckptfs_accel.cuda.trip import PROBE_BYTES


@pytest.fixture
def node(tmp_path):
    with closing(Node(tmp_path / "node", directory(tmp_path / "remote"))) as node:
        yield node


@pytest.fixture
def started(install, monkeypatch):
    monkeypatch.setattr(CudaBackend, "_check_against_cpu", lambda self: None)
    return install(), open_backend("cuda", memory=MIN_MEMORY)


def two_saves(count=40_000):
    frozen, zeros = bf16(weights(2, count)), np.zeros(count, "<f4")
    random = np.frombuffer(noise(4 * count), "<f4")
    return [
        safetensors(copy=bf16(m), frozen=frozen, master=m, zeros=zeros, random=random, other=m[::-1] * 3)
        for m in (weights(0, count), drift(weights(0, count), 1))
    ]


def pack(node, backend, data):
    source = node.add(data)
    assert node.packer(backend).pack([source]) == {}
    assert node.column(source, "stored")
    assert node.restore(source) == data
    return source


def stored(node, source):
    places = node.index.locate([extent.hash for extent in node.index.extents(source.version)])
    return {
        hash: (chunk.codec, chunk.base, chunk.nans, node.remote.get(name, chunk.start, chunk.length))
        for hash, (name, chunk) in places.items()
    }


def test_the_gpu_stores_the_same_bytes_as_the_cpu(gpu, node, tmp_path, request):
    put, sums = node.remote.put, []

    def summing(key, data, **options):
        sums.append((len(data._crcs), data.crc32() == zlib.crc32(bytes(data))))
        put(key, data, **options)

    node.remote.put = summing
    with closing(Node(tmp_path / "peer", directory(tmp_path / "peer-remote"))) as peer:
        for data in two_saves(40_000 if "host" in request.node.name else 9_000_001):
            found = stored(node, pack(node, gpu, data))
            assert found == stored(peer, pack(peer, open_backend(), data))
    assert {each[0] for each in found.values()} >= {Codec.RAW, Codec.PLANES, Codec.DELTA, Codec.PAIR}
    assert sum(given for given, _ in sums) >= 7 and all(right for _, right in sums)


def test_a_chunk_goes_up_once_and_only_its_payload_comes_back(started, node):
    cupy, backend = started
    data = safetensors(**{f"w{i}": weights(i, 100_000) for i in range(16)})
    pack(node, backend, data)
    packed = sum(size for _, size in node.remote.puts)
    assert len(data) <= cupy.counts["up"] < 1.002 * len(data)
    assert 0.99 * packed < cupy.counts["down"] < 1.002 * packed
    assert cupy.most_in_flight > 1 and cupy.allocated == MIN_MEMORY


def test_a_base_that_has_changed_on_disk_is_fetched(started, node):
    first, second = two_saves()
    old = pack(node, started[1], first)
    old.file.write_bytes(first[:1000] + bytes(len(first) - 1000))
    assert Codec.DELTA in {each[0] for each in stored(node, pack(node, started[1], second)).values()}
    assert started[1].name == "cuda"


def spoil(cupy, way, nth):
    """Flip a bit every 1,000 bytes in one of the long copies. Returns the list of those."""
    seen = []

    def tamper(found, copied):
        if found == way and len(copied) > 3000:
            seen.append(len(copied))
            if len(seen) == nth:
                copied[999::1000] ^= 4

    cupy.tamper = tamper
    return seen


@pytest.mark.parametrize(("way", "nth"), [*(("up", n) for n in range(1, 6)), ("down", 1), ("down", 2)])
def test_a_wrong_copy_loses_nothing(started, node, caplog, way, nth):
    cupy, backend = started
    first, second = two_saves()
    pack(node, backend, first)
    seen = spoil(cupy, way, nth)
    source = pack(node, backend, second)
    assert len(seen) >= nth
    assert Codec.DELTA in {each[0] for each in stored(node, source).values()}
    assert "RAM" not in caplog.text


def test_a_stale_copy_does_not_pass_for_the_chunk_that_was_there(started, node, caplog):
    cupy, backend = started
    probed = np.ones(PROBE_BYTES // 2, "<f4")
    first, second = (safetensors(w=bf16(np.append(probed, weights(seed)))) for seed in (0, 1))
    for _ in range(backend.most_batches + 1):  # Encoding writes over the first lane's copy.
        pack(node, backend, first)
    copy_up = cupy.copy_up
    cupy.copy_up = lambda arena, offset, host: offset and copy_up(arena, offset, host)
    pack(node, backend, second)
    assert "its copy of a chunk was wrong" in caplog.text


@pytest.mark.parametrize("caught_by", ["the probe", "a later spot check"])
def test_a_wrong_hash_that_is_given_twice_loses_nothing(started, node, caplog, caught_by):
    cupy, backend = started
    spares_probe = caught_by != "the probe"
    backend.gpu._spot_checks = chain([False, False], repeat(spares_probe))  # One of two batches gets by.

    def spoil_hashes(way, copied):
        if way == "down" and len(copied) in (3 * DIGEST.size, 5 * DIGEST.size):
            copied[: len(copied) - spares_probe * DIGEST.size : DIGEST.size] ^= 1

    cupy.tamper = spoil_hashes
    pack(node, backend, safetensors(first=bf16(weights(0, 40_000)), later=weights(1, 40_000)))
    assert "it gave a wrong hash" in caplog.text


@pytest.mark.parametrize("copies", range(0, 12, 2))
def test_a_fault_at_any_point_loses_nothing(started, node, copies):
    cupy, backend = started
    left = iter(range(copies))

    def fail_in_time(way, copied):
        if next(left, None) is None:
            cupy.status = 719

    cupy.tamper = fail_in_time
    for data in two_saves():
        pack(node, backend, data)
    assert backend.name == "cpu"


def test_a_payloads_checksum_is_not_taken_for_that_of_its_encryption():
    pack = PackBuilder(1, VolumeKey.for_new_volume())
    pack.add(Chunk(bytes(32), 0, 3, 3, Codec.RAW), b"abc", zlib.crc32(b"abc"))
    pack.seal()
    parts = pack.take()
    assert parts.crc32() == zlib.crc32(bytes(parts))
