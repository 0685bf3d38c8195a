"""Hypothesis makes calls on a mount and on a plain directory, with cuts, evictions, restarts and takeovers.

MODEL_SEED and MODEL_EXAMPLES make it a longer search.
"""

import itertools
import os
import shutil
import stat
from collections import Counter, defaultdict
from pathlib import Path

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.live import MODES, noise, rename2
from support.mounts import tree_of

from sweeps.upheavals import UPHEAVALS, troubled_volume

SEED, EXAMPLES = int(os.environ.get("MODEL_SEED", 1)), int(os.environ.get("MODEL_EXAMPLES", 4))
CALLS_BETWEEN_UPHEAVALS = 50

names = st.sampled_from(["a", "b", "c", "a b", "a0", "\udcff\n"])
picks = st.integers(0, 99)
old = st.tuples(picks, st.none())
new = st.tuples(picks, names)
places = old | new
contents = st.builds(noise, st.sampled_from([0, 1, 5000, 300_000]), st.integers(0, 3))
offsets = st.sampled_from([0, 1, 4096, 7000, 400_000])
opens = st.sampled_from([os.O_RDONLY, os.O_RDWR, os.O_RDWR | os.O_APPEND, os.O_RDWR | os.O_TRUNC])


def everything(top):
    return sorted(
        Path(directory, name).relative_to(top)
        for directory, directories, files in os.walk(top)
        for name in directories + files
    )


def shape(top):
    """What two file systems must agree on: all but the times, and which names are one file."""
    linked = defaultdict(list)
    for path in everything(top):
        linked[(top / path).lstat().st_ino].append(path)
    return {name: (mode, content) for name, (mode, _, content) in tree_of(top).items()}, list(linked.values())


def status(found):
    is_directory = stat.S_ISDIR(found.st_mode)
    return found.st_mode, found.st_uid, found.st_gid, found.st_nlink, None if is_directory else found.st_size


