"""While a stream of writes causes no events, the journal learns the same as with them."""

import os
import random
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from inotify_simple import flags
from support.plain import fast_clock

from ckptfs_lifecycle.plain import muting
from ckptfs_lifecycle.plain.directory import Directory
from ckptfs_lifecycle.plain.journal import Journal
from ckptfs_lifecycle.plain.path_map import PathMap
from ckptfs_lifecycle.plain.watch import Watch

NAMES = ("stream.pt", "a.pt", "b.pt", "new.pt")


class Watched:
    """Two watches of one directory, of which only the first is ever muted."""

    def __init__(self, top, stack):
        (last := top / "last").mkdir()
        self.last, self.journals = last, (Journal(), Journal())
        record = SimpleNamespace(known=PathMap(), names_of=lambda _: ())
        self.watches = [stack.enter_context(closing(Watch(Directory(top), j, record))) for j in self.journals]
        for watch in self.watches:
            watch.scan()
        for name in NAMES[1:3]:
            (last / name).write_bytes(b"old")
        self.stream = stack.enter_context((last / NAMES[0]).open("wb", 0))
        self.catch_up()

    def catch_up(self):
        for watch in self.watches:
            watch.catch_up()

    def mute(self):
        for _ in range(2):
            self.stream.write(b"more")
            self.watches[0].listen()
            if self.is_muted():
                return True
        return False

    def is_muted(self):
        lines = Path(f"/proc/self/fdinfo/{self.watches[0]._inotify.fileno()}").read_text().split()
        return not all(int(word[5:], 16) & flags.MODIFY for word in lines if word.startswith("mask:"))

    def require_alike(self):
        self.catch_up()
        assert not self.is_muted()
        assert knowledge(self.journals[0]) == knowledge(self.journals[1])


def knowledge(journal):
    writes = [(path, w.is_live, w.is_overwritten) for path, w in journal.writes_to(journal.writes.keys())]
    changes = sorted(journal.changes.items(), key=lambda pair: pair[1].order)
    return writes, [
        (path, bool(c.is_open), c.is_written, c.was_just_closed and c.order > journal.last_act)
        for path, c in changes
    ]


@pytest.fixture
def watched(tmp_path):
    with fast_clock(), ExitStack() as stack:
        made = Watched(tmp_path, stack)
        if not Directory(made.last).has_writer(b"stream.pt"):
            pytest.skip("this file system has no leases")
        yield made


@pytest.mark.parametrize("seed", range(60))
def test_writes_keep_their_number_and_order(watched, seed):
    chance, last, files = random.Random(seed), watched.last, {NAMES[0]: watched.stream}
    for _ in range(1 + seed % 3):
        watched.catch_up()
        assert watched.mute()
    watched.stream.write(b"unheard")
    for name in chance.choices(NAMES, k=chance.randrange(12)):
        if name in files:
            files.pop(name).close()
        elif (how := chance.randrange(5)) == 0 and (last / name).exists():
            (last / name).read_bytes()
        elif how == 1:
            (last / "draft.tmp").write_bytes(b"new")
            (last / "draft.tmp").rename(last / name)
        else:
            files[name] = (last / name).open("r+b" if how == 2 and (last / name).exists() else "wb", 0)
            files[name].write(b"new")
    if seed % 2:
        watched.require_alike()
    for file in files.values():  # As a kill does.
        file.close()
    watched.require_alike()


def test_a_file_that_is_closed_and_at_once_written_again_counts_twice(watched):
    assert watched.mute()
    watched.stream.close()
    (watched.last / NAMES[0]).write_bytes(b"next")
    watched.require_alike()
    assert len(watched.journals[0].writes[b"last/stream.pt"]) == 2


@pytest.mark.parametrize("name", NAMES[:2])
def test_truncating_by_path_is_a_write(watched, name):
    assert watched.mute()
    watched.stream.close()
    os.truncate(watched.last / name, 0)
    watched.catch_up()
    assert knowledge(watched.journals[0])[0] == knowledge(watched.journals[1])[0]
    assert len(watched.journals[0].writes[os.fsencode(f"last/{name}")]) == 2


def test_neither_an_idle_open_for_writing_nor_new_times_are_a_write(watched, monkeypatch):
    monkeypatch.setattr(muting, "TICK_SECONDS", -60)
    assert watched.mute()
    (watched.last / "a.pt").open("r+b").close()
    os.utime(watched.last / "b.pt", (1, 1))
    watched.require_alike()


def test_the_stream_still_shows_that_the_job_is_saving(watched):
    assert watched.mute()
    before = watched.journals[0].wrote_at
    watched.stream.write(b"unheard")
    events = watched.journals[0].changes[b"last/stream.pt"].events
    watched.catch_up()
    assert watched.journals[0].changes[b"last/stream.pt"].events > events
    assert watched.journals[0].wrote_at > before


def test_a_directory_that_is_renamed_meanwhile_is_heard_again(watched):
    assert watched.mute()
    (watched.last / "a.pt").write_bytes(b"new")
    moved = watched.last.rename(watched.last.with_name("moved"))
    watched.last.mkdir()
    watched.require_alike()
    (moved / "b.pt").write_bytes(b"new")
    watched.require_alike()


def test_a_writer_that_has_not_been_heard_prevents_it(watched):
    with (watched.last / "a.pt").open("r+b"):
        assert not watched.mute()
    watched.catch_up()
    assert watched.mute()


def test_a_crowded_directory_is_not_muted(watched, monkeypatch):
    monkeypatch.setattr(muting, "_MAX_NAMES", 2)
    assert not watched.mute()
