import os
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
from support.stress_models import write

from ckptfs.catalog.state import EPOCH
from ckptfs.config.retention import make_policy
from ckptfs.remote import open_remote
from ckptfs.repository.lease import Lease
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.checkpoints.guard import freeze_before_losing
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention import pruner
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.session.writer import writer
from ckptfs_lifecycle.transfer.importer import import_tree
from ckptfs_lifecycle.transfer.restorer import restore


class Watched:
    """A remote that logs each call, and lets a test act just before or after one."""

    def __init__(self, inner):
        self.inner, self.url, self.calls = inner, inner.url, []
        self.before = self.after = lambda verb, key: None

    def __getattr__(self, verb):
        def call(key="", *arguments, **options):
            self.calls.append((verb, key))
            self.before(verb, key)
            result = getattr(self.inner, verb)(key, *arguments, **options)
            self.after(verb, key)
            return result

        return call


class Volume:
    """A store with no mount, on a directory remote, driven in this process."""

    def __init__(self, directory, store, writing):
        self.directory, self.store, self.writer = directory, store, writing
        self.remote = directory / "remote"
        self.watched = Watched(open_remote(store.remote_specs()[0]))
        self.repository = Repository(self.watched)
        self.publisher = Publisher(store, Lease(self.repository, store.id, store.catalog.get(EPOCH), 30))

    @contextmanager
    def importing(self):
        source = self.directory / "source"
        source.mkdir()
        yield source
        import_tree(self.writer, source, b"")
        shutil.rmtree(source)

    def save(self, path, files, age=0):
        with self.importing() as source:
            write(source / path, files)
            for name in files:
                os.utime(source / path / name, (time.time() - age,) * 2)
        return files

    def link(self, path, target):
        with self.importing() as source:
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            (source / path).symlink_to(target)

    def remove(self, path):
        tree, (above, _, name) = self.store.catalog.tree, path.encode().rpartition(b"/")
        with self.store.catalog.write():
            freeze_before_losing(self.store, Layouts(), tree.resolve(path.encode()), path.encode())
            tree.remove(tree.resolve(above).id, name, time.time_ns())
        self.writer.sync()

    def set(self, **settings):
        self.store.settings = replace(self.store.settings, **settings)

    def prune(self, top="", *, dry_run=False, quarantined=False, **rules):
        policies = [make_policy(rules)] if rules else []
        options = {"quarantined": quarantined, "dry_run": dry_run, "publisher": lambda: self.publisher}
        return pruner.prune(self.store, top.encode(), policies, measure=True, **options)

    def gc(self, grace=0, max_unused=0):
        self.set(grace=grace, max_unused=max_unused)
        return collect(self.store, self.publisher)

    def undelete(self, path):
        healer.undelete(self.store, path.encode())
        self.writer.sync()

    def paths(self, *, deleted=False):
        return [each.path for each in reports.list_checkpoints(self.store, deleted=deleted)]

    def objects(self, prefix=""):
        return {each.key: each.size for each in self.watched.inner.list(prefix)}

    def packed(self):
        return sum(self.objects("packs/").values())

    def restored(self, path):
        """A checkpoint's files, as a new store gets them from the remote alone."""
        copy = self.directory / "copy"
        with stores.reading(None, {"remote": [str(self.remote)]}, print) as store:
            restore(store, path.encode(), copy, print)
        files = {file.name: file.read_bytes() for file in copy.iterdir()}
        shutil.rmtree(copy)
        return files


@pytest.fixture
def volume(tmp_path, new_catalog):
    flags = {"remote": [str(tmp_path / "remote")], "catalog": new_catalog()}
    with (
        Store(tmp_path / "store", flags, create=True) as store,
        writer(store, print, create=True) as writing,
    ):
        yield Volume(tmp_path, store, writing)
