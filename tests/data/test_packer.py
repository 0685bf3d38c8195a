import hashlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.dataplane import MIB, bf16, drift, noise, safetensors, weights
from support.mounts import eventually

from ckptfs.catalog.locks import Lock
from ckptfs.errors import Cancelled, Damaged, Unreachable
from ckptfs_accel import Codec, open_backend


def uploaded(node):
    return sum(size for _, size in node.remote.puts)


def once_before_put(node, action):
    def before(verb, key):
        node.remote.before = lambda verb, key: None
        action()

    node.remote.before = before


def test_files_of_every_kind_come_back_with_their_sha256(node):
    tensors = safetensors(a=weights(1, 600_000), b=bf16(weights(2)), c=weights(3, 10))
    contents = [b"", b"x", b"text " * 50_000, bytes(3 * MIB), noise(5 * MIB), tensors, tensors[:-999]]
    sources, steps = [node.add(data) for data in contents], []
    assert node.packer(sha256=True).pack(sources, steps.append) == {}
    for source, data in zip(sources, contents, strict=True):
        assert node.restore(source) == data
        assert node.column(source, "sha256") == hashlib.sha256(data).digest()
    assert sum(steps) == sum(map(len, contents))
    assert all(re.fullmatch(r"packs/00000007-[0-9a-f]{24}", key) for key, _ in node.remote.puts)


def test_equal_chunks_are_stored_once_and_zeros_not_at_all(node):
    data = noise(MIB)
    *_, zeros = node.save(data, data, bytes(MIB))
    node.save(data)
    assert MIB < uploaded(node) < 1.01 * MIB
    assert node.index.extents(zeros.version) == []
    savings = node.index.savings()
    assert (savings.raw, savings.stored, savings.dedup, savings.zeros) == (4 * MIB, MIB, 2 * MIB, MIB)


def test_a_huge_hole_costs_nothing(node):
    source = node.add(b"head", size=1 << 40)
    with source.file.open("r+b") as file:
        file.seek(source.size - 4)
        file.write(b"tail")
    assert node.packer().pack([source]) == {}
    assert node.reader.read(node.index.extents(source.version), source.size - 6, 6) == b"\0\0tail"


@pytest.mark.slow(on="postgres")
def test_small_files_share_packs(node):
    sources = node.save(*(f"file {number}".encode() for number in range(1500)))
    assert len(node.remote.puts) == 3
    assert node.restore(sources[-1]) == b"file 1499"


def test_only_the_recorded_size_of_a_growing_file_counts(node):
    source = node.add(b"first line\nsecond", size=11)
    node.packer().pack([source])
    assert node.restore(source) == b"first line\n"


def test_an_unreadable_source_does_not_stop_the_others(node):
    missing, short, fifo, fine = (node.add(noise(100_000, seed)) for seed in range(4))
    missing.file.unlink()
    os.truncate(short.file, 10)
    fifo.file.unlink()
    os.mkfifo(fifo.file)
    failures = node.packer(sha256=True).pack([missing, short, fifo, fine])
    assert set(failures) == {missing.version, short.version, fifo.version}
    assert "10 of its 100000 bytes" in str(failures[short.version])
    assert [node.column(source, "stored") for source in (missing, short, fifo, fine)] == [0, 0, 0, 1]


def test_a_file_handed_to_a_writer_stays_unstored(node):
    source = node.add(noise(1000))
    once_before_put(node, lambda: node.sql("DELETE FROM residents"))
    assert node.packer().pack([source]) == {}
    assert not node.column(source, "stored")
    assert node.index.extents(source.version) == []


@pytest.mark.parametrize(
    "gc",
    [
        "DELETE FROM chunks",
        "UPDATE chunks SET bad = 1",
        "UPDATE packs SET state = 'condemned' WHERE state = 'stored'",
        "UPDATE packs SET state = 'condemned' WHERE state = 'pending'",
    ],
)
def test_a_version_that_loses_a_chunk_or_base_meanwhile_is_stored_by_the_next_call(node, gc):
    node.save(safetensors(w=weights(1), same=weights(2)))
    data = safetensors(w=drift(weights(1), 1), same=weights(2))
    source = node.add(data)
    once_before_put(node, lambda: node.sql(gc))
    node.packer().pack([source])
    assert not node.column(source, "stored")
    node.packer().pack([source])
    assert node.column(source, "stored")
    assert node.restore(source) == data


def test_the_intent_and_the_lock_come_before_the_upload(node):
    seen = []

    def look():
        seen.extend(node.sql("SELECT state FROM packs"))
        with pytest.raises(BlockingIOError), node.db.lock(Lock.PACKING, wait=False):
            pass

    once_before_put(node, look)
    node.save(b"data")
    assert seen == [("pending",)]


