import shutil

import pytest
from support.runs import weights
from support.volumes import Volume

from ckptfs.config.key_source import given_source
from ckptfs_api import open_volume
from ckptfs_lifecycle.transfer.importer import import_tree


class Lab:
    """A volume that is written in this process, and read from its remote alone."""

    def __init__(self, top, remote=None, key_file=None):
        self.top, self.remote = top, remote or top / "remote"
        self.keys = {"key_file": str(key_file)} if key_file else {}
        self.writer = Volume(top / "store", self.remote, key=given_source(self.keys))
        self.flags = ["--remote", str(self.remote), *(["--key-file", str(key_file)] if key_file else [])]

    def put(self, path, files):
        """`files` has the bytes of each file, or as text the target of a link."""
        source = self.top / "source"
        for name, data in files.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).symlink_to(data) if isinstance(data, str) else (source / name).write_bytes(data)
        with self.writer.writing() as writing:
            import_tree(writing, source, path.encode())
        shutil.rmtree(source)
        return files

    def save(self, step, seed="", name=None):
        files = {
            "config.json": b"{}",
            "model.safetensors": weights(f"{step}{seed}"),
            "optimizer.safetensors": weights(f"{step}{seed} optimizer"),
            "rng_state.bin": b"rng",
            "DONE": b"",
        }
        return self.put(f"run/{name or f'step-{step}'}", files)

    def delete(self, path):
        with self.writer.writing() as writing:
            above, _, name = path.encode().rpartition(b"/")
            tree = writing.store.catalog.tree
            tree.remove(tree.resolve(above).id, name, 0)
            writing.sync()

    def open(self, **options):
        return open_volume(remote=self.remote, **self.keys, **options)


@pytest.fixture
def new_lab(monkeypatch):
    monkeypatch.setenv("CKPTFS_FOLLOW_INTERVAL", "0.02s")
    return Lab


@pytest.fixture
def lab(new_lab, tmp_path):
    return new_lab(tmp_path)


@pytest.fixture
def encrypted(new_lab, tmp_path, run):
    run("key", "generate", tmp_path / "key")
    return new_lab(tmp_path, key_file=tmp_path / "key")


@pytest.fixture
def run():
    """Runs a command in this process, and raises its error."""
    from click.testing import CliRunner

    from ckptfs_cli.main import cli

    def invoke(*words):
        result = CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return invoke


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of this process's reads from packs."""
    from ckptfs.repository.repository import Repository

    sizes, read = [], Repository.read_payloads

    def counted(self, pack, chunks):
        sizes.append(max(c.start + c.length for c in chunks) - min(c.start for c in chunks))
        return read(self, pack, chunks)

    monkeypatch.setattr(Repository, "read_payloads", counted)
    return sizes
