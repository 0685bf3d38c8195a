import pytest
from support.plain import Machine, fast_clock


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
