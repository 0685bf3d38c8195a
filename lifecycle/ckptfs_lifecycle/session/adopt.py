"""Adopting a snapshot that another writer made, without losing files that only this store has."""

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.inventory import Inventory
from ckptfs.catalog.load import loader
from ckptfs.catalog.state import COMMON_ID, CONFIRMED, VOLUME, WROTE
from ckptfs.errors import Damaged
from ckptfs.progress import Notify
from ckptfs.repository import lineage
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import Snapshot
from ckptfs.store.disposal import HotFilePaths, set_aside_unknown
from ckptfs.store.store import Store


def adopt(
    store: Store,
    repository: Repository,
    snapshot: Snapshot,
    found: loader.Found,
    tell: Notify,
    shared: int = 0,
) -> None:
    """Make the catalog show `snapshot`. Hot files that the snapshot lacks are set aside, and others stay.

    The exception is a durable file that a later writer saw and deleted, which is not kept. `found` and
    `shared` come from `loader.fetch` or `loader.fetch_changes`.
    """
    catalog = store.catalog
    if snapshot.volume != catalog.get(VOLUME):
        raise Damaged(
            f"{repository.url}/{snapshot.key} belongs to another volume. Move it out of the remote."
        )
    with catalog.write() as tx:
        wrote, descends = tx.get(WROTE), _descends(catalog, snapshot, found, shared)
        if descends and not wrote:
            loader.load(catalog, snapshot, found, shared)
            return
        # A writer's catalog holds more than its last snapshot, so it starts afresh, unless files are open.
        afresh = bool(wrote) and not store.is_mounted
        if tx.get(COMMON_ID) is None or not descends:
            last = loader.last_snapshot(catalog)
            tx.set(COMMON_ID, last.last_id if last and descends else 0)
        _load(catalog, snapshot, found, shared, descends=descends, afresh=afresh)
        tx.set(CONFIRMED, None)
    catalog.sync()
    cause = "Another node has written since this store did."
    if not descends:
        cause = f"{repository.url} lacks files that this store has, as after the promotion of a replica."
    set_aside_unknown(store.hot_files, tell, cause)


def _descends(catalog: Catalog, snapshot: Snapshot, found: loader.Found, shared: int) -> bool:
    """Say whether `snapshot` continues the history of the last snapshot that this store has."""
    if (last := loader.last_snapshot(catalog)) is None:
        return True
    ours = catalog.published.get(lineage.KEY)
    theirs = found[lineage.KEY][0] if lineage.KEY in found else ours if shared else None
    return lineage.descends(snapshot.key, lineage.decode(theirs), last.key, lineage.decode(ours))


def _load(
    catalog: Catalog, snapshot: Snapshot, found: loader.Found, shared: int, *, descends: bool, afresh: bool
) -> None:
    hot_paths, inventory = HotFilePaths(catalog), Inventory(catalog)
    versions = catalog.versions.among(hot_paths.versions)
    contents = {v.id: catalog.chunks.digest(v.id, v.size) for v in versions if v.stored}
    deletable = {version.id for version in versions if version.durable and descends}
    trash = inventory.trash()
    if afresh:
        catalog.forget_volume()
        inventory.add_trash(trash if descends else ())
    loader.load(catalog, snapshot, found, shared)
    # Two writers may have given one id to different content, so the records are compared.
    loaded = ((version, catalog.published.version(version)) for version in contents)
    kept = {version for version, record in loaded if record and record.digest == contents[version]}
    only_copies = hot_paths.only_copies(lambda version: version in kept or version in deletable)
    leaving = []
    for file in hot_paths.files:
        staying = [version for version in file.versions if version in kept]
        if file.id in only_copies or (afresh and not staying):
            leaving.append(file)
        elif afresh:
            inventory.enter(file._replace(versions=staying))
    hot_paths.give_up(leaving, only_copies)
