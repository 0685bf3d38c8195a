"""Files that stay open or are written all the time, beside the saves in a plain directory."""

import pytest
from support.plain import PAIR, durable, heard, pair, save, tags


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("last/stdout.txt", "run/last"),
        ("last/.lock", "run/last"),
        ("last/history.db", "run/last"),
        ("model_stats.h5", "run/last"),
        ("model_stats.h5", "run"),
        ("step_0/history.db", "run/last"),
    ],
)
def test_a_file_that_is_written_for_ever_holds_up_no_save(machine, session, name, place):
    def train():
        for _ in range(8):
            stream.write(b"loss 1\n")
            session.work(9)

    (path := machine.dir / "run" / name).parent.mkdir(exist_ok=True)
    with path.open("wb", buffering=0) as stream:
        train()
        for tag in (1, 2):
            heard(session, machine.dir / place, tag)
            train()
            assert durable(machine, session) == pair(place, tag)
        heard(session, machine.dir / place, 3, PAIR[0])
    session.end(well=False)
    assert tags(machine.twin("other").run()) == pair(place, 2)


def test_a_slow_rank_is_waited_for_however_long_it_takes(machine, session):
    with (machine.dir / "run/last/rank1.pt").open("wb", buffering=0) as slow:
        heard(session, machine.dir / "run/last", 1, "rank0.pt")
        for _ in range(20):
            slow.write(b"more")
            session.work(9)
        assert durable(machine, session) == {}


def test_a_file_that_is_reopened_at_each_step_holds_up_no_save(machine, session):
    def train(steps):
        for _ in range(steps):
            with (last / "loss.txt").open("a") as log:
                log.write("1\n")
            session.work(0.3)

    last = machine.dir / "run/last"
    train(2)
    heard(session, last, 1)
    train(40)
    assert durable(machine, session) == pair("run/last", 1)
    heard(session, last, 2)
    train(3)
    assert durable(machine, session) == pair("run/last", 2)


def test_a_small_file_that_each_rank_writes_still_belongs_to_its_save(machine, session):
    for tag, names in ((1, PAIR), (2, PAIR), (3, ())):
        heard(session, machine.dir / "run/last", tag, *["config.json"] * 4, *names)
        if tag == 1:
            session.work(30)
    session.end(well=False)
    assert set(tags(machine.twin("other").run()).values()) == {"1"}


def test_a_file_that_one_of_its_two_writers_has_closed_holds_up_no_save(machine, session):
    with (path := machine.dir / "run/owner").open("w"):
        path.open("a").close()
        save(machine.dir / "run/step_1", 1)
        session.work()
        assert durable(machine, session) == pair("run/step_1", 1)
        session.mirror.settle()
