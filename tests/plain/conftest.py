import pytest
from support.plain import Machine, PlainNode, fast_clock


@pytest.fixture
def machine(tmp_path):
    with fast_clock() as clock:
        yield Machine(tmp_path / "first", tmp_path / "remote", clock)


@pytest.fixture
def session(machine):
    with machine.session() as started:
        (machine.dir / "run/last").mkdir(parents=True)
        started.hear()
        yield started


@pytest.fixture
def node(tmp_path):
    made = PlainNode(tmp_path / "dir", tmp_path / "store", tmp_path / "remote")
    yield made
    made.clear()
    assert "Traceback" not in made.log, made.log