class Calls(RuleBasedStateMachine):
    """A place is an existing path, picked by number, or a name in an existing directory."""

    def __init__(self, volume, scratch, upheavals, done):
        super().__init__()
        self.volume, self.scratch, self.upheavals, self.done = volume, scratch, upheavals, done
        self.plain, self.fds, self.calls, self.cut_at = scratch / "plain", [], 0, 0
        for top in (self.ours, self.plain):
            (top / "a/b").mkdir(parents=True)

    @property
    def ours(self):
        return self.volume.node / "top"

    def both(self, function, *chosen):
        paths, results = [self.path(*place) for place in chosen], []
        for side, top in enumerate((self.ours, self.plain)):
            self.side = side
            try:
                results.append(function(*(top / path for path in paths)))
            except OSError as error:
                results.append(os.strerror(error.errno))
        same = results[0] == results[1]
        assert same, f"{paths}: the mount gave {results[0]!r:.200}, and the model {results[1]!r:.200}"
        self.calls += 1
        self.done["calls"] += 1

    def path(self, pick, name):
        found = everything(self.plain)
        if name is None:
            return found[pick % len(found)] if found else Path("a")
        directories = [Path(), *(p for p in found if (self.plain / p).is_dir() and len(p.parts) < 3)]
        return directories[pick % len(directories)] / name

    def with_fd(self, pick, function):
        pair = self.fds[pick % len(self.fds)]
        self.both(lambda: function(pair[self.side]))

    @initialize(files=st.lists(st.tuples(new, contents), min_size=3, max_size=6))
    def begin(self, files):
        for place, data in files:
            self.save(place, data)

    @rule(place=places, data=contents)
    def save(self, place, data):
        self.both(lambda path: path.write_bytes(data), place)

    @rule(place=old)
    def look(self, place):
        self.both(lambda path: status(path.lstat()), place)
        self.both(lambda path: sorted(os.listdir(path)) if path.is_dir() else path.read_bytes(), place)

    @rule(place=new)
    def mkdir(self, place):
        self.both(os.mkdir, place)

    @rule(place=old, how=st.sampled_from([os.unlink, os.rmdir]))
    def remove(self, place, how):
        self.both(how, place)

    @rule(source=old, to=places, flags=st.sampled_from([0, 0, 1, 2]))
    def rename(self, source, to, flags):
        self.both(lambda one, other: rename2(one, other, flags), source, to)

    @rule(source=old, to=new)
    def link(self, source, to):
        self.both(lambda one, other: os.link(one, other, follow_symlinks=False), source, to)

    @rule(place=new, to=names)
    def symlink(self, place, to):
        self.both(lambda path: os.symlink(to, path), place)

    @rule(place=old, size=offsets)
    def truncate(self, place, size):
        self.both(lambda path: os.truncate(path, size), place)

    @rule(place=old, mode=st.sampled_from([0o700, 0o755, 0o2775]), ns=st.integers(0, 4 * 10**18))
    def set_attributes(self, place, mode, ns):
        self.both(lambda path: os.chmod(path, mode), place)
        self.both(lambda path: os.utime(path, ns=(0, ns)) or path.stat().st_mtime_ns, place)

    @rule(place=places, flags=opens)
    def open(self, place, flags):
        pair = []
        self.both(lambda path: pair.append(os.open(path, flags | os.O_CREAT, 0o644)), place)
        self.fds += [pair] if pair else []

    @precondition(lambda self: self.fds)
    @rule(pick=picks, data=contents, offset=offsets)
    def write(self, pick, data, offset):
        self.with_fd(pick, lambda fd: os.pwrite(fd, data, offset))
        self.with_fd(pick, lambda fd: (status(os.fstat(fd)), os.pread(fd, 1 << 20, 0)))

    @precondition(lambda self: self.fds)
    @rule(pick=picks)
    def close(self, pick):
        for fd in self.fds.pop(pick % len(self.fds)):
            os.close(fd)

    def close_all(self):
        while self.fds:
            self.close(0)

    @precondition(lambda self: self.calls != self.cut_at)
    @rule(then_evict=st.booleans())
    def cut(self, then_evict):
        self.cut_at = self.calls
        self.volume.sync()
        self.done["cuts"] += 1
        if then_evict:
            self.volume.evict()
            self.done["evictions"] += 1
        if not self.fds:
            self.volume.restore("top", copy := self.scratch / "copy")
            assert shape(copy) == shape(self.plain)
            shutil.rmtree(copy)

    @invariant()
    def upheaval(self):
        """They are slow, so they take turns instead of being drawn."""
        if self.calls < CALLS_BETWEEN_UPHEAVALS:
            return
        kind = next(self.upheavals)
        self.done[kind] += 1
        if kind == "kill_worker":
            self.volume.kill_worker()
            for pick in range(len(self.fds)):
                self.write(pick, b"after", 1)
            self.close_all()  # Like the others: what Hypothesis may draw must not depend on the turn.
        else:
            self.close_all()
            before = tree_of(self.ours)
            getattr(self.volume, kind)()
            assert tree_of(self.ours) == before, kind
        self.calls = 0

    def teardown(self):
        try:
            self.close_all()
            self.cut(then_evict=False)
            assert shape(self.ours) == shape(self.plain)
        finally:
            for top in (self.ours, self.plain, self.scratch / "copy"):
                shutil.rmtree(top, ignore_errors=True)


def test_a_mount_behaves_like_a_plain_directory(tmp_path):
    mode, done = list(MODES)[(SEED - 1) % len(MODES)], Counter()
    upheavals = itertools.cycle(["kill_worker", *UPHEAVALS])
    search = settings(
        max_examples=EXAMPLES,
        stateful_step_count=70,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with troubled_volume(tmp_path, *MODES[mode], seconds=max(280, 20 * EXAMPLES)) as volume:
        machine = seed(SEED)(lambda: Calls(volume, tmp_path, upheavals, done))
        run_state_machine_as_test(machine, settings=search)
    print(mode, dict(done))
    assert done["evictions"] and done["crash"] and done["hand_over"]