def test_packs_that_arrived_before_an_outage_are_not_sent_again(node):
    data, calls = noise(16 * MIB), iter(range(99))
    source = node.add(data)

    def fail_the_second(verb, key):
        if next(calls) == 1:
            raise Unreachable("down")

    node.remote.before = fail_the_second
    with pytest.raises(Unreachable):
        node.packer().pack([source])
    assert not node.column(source, "stored")
    node.packer().pack([source])
    assert uploaded(node) < 1.01 * len(data)
    assert node.restore(source) == data


def test_a_slow_pack_holds_up_only_the_packs_that_rest_on_it(node, monkeypatch):
    monkeypatch.setattr("ckptfs.data.write.uploads.SHARED_SECONDS", 0)
    first = weights(1, 500_000)  # One chunk, which fills the first pack.
    contents = [
        safetensors(w=first),
        safetensors(other=weights(2, 6_000_000)),
        safetensors(w=drift(first, 1)),
    ]
    sources, seen = [node.add(data) for data in contents], []

    def hold_the_first_pack(verb, key):
        """Its thread need not be the first to reach the remote."""
        if verb == "put" and [(key,)] == node.sql("SELECT name FROM packs ORDER BY id LIMIT 1"):
            eventually(
                lambda: len(node.remote.puts) > 4 and ("stored",) in node.sql("SELECT state FROM packs")
            )
            seen.extend(node.sql("SELECT COUNT(*) FROM chunks WHERE base IS NOT NULL"))

    node.remote.before = hold_the_first_pack
    assert node.packer().pack(sources) == {}
    assert seen == [(0,)] and node.sql("SELECT COUNT(*) FROM chunks WHERE base IS NOT NULL") != [(0,)]
    assert [node.restore(source) for source in sources] == contents


def test_many_requests_are_in_flight_each_way(node):
    source, together = node.add(noise(56 * MIB)), threading.Barrier(11, timeout=30)
    for work in (lambda: node.packer().pack([source]), lambda: node.restore(source)):
        calls = iter(range(together.parties))
        node.remote.before = lambda verb, key, calls=calls: next(calls, None) is None or together.wait()
        work()
        assert next(calls, None) is None


def test_a_stalled_link_bounds_what_is_held_and_can_be_cancelled(node):
    source, cancel, release = node.add(noise(48 * MIB)), threading.Event(), threading.Event()
    node.remote.before = lambda verb, key: release.wait(30)
    threading.Timer(1, cancel.set).start()
    try:
        with pytest.raises(Cancelled):
            node.packer(memory=24 * MIB).pack([source], cancel=cancel)
        assert 0 < node.sql("SELECT SUM(size) FROM packs")[0][0] < 16 * MIB
    finally:
        release.set()


def test_a_chunk_that_does_not_decode_to_itself_is_stored_raw(node, caplog):
    class Faulty(type(open_backend())):
        def encode(self, jobs):
            other = [replace(job, data=bytes(reversed(job.data))) for job in jobs]
            return super().encode(other)

    data = b"abc" * 9999 + b"d"
    source = node.add(data)
    node.packer(Faulty()).pack([source])
    assert node.codecs(source) == [Codec.RAW]
    assert node.restore(source) == data
    assert "did not decode to itself" in caplog.text


def test_nans_are_counted_in_tensors_of_any_size_and_survive_dedup(node):
    large, small, metric = weights(1), weights(2, 8), np.array([np.nan], "<f4")
    large[:3] = small[:2] = np.nan
    data = safetensors(large=large, small=small, metric=metric)
    assert [node.column(node.save(data)[0], "nans") for _ in range(2)] == [5, 5]


def test_packers_at_once_never_make_a_long_chain(node):
    steps = [weights(1)]
    for step in range(7):
        steps.append(drift(steps[-1], step))
    contents = [safetensors(half=bf16(each), master=each) for each in steps]
    orders = [contents, contents[::-1], contents[3:] + contents[:3]]
    work = [[node.add(data) for data in order] for order in orders]

    def pack(sources):
        for _ in range(5):
            node.packer().pack([source for source in sources if not node.column(source, "stored")])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(pack, work))
    for sources, order in zip(work, orders, strict=True):
        assert [node.restore(source) for source in sources] == order
    assert node.sql("SELECT COUNT(*) FROM chunks") == node.sql("SELECT COUNT(*) FROM good_chunks")


def test_a_repair_never_takes_a_damaged_hot_file_for_the_version(node):
    (source,) = node.save(noise(1000))
    extents = node.index.extents(source.version)
    node.index.mark_bad(extents[0].hash)
    source.file.write_bytes(noise(1000, seed=1))
    assert isinstance(node.packer().pack([source])[source.version], Damaged)
    assert node.index.extents(source.version) == node.index.bad_extents(source.version) == extents
