import pytest
from support.volumes import Volume

from ckptfs_lifecycle.tools import holders


@pytest.fixture
def new_key(tmp_path):
    def make(name):
        holders.generate(tmp_path / name)
        return tmp_path / name

    return make


@pytest.fixture
def key_file(new_key):
    return new_key("team.key")


@pytest.fixture
def volume(tmp_path, key_file, primary, replica, monkeypatch):
    """An encrypted volume with a replica. Its key is this process's default."""
    monkeypatch.setenv("CKPTFS_KEY_FILE", str(key_file))
    made = Volume(tmp_path / "store", primary, replica, grace=0, max_unused=0)
    made.save("first", b"the first file")
    return made
