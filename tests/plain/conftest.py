import pytest
from support.plain import Machine, fast_clock


@pytest.fixture
def machine(tmp_path):
    with fast_clock() as clock:
        yield Machine(tmp_path / "first", tmp_path / "remote", clock)
