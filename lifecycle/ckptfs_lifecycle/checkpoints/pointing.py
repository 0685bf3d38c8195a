"""A run's pointers, such as `latest`, as the catalog has them."""

from ckptfs.errors import Damaged
from ckptfs.remotes import Contents
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints.finding import listing
from ckptfs_lifecycle.layouts import Layouts, Pointer


class LenientContents(Contents):
    """For healing, to which a pointer with no good copy is an empty one. It stops `prune`."""

    def read(self, version_id: int, offset: int, size: int) -> bytes:
        try:
            return super().read(version_id, offset, size)
        except Damaged:
            return b""


def pointers_in(store: Store, contents: Contents, run: bytes) -> list[Pointer]:
    catalog = store.catalog
    with catalog.read():
        directory = catalog.tree.resolve(run)
        children = catalog.tree.children(directory.id) if directory else []
    files = {name: inode.entry() for _, name, inode in children if inode.version or not inode.is_file}
    return Layouts.pointers(listing(store, contents, files))
