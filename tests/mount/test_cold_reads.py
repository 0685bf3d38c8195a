"""A cold file is fetched as far as it is read."""

import os

import pytest
from support.dataplane import MIB, noise
from support.live import live, opened
from support.mounts import eventually

from ckptfs.data.read.read_ahead import STREAK_SECONDS, ReadAhead, Streak


def test_a_header_and_a_tensor_cost_little_and_the_rest_costs_no_more_than_itself(proxy, tmp_path):
    def fetched():
        return sum(request.downloaded for request in proxy.seen("GET", "packs/"))

    data = noise(112 * MIB)
    with live(tmp_path, remote=proxy.url) as mount:
        (file := mount.dir / "cold.bin").write_bytes(data)
        mount.cool(file)
        with opened(file, os.O_RDONLY) as fd:
            assert os.pread(fd, 100, 0) == data[:100]
            assert fetched() < 9 * MIB
            assert os.pread(fd, 16 * MIB, 33 * MIB) == data[33 * MIB : 49 * MIB]
            eventually(lambda: fetched() > 50 * MIB)  # Closing would stop the read-ahead that has not begun.
        eventually(lambda: all(request.status for request in proxy.requests))
        assert fetched() < 80e6 and not mount.version(file).complete
        assert file.read_bytes() == data
        eventually(lambda: mount.version(file).complete)
        assert fetched() < 1.1 * len(data)


def test_read_ahead_grows_with_what_was_read_and_not_with_rereading():
    ahead, window = ReadAhead(1 << 40, 1024 * MIB, Streak()), 4 * MIB
    assert {ahead.after(0, window) for _ in range(99)} == {(window, 0)}
    sizes = [ahead.after(number * window, window)[1] // MIB for number in range(1, 99)]
    assert sizes == sorted(sizes) and (sizes[0], sizes[6], sizes[7], sizes[-1]) == (32, 32, 288, 1024)


def test_the_shard_after_a_loaded_one_starts_at_full_speed_but_not_for_its_header_or_much_later():
    now, size, window = 0.0, 256 * MIB, 4 * MIB
    streak = Streak(lambda: now)

    def read(windows):
        ahead = ReadAhead(size, 1024 * MIB, streak)
        return [ahead.after(number * window, window) for number in range(windows)][-1]

    slow_start = (2 * window, 32 * MIB)
    assert [read(6)[1], read(2)] == [32 * MIB, slow_start]
    read(64)
    now += STREAK_SECONDS - 1
    assert [read(1), read(2)] == [(window, 0), (0, size)]
    now += 2
    assert read(2) == slow_start


def test_in_a_cluster_a_slice_reads_little_ahead_and_a_whole_file_still_gets_up_to_speed():
    size, window, streak = 1024 * MIB, 4 * MIB, Streak(lambda: 0.0)
    ahead = ReadAhead(size, 4 * size, streak, shared=True)
    assert max(ahead.after(offset, window)[1] for offset in range(0, size // 4, window)) == size // 32
    assert not streak.is_on
    assert [ahead.after(offset, window) for offset in range(size // 4, size // 2, window)][-1] == (0, size)
    assert streak.is_on


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_eight_nodes_that_each_read_an_eighth_fetch_little_more_than_the_file(proxy, tmp_path, catalog_url):
    """Nodes share nothing that they fetch, so one node stands for each in turn, and is emptied in between."""
    data, eighth = noise(384 * MIB), 48 * MIB
    with live(tmp_path, "--catalog", catalog_url, remote=proxy.url, seconds=1700) as mount:
        (file := mount.dir / "cold.bin").write_bytes(data)
        eventually(lambda: mount.version(file).durable, 600)
        for start in range(0, len(data), eighth):
            mount.cool(file)
            with opened(file, os.O_RDONLY) as fd:
                assert os.pread(fd, eighth, start) == data[start : start + eighth]
            eventually(lambda: all(request.status for request in proxy.seen("GET", "packs/")), 120)
        fetched = sum(request.downloaded for request in proxy.seen("GET", "packs/"))
        stored = mount.catalog.chunks.savings().packed
    print(f"{fetched} bytes were fetched, and {stored} are stored.")
    assert stored <= fetched <= 1.5 * stored
