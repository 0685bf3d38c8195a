"""Going on without a dead node. What only it had is marked lost, and is set aside if the node returns."""

import logging

from ckptfs.catalog.jobs import origin_of
from ckptfs.catalog.state import OWN_LOSS
from ckptfs.model import Inode, show
from ckptfs.store.disposal import HotFilePaths, version_names
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.heal.revert import revert
from ckptfs_lifecycle.layouts import Found, Layouts

log = logging.getLogger(__name__)


def fail_overdue_nodes(store: Store) -> None:
    catalog = store.catalog
    for node in catalog.nodes.disconnect_overdue():
        with catalog.write():
            was_live = any(other.id == node for other in catalog.nodes.others())
            message = catalog.nodes.declare_dead(node) and _clean_up_after(store, node)
        if message and was_live:
            log.warning("%s", message)


def _clean_up_after(store: Store, node: int) -> str:
    """Release what a dead node held, mark its files that were not uploaded as lost, and return a message."""
    catalog, finder = store.catalog, Finder(store, Layouts(store.settings.layouts))
    hot_paths = HotFilePaths(catalog, node)
    only_copies = hot_paths.lacking_in_remote()
    catalog.jobs.lose(node)
    for inode in catalog.handles.clear(node):
        catalog.tree.forget_if_unused(inode)
    closed = [v.id for v in catalog.versions.unstored() if v.node == node and not v.damaged]
    lost = list(version_names(catalog, closed).values())
    for version in closed:
        catalog.versions.update(version, damaged=1)
    affected = set(filter(None, map(catalog.tree.inode_of_version, closed)))
    for found in filter(None, (catalog.tree.inode(inode) for inode, _ in catalog.nodes.open_files(node))):
        lost += catalog.tree.paths(found.id)[:1] if found.closing_size is not None else []
        _end_writing(store, finder, found)
        affected.add(found.id)
    broken = set()
    for found in filter(None, map(catalog.tree.inode, sorted(affected))):
        for path in catalog.tree.paths(found.id):
            if not found.is_being_written and catalog.versions[found.version].is_lost:
                if finder.is_in_checkpoint(path, found):  # Healing deals with checkpoints.
                    catalog.tree.update(found.id, ctime=found.ctime)
                    broken.add(finder.locate(path, found))
                else:
                    revert(store, path)
    hot_paths.give_up(hot_paths.files, only_copies)
    message = f"{catalog.nodes.host(node)} has been silent for longer than its lease, and is taken for dead."
    if lost:
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        message += f" It had not uploaded {show(min(lost))}{more}."
        catalog.nodes.note_loss(message, lost, node)
        for checkpoint in filter(None, broken):
            _record_loss_for_peers(store, finder, checkpoint, message)
    return message


def _record_loss_for_peers(store: Store, finder: Finder, checkpoint: Found, message: str) -> None:
    """Fail the next sync of each node that saved another part of this checkpoint, however late it comes."""
    parts = store.catalog.versions.among(finder.sight(checkpoint).versions().values())
    with store.catalog.write() as tx:
        for node in {version.node for version in parts if version.node and not version.is_lost}:
            tx.set(OWN_LOSS, (tx.last_id(), message, checkpoint.run), node)


def _end_writing(store: Store, finder: Finder, inode: Inode) -> None:
    """Close a file that a dead node was writing.

    A file in a checkpoint is lost, unless it was captured whole. Any other file keeps its last version.
    """
    catalog = store.catalog
    catalog.tree.update(inode.id, work=None, closed_at=None, fsynced_size=None)
    in_checkpoint = any(finder.is_in_checkpoint(path, inode) for path in catalog.tree.paths(inode.id))
    if inode.version is None or (in_checkpoint and not inode.is_captured_elsewhere):
        lost = catalog.versions.add(0, None, None, origin_of(inode), stored=0, damaged=1)
        catalog.tree.update(inode.id, version=lost)
