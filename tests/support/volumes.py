"""Volumes that are written and read in this process, with no mount, and ways to damage them."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from ckptfs.store.store import Store
from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.session.writer import writer
from ckptfs_lifecycle.transfer import restorer
from ckptfs_lifecycle.transfer.importer import import_tree


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def objects(top, *folders):
    """The bytes of a directory remote's objects, by key."""
    found = (path for folder in folders or ("packs", "meta", "snapshots") for path in top.glob(f"{folder}/*"))
    return {str(path.relative_to(top)): path.read_bytes() for path in found}


def restored(*remotes, path=b"", said=None):
    """The files that a new node gets from these remotes alone."""
    tell = (said if said is not None else []).append
    with (
        tempfile.TemporaryDirectory() as scratch,
        stores.reading(None, {"remote": [str(each) for each in remotes]}, tell) as store,
    ):
        restorer.restore(store, path, out := Path(scratch, "out"), tell, None)
        return {str(file.relative_to(out)): file.read_bytes() for file in out.rglob("*") if file.is_file()}


class Volume:
    """One store. `files` is what has been saved through it, and `said` what it has told its user."""

    def __init__(self, path, *remotes, **flags):
        self.path, self.remotes, self.flags = path, remotes, flags
        self.files, self.said = {}, []

    def store(self, *remotes, **flags):
        urls = [str(each) for each in remotes or self.remotes]
        return Store(self.path, {"remote": urls, **self.flags, **flags}, create=True)

    @contextmanager
    def writing(self, *remotes, **flags):
        with self.store(*remotes, **flags) as store, writer(store, self.said.append, create=True) as writing:
            yield writing

    def sync(self, *remotes, **flags):
        with self.writing(*remotes, **flags) as writing:
            writing.sync()

    def save(self, name, data, writing=None):
        if writing is None:
            with self.writing() as own:
                return self.save(name, data, own)
        source = Path(tempfile.mkdtemp(dir=self.path.parent), "file")
        source.write_bytes(data)
        import_tree(writing, source, name.encode())
        shutil.rmtree(source.parent)
        self.files[name] = data
        return None

    def remove_and_collect(self, name, writing):
        """For a name in the root."""
        tree = writing.store.catalog.tree
        tree.remove(tree.resolve(b"").id, name.encode(), 0)
        del self.files[name]
        collect(writing.store, writing.publisher())

    def version(self, name):
        with self.store() as store:
            return store.catalog.versions[store.catalog.tree.resolve(name.encode()).version]

    def hot_file(self, name):
        """Make a file hot, and say where it is."""
        with self.store() as store:
            prefetcher.prefetch(store, name.encode())
            return store.hot_files.path(self.version(name).hot)

    def places(self, name):
        """Where the chunks of a file are, in order."""
        with self.store() as store:
            hashes = [extent.hash for extent in store.catalog.chunks.extents(self.version(name).id)]
            found = store.catalog.chunks.locate(hashes)
            return [found[hash] for hash in hashes]

    def damage(self, remote, name, which=None):
        """Flip a bit in one of a file's chunks, by default its largest."""
        places = self.places(name)
        pack, chunk = max(places, key=lambda place: place.chunk.size) if which is None else places[which]
        flip(remote / pack, chunk.start + chunk.length // 2)
        return pack
