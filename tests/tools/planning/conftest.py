import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from support.runs import weights
from support.volumes import Volume

from ckptfs.errors import CkptfsError
from ckptfs_cli.main import cli


@pytest.fixture(autouse=True)
def surroundings(tmp_path, monkeypatch):
    """No other test's mount may be taken for this user's only one."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("ckptfs_lifecycle.session.store_paths._mounted_stores", list)
    monkeypatch.setattr("signal.signal", lambda *_: None)


@pytest.fixture
def command():
    """The command line in this process, which saves the start of an interpreter."""

    def run(*arguments, code=0):
        done = CliRunner().invoke(cli, list(map(str, arguments)))
        found = SimpleNamespace(code=done.exit_code, stdout=done.stdout, stderr=done.stderr)
        if isinstance(done.exception, CkptfsError):
            found.code, found.stderr = done.exception.exit_code, str(done.exception)
        elif done.exception and not isinstance(done.exception, SystemExit):
            raise done.exception
        assert found.code == code, found
        return json.loads(found.stdout) if "--json" in arguments and found.stdout else found

    return run


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def volume(tmp_path, remote):
    """A run of three checkpoints, each one file."""
    made = Volume(tmp_path / "store", remote)
    with made.writing() as writing:
        for step in (10, 20, 30):
            made.save(f"run/step-{step}.safetensors", weights(step), writing)
    return made
