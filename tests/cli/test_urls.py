"""A URL or `-` is never taken for a path, and a relative remote gets a warning."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.mounts import ckptfs, tree_of

from ckptfs.errors import UsageError
from ckptfs_api import open_volume
from ckptfs_cli.fstab import mount_helper
from ckptfs_cli.main import cli


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    top = tmp_path_factory.mktemp("volume")
    (top / "file").write_text("kept")
    ckptfs("import", top / "file", "--remote", top / "remote")
    return top / "remote"


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("wrong", ["s3:/bucket/out", "https://host/out"])
def test_restore_refuses_a_destination_that_is_no_path(remote, wrong):
    assert "DEST must be a path" in ckptfs("restore", "file", wrong, "--remote", remote, code=2).stderr
    assert os.listdir() == []
    ckptfs("restore", "file", f"./{wrong}", "--remote", remote)
    assert Path(wrong).read_text() == "kept"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("PATH", f"import {__file__} {{}}"),
        ("PATH", "ls {}"),
        ("PATH", "verify --read-data {}"),
        ("RUN", "latest {}"),
        ("DIR", "umount {}"),
        ("DIR", "mount {} --store /dev/null/store"),
        ("--store", "ls --store {}"),
        ("--scratch", "drill --scratch {}"),
    ],
)
@pytest.mark.parametrize("wrong", ["gs://user:secret@bucket/out", "s3:/bucket", "-"])
def test_no_argument_takes_one_for_a_path(remote, name, line, wrong):
    before = tree_of(remote)
    error = CliRunner().invoke(cli, [*line.format(wrong).split(), "--remote", str(remote)]).exception
    assert isinstance(error, UsageError) and str(error).startswith(f"{name} must be a path")
    assert "secret" not in str(error) and os.listdir() == [] and tree_of(remote) == before


@pytest.mark.parametrize(
    "wrong", ["s3://user:secret@bucket/out", "https://user:secret@host", "s3:/bucket", "-"]
)
def test_import_takes_only_a_sound_url(remote, tmp_path_factory, wrong):
    before, store = tree_of(remote), tmp_path_factory.mktemp("store")
    error = (
        CliRunner().invoke(cli, ["import", wrong, "--store", str(store), "--remote", str(remote)]).exception
    )
    assert isinstance(error, UsageError) and "secret" not in str(error)
    assert os.listdir() == [] and tree_of(remote) == before


def test_nor_does_a_variable_a_report_or_fstab(remote):
    url = "s3://bucket/out"
    for name, command, words, env in [
        ("CKPTFS_STORE", cli, ["ls", "--remote", str(remote)], {"CKPTFS_STORE": url}),
        ("XDG_DATA_HOME", cli, ["mount", "/dev/null/mount"], {"XDG_DATA_HOME": url}),
        ("--output", cli, ["report", "-o", url, "--remote", str(remote)], {}),
        ("DIR", mount_helper, ["/dev/null/store", url], {}),
        ("A remote", cli, ["import", __file__, "--remote", "-"], {}),
    ]:
        error = CliRunner().invoke(command, words, env=env).exception
        assert isinstance(error, UsageError) and str(error).startswith(name) and os.listdir() == []


@pytest.mark.parametrize("wrong", ["s3://bucket/out", Path("s3://bucket/out"), "-"])
def test_nor_does_the_api(remote, wrong):
    volume = open_volume(remote=remote)
    for call in (
        lambda: volume.restore("file", wrong),
        lambda: volume.checkpoints(wrong),
        lambda: open_volume(wrong),
        lambda: open_volume(store=wrong, remote=remote),
    ):
        with pytest.raises(UsageError, match="must be a path"):
            call()
    assert os.listdir() == []


def test_a_relative_remote_is_said_to_be_on_this_machine(tmp_path, caplog):
    warning = f"{tmp_path}/team/run7 on this machine"
    assert ckptfs("import", __file__, "--remote", "team/run7").stderr.count(warning) == 1
    assert warning in ckptfs("ls", env={"CKPTFS_REMOTE": "team/run7"}).stderr
    assert ckptfs("ls", "--remote", tmp_path / "team/run7").stderr == ""
    open_volume(remote="team/run7")
    assert warning in caplog.text
    Path("store").mkdir()
    Path("store/config.toml").write_text('remote = "team/run7"')
    assert "on this machine" in ckptfs("import", __file__, "--store", "store").stderr
