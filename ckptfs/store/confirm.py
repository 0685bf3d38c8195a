"""Finds out which files the remote can give back, before a hot file is evicted or a job resumes."""

from contextlib import suppress

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.inventory import Inventory
from ckptfs.catalog.packing import PackingIndex
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import CONFIRMED, HAD_BAD_CHUNKS
from ckptfs.errors import Damaged
from ckptfs.repository.keys import PACKS
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store


def confirm_packs(store: Store, repository: Repository, *, again: bool = False) -> None:
    """Mark as bad the packs that the remote lacks, so that the hot files with their chunks are not evicted.

    That a file is durable was shown for one remote and one line of snapshots. So this lists the packs when
    either has changed, or if asked to look `again`.
    """
    catalog = store.catalog
    _load_for_hot_files(catalog)
    if not again and catalog.get(CONFIRMED) == repository.url:
        return
    if catalog.shared or catalog.versions.hot_files():
        wanted = Repairs(catalog).packs_with(bad=False)
        for name in wanted - {found.key for found in repository.objects(PACKS)}:
            PackingIndex(catalog).mark_pack_bad(name)
    catalog.set(CONFIRMED, repository.url)


def load_for_damage(store: Store) -> None:
    """Load the whole index if a chunk is known to be bad, since only that shows which files have it."""
    if store.catalog.get(HAD_BAD_CHUNKS):
        with suppress(Damaged):
            store.catalog.chunks.load_all()


def _load_for_hot_files(catalog: Catalog) -> None:
    """Load the parts of the index with the hot files' chunks. Until then, those files cannot be evicted."""
    if not catalog.chunks.parts.is_whole():
        whole = (file for file in Inventory(catalog).files() if file.complete)
        catalog.chunks.load_versions({version for file in whole for version in file.versions})
