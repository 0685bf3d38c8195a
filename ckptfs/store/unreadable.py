"""Files that the disk cannot read. They are held back, so that they do not stop everything else.

One read error does not show that a file is lost, so it stays in the tree and is tried again.
"""

import logging
from collections.abc import Callable, Mapping

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.state import UNREADABLE

log = logging.getLogger(__name__)


def unreadable(catalog: Catalog) -> dict[int, str]:
    """Return the cause for each version that could not be read, and that is still to be uploaded."""
    with catalog.read() as tx:
        causes: dict[int, str] = dict(tx.get(UNREADABLE))
        waiting = (v for v in catalog.versions.among(causes) if not (v.stored or v.damaged))
        return {version.id: causes[version.id] for version in waiting}


def cannot_upload(catalog: Catalog) -> set[int]:
    """Return the versions that no snapshot can have, for good or for now."""
    return {version.id for version in catalog.versions.lost()} | unreadable(catalog).keys()


def hold_back(catalog: Catalog, causes: Mapping[int, str]) -> None:
    with catalog.write() as tx:
        known = unreadable(catalog)
        tx.set(UNREADABLE, list((known | dict(causes)).items()))
    for version in causes.keys() - known.keys():
        log.error("%s It is held back, and tried again later.", causes[version])


def problem(catalog: Catalog, matters: Callable[[bytes], bool] = lambda _path: True) -> str | None:
    """Return what to tell the user while such a file is in the tree and is not durable, or None.

    Being stored is not enough: a node of a cluster may upload the file just after a snapshot has left it out.
    """
    with catalog.read() as tx:
        causes: dict[int, str] = dict(tx.get(UNREADABLE))
        left_out = [v.id for v in catalog.versions.among(causes) if not (v.durable or v.damaged)]
        paths = catalog.tree.paths_of_versions(left_out)
    shown = sorted(version for version in paths if any(map(matters, paths[version])))
    if not shown:
        return None
    more = f" {len(shown) - 1} more cannot be read either." if len(shown) > 1 else ""
    return (
        f"{causes[shown[0]]}{more} Other files are uploaded. Check the disk, or delete or rewrite the file."
    )
