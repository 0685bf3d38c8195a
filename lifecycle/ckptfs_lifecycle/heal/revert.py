"""Replacing a lost ordinary file with the version that the remote has."""

from ckptfs.model import split
from ckptfs.repository import records
from ckptfs.store.store import Store


def revert(store: Store, path: bytes) -> None:
    """Put in a file's place the version that the remote has, if there is one."""
    catalog, (directory, name) = store.catalog, split(path)
    parent = catalog.tree.resolve(directory)
    assert parent is not None
    catalog.tree.remove(parent.id, name, None)
    published = catalog.published.get(records.path_key(path))
    if published and (entry := records.decode_entry(published)).version:
        cold = catalog.versions.clone(entry.version, None)
        catalog.tree.link(parent.id, name, catalog.tree.make(entry._replace(version=cold)), None)
