"""Seeded reads and writes on a mount and on a plain directory, between syncs, evictions and remounts."""

import itertools
import mmap
import os
import random
from contextlib import closing

import pytest
from support.live import MIB, MODES, call, libc, noise
from support.mounts import tree_of
from sweeps.upheavals import UPHEAVALS, troubled_volume

NAMES = ["a", "b", "c", "d/e", "d/f"]
OPENS = [os.O_RDONLY, os.O_RDWR, os.O_RDWR, os.O_WRONLY, os.O_WRONLY | os.O_APPEND, os.O_RDWR | os.O_TRUNC]
POOL = noise(2 * MIB)
WEIGHTS = {"open": 8, "close": 9, "write": 9, "read": 8, "size": 2, "ftruncate": 2, "punch": 1, "store": 2}
WEIGHTS |= {"fsync": 0.3, "load": 4, "save": 2, "truncate": 1, "rename": 1, "link": 1, "unlink": 1}

pytestmark = pytest.mark.slow(on="postgres")


class Player:
    def __init__(self, top):
        self.top, self.fds = top, []
        (top / "d").mkdir(parents=True)

    def play(self, verb, seed):
        try:
            return self._play(verb, random.Random(seed))
        except OSError as error:
            return os.strerror(error.errno)

    def _play(self, verb, chance):
        path, other = (self.top / chance.choice(NAMES) for _ in range(2))
        offset, size = (chance.randrange(1, chance.choice([100, 9000, most])) for most in (5 * MIB, MIB))
        data = POOL[(start := chance.randrange(MIB)) : start + size]
        fd = chance.choice(self.fds) if self.fds else -1
        match verb:
            case "open":
                self.fds.append(os.open(path, chance.choice(OPENS) | os.O_CREAT, 0o644))
            case "close" if self.fds:
                self.fds.remove(fd)
                os.close(fd)
            case "write":
                return os.pwrite(fd, data, offset)
            case "read":
                return os.pread(fd, size, offset)
            case "size":
                return os.fstat(fd).st_size, os.fstat(fd).st_nlink
            case "ftruncate":
                os.ftruncate(fd, offset)
            case "punch":
                call(libc.fallocate, fd, 3, offset, size)
            case "store" if self.fds and offset + size <= os.fstat(fd).st_size:
                with mmap.mmap(fd, 0) as mapping:
                    before = mapping[offset : offset + size]
                    mapping[offset : offset + size] = data
                return before
            case "fsync" if self.fds:
                os.fsync(fd)
            case "load":
                return path.read_bytes()
            case "save":
                path.write_bytes(data)
            case "truncate":
                os.truncate(path, offset)
            case "rename":
                os.rename(path, other)
            case "link":
                os.link(path, other)
            case "unlink":
                path.unlink()
        return None

    def close(self):
        while self.fds:
            os.close(self.fds.pop())


def shape(top):
    return {name: (mode, content) for name, (mode, _, content) in tree_of(top).items()}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow(on="passthrough")
def test_against_a_plain_directory(tmp_path, mode):
    """FSX_SEED and FSX_STEPS make it a longer search."""
    chance, steps = random.Random(int(os.environ.get("FSX_SEED", 1))), int(os.environ.get("FSX_STEPS", 900))
    evicting = random.Random(chance.random())
    upheavals = itertools.cycle(UPHEAVALS if mode == "relay" else reversed(UPHEAVALS))
    with troubled_volume(tmp_path, *MODES[mode], seconds=max(280, steps / 20)) as volume:
        ours, plain = Player(volume.node.dir), Player(tmp_path / "plain")
        with closing(ours), closing(plain):
            for step in range(steps):
                (verb,), seed = chance.choices(list(WEIGHTS), list(WEIGHTS.values())), chance.random()
                same = ours.play(verb, seed) == plain.play(verb, seed)
                assert same, f"step {step}: {verb}"
                if step % 60 == 59:
                    ours.close()
                    plain.close()
                    if step % 360 == 359:
                        getattr(volume, next(upheavals))()
                        ours.top = volume.node.dir
                    volume.sync()
                    volume.evict(lambda: evicting.random() < 0.8)
                elif step % 300 == 25:
                    volume.sync()
        volume.sync()
        volume.restore("", tmp_path / "copy")
        assert shape(tmp_path / "copy") == shape(ours.top) == shape(plain.top)
