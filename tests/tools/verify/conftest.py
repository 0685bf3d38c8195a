import pytest
from support.volumes import Volume


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptfs_lifecycle.tools.verify.inventory._RECHECK_SECONDS", 0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def volume(tmp_path, primary):
    return Volume(tmp_path / "store", primary)
