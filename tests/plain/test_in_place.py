"""Saves that overwrite their files in place, through a mapping or a descriptor that stays open."""

import mmap
import os
import time
from contextlib import ExitStack, contextmanager

import pytest
from support.judging.stand_ins import contents
from support.mounts import eventually
from support.plain import PAIR, durable, heard, pair, tags


def data(name, tag):
    return contents(name, f"t:{tag}", 2000)


def next_tick(path):
    """Wait until a write would give the file another mtime."""
    eventually(lambda: time.time() > path.stat().st_mtime + 0.02)


@contextmanager
def mapping(path):
    next_tick(path)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        yield memory


def mapped(session, directory, tag, *names):
    for name in names or PAIR:
        with mapping(directory / name) as memory:
            memory[:] = data(name, tag)
        session.hear()


@pytest.fixture
def last(machine, session):
    for tag in (1, 2):
        heard(session, machine.dir / "run/last", tag)
        session.work()
    return machine.dir / "run/last"


def after_a_kill(machine, session):
    session.end(well=False)
    return tags(machine.twin("other").run())


@pytest.mark.parametrize("third", [mapped, heard])
def test_mapped_saves_that_outrun_the_copying_leave_no_mix(machine, session, last, third):
    third(session, last, 3)
    mapped(session, last, 4, PAIR[0])
    session.work(5)
    assert after_a_kill(machine, session) == pair("run/last", 2)


def test_a_mapped_save_is_copied(machine, session, last):
    mapped(session, last, 3)
    session.work(5)
    assert after_a_kill(machine, session) == pair("run/last", 3)


def test_sizing_each_file_and_then_mapping_it_is_one_save(machine, session, last):
    for name in PAIR:
        (last / name).write_bytes(bytes(len(data(name, 3))))
        session.hear()
        mapped(session, last, 3, name)
    session.work()
    assert durable(machine, session) == pair("run/last", 3)


@pytest.mark.parametrize("act", [os.fsync, os.utime])
def test_opening_a_file_again_to_sync_or_touch_it_is_no_write(machine, session, last, act):
    heard(session, last, 3)
    next_tick(last / PAIR[0])
    with (last / PAIR[0]).open("r+b") as file:
        act(file.fileno())
    assert after_a_kill(machine, session) == pair("run/last", 3)


def test_a_kill_in_a_mapped_write_is_not_excused_by_the_format(machine, session, last):
    mapped(session, last, 3, PAIR[0])
    with mapping(last / PAIR[1]) as memory:
        memory[:1500] = data(PAIR[1], 3)[:1500]
    assert after_a_kill(machine, session) == pair("run/last", 2)


@pytest.mark.parametrize(("mode", "size", "expected"), [("r+b", 1500, 2), ("wb", None, 3)])
def test_only_a_file_that_was_emptied_first_is_proved_whole(machine, session, last, mode, size, expected):
    heard(session, last, 3, PAIR[0])
    new = data(PAIR[1], 3)[:size]
    with (last / PAIR[1]).open(mode, buffering=0) as file:
        for part in (new[:700], new[700:]):
            next_tick(last / PAIR[1])
            file.write(part)
            session.work(0)
    assert after_a_kill(machine, session) == pair("run/last", expected)


@pytest.mark.parametrize(("names", "idle", "expected"), [((*PAIR, PAIR[0]), 0, 3), (PAIR, 30, 4)])
def test_files_that_stay_open_across_saves(machine, session, last, names, idle, expected):
    def rewrite(name, tag):
        next_tick(last / name)
        os.pwrite(files[name].fileno(), data(name, tag), 0)

    with ExitStack() as stack:
        files = {name: stack.enter_context((last / name).open("wb", buffering=0)) for name in PAIR}
        for name in PAIR:
            rewrite(name, 3)
        session.work(30)
        for name, tag in zip(names, (4, 4, 5), strict=False):
            rewrite(name, tag)
        session.work(idle)
    assert after_a_kill(machine, session) == pair("run/last", expected)


def test_the_last_write_to_a_mapping_is_copied_though_it_changes_no_stamp(machine, session, last):
    with mapping(last / PAIR[0]) as memory:
        memory[:] = data(PAIR[0], 3)
        session.mirror.settle()
        session.work(30)
        memory[:] = data(PAIR[0], 4)
    session.end(well=True)
    assert durable(machine, session)["run/last/model.pt"] == "4"
