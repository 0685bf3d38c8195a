"""Small checkpoints, and a run on a mount to save them in."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import safetensors.numpy

from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.session.writer import Writer


def weights(seed, nans=0, count=20_000):
    """A safetensors file that no other seed gives."""
    values = np.random.default_rng(list(str(seed).encode())).standard_normal(count, np.float32)
    values[:nans] = np.nan
    return safetensors.numpy.save({"weight": values})


def files_of(top):
    """The content of each file and the target of each link."""
    return {
        str(path.relative_to(top)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in top.rglob("*")
        if path.is_symlink() or path.is_file()
    }


class Run:
    def __init__(self, node, name):
        self.node, self.name, self.dir = node, name, node / name

    def __enter__(self):
        self.dir.mkdir()
        self.store = Store(self.node.store)
        return self

    def __exit__(self, *_):
        self.store.catalog.close()
        shutil.rmtree(self.dir)

    def __truediv__(self, name):
        return self.dir / name

    def write(self, name, data):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_bytes(data)

    def save(self, name, seed=None, *, torn=False, nans=0):
        """Save a step directory of two files."""
        seed = f"{self.name} {seed or name}"
        self.write(f"{name}/model.safetensors", weights(seed, nans))
        self.write(f"{name}/optimizer.safetensors", weights(f"{seed} optimizer")[: 999 if torn else None])

    def names(self):
        return sorted(os.listdir(self.dir))

    def files(self):
        return files_of(self.dir)

    def sync(self):
        Writer(self.store, None).sync(100)

    def heal(self, **options):
        """Return what healing said of this run."""
        self.sync()
        said = []
        healer.heal(self.store, said.append, **options)
        return "\n".join(line for line in said if self.name in line).replace(f"{self.name}/", "")

    def undelete(self, name):
        healer.undelete(self.store, f"{self.name}/{name}".encode())

    def states(self):
        found = reports.list_checkpoints(self.store, self.name.encode())
        return {os.path.basename(checkpoint.path): checkpoint.state for checkpoint in found}

    def latest(self):
        return os.path.basename(reports.latest(self.store, self.name.encode()).path)

    @contextmanager
    def unchanged(self):
        before = self.files()
        yield
        assert self.files() == before
