"""Checks that the remote still has the packs on which evicting a hot file relies."""

from ckptfs.catalog.packing import PackingIndex
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import CONFIRMED
from ckptfs.repository.keys import PACKS
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store


def confirm_packs(store: Store, repository: Repository, *, again: bool = False) -> None:
    """Mark as bad the packs that the remote lacks, so that the hot files with their chunks are not evicted.

    That a file is durable was shown for one remote and one line of snapshots. So this lists the packs when
    either has changed, or if asked to look `again`.
    """
    catalog = store.catalog
    if not again and catalog.get(CONFIRMED) == repository.url:
        return
    if catalog.shared or catalog.versions.hot_files():
        wanted = Repairs(catalog).packs_with(bad=False)
        for name in wanted - {found.key for found in repository.objects(PACKS)}:
            PackingIndex(catalog).mark_pack_bad(name)
    catalog.set(CONFIRMED, repository.url)
