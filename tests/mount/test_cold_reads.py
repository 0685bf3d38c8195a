"""A cold file is fetched as far as it is read."""

import os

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
