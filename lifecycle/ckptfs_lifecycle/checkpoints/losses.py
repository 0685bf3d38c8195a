"""Finding out, before a job does, that the checkpoint it would resume from has no good copy left.

A snapshot says which chunks are bad in the primary, but not which files are lost: that depends on the
reader's replicas and hot files. So the bad chunks are looked for, but only those that a resume would need.
"""

import os
from contextlib import closing, suppress

from ckptfs.errors import Unreachable, UsageError
from ckptfs.linux.sparse import data_ranges
from ckptfs.model import Version
from ckptfs.repository.chunks import MAX_CHUNK
from ckptfs.repository.generation import Generation
from ckptfs.repository.repository import Repository
from ckptfs.store.boot import has_rebooted
from ckptfs.store.hot_repair import stamp
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, specs_in_use
from ckptfs.store.store import Store
from ckptfs.store.unreadable import unreadable


def is_lost(store: Store, generation: Generation) -> bool:
    """Whether a job could not load it, although no file of it is marked as damaged. This records nothing."""
    catalog = store.catalog
    versions = catalog.versions.among(generation.versions().values())
    unstored = [version for version in versions if version.hot and not version.stored]
    if any(_is_gone(store, version) or (not version.synced and has_rebooted(store)) for version in unstored):
        return True
    stored = [version.id for version in versions if version.stored]
    return any(has_no_good_copy(store, version) for version in catalog.chunks.with_bad_extents(stored))


def mark_missing(store: Store) -> None:
    """Mark as damaged the versions whose only copy was removed or cut short from outside the mount."""
    versions = store.catalog.versions
    for version in versions.unstored():
        if version.hot and not version.damaged and _is_gone(store, version):
            versions.update(version.id, damaged=1)


def still_unreadable(store: Store) -> set[int]:
    """The versions that the publisher could not read, and that cannot be read now either."""
    found = set()
    for version in store.catalog.versions.among(unreadable(store.catalog)):
        try:
            with store.hot_path(version.hot or 0).open("rb", buffering=0) as file:
                for start, stop in data_ranges(file.fileno(), version.size):
                    for offset in range(start, stop, MAX_CHUNK):
                        os.pread(file.fileno(), MAX_CHUNK, offset)
        except OSError:
            found.add(version.id)
    return found


def _is_gone(store: Store, version: Version) -> bool:
    found = stamp(store.hot_path(version.hot or 0))
    # A writer may have taken the file over meanwhile, or the version may have been uploaded and evicted.
    return (found is None or found[0] < version.size) and store.catalog.versions.find(version.id) == version


def has_no_good_copy(store: Store, version: int) -> bool:
    """Not if a remote is silent: the good copy may be there."""
    with suppress(Unreachable, UsageError):
        return not has_good_copy(store, version)
    return False


def has_good_copy(store: Store, version: int) -> bool:
    """Look in the hot files and in every remote for each of a version's chunks that is marked as bad."""
    if not (bad := store.catalog.chunks.bad_extents(version)):
        return True
    from ckptfs.store.inspector import Inspector

    remotes = [Repository.open(spec, retry_timeout=SHORT_RETRY_TIMEOUT) for spec in specs_in_use(store)]
    with closing(Inspector(store, remotes)) as inspector:
        return all(data is not None for _, data in inspector.contents(bad))
