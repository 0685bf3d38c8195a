"""Finding out, before a job does, that the checkpoint it would resume from has no good copy left.

A snapshot says which chunks are bad in the primary, but not which files are lost: that depends on the
reader's replicas and hot files. So the bad chunks are looked for, but only those that a resume would need.
"""

import os
from contextlib import closing, suppress

from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.linux.sparse import data_ranges
from ckptfs.model import Version
from ckptfs.repository.chunks import MAX_CHUNK
from ckptfs.repository.generation import Generation
from ckptfs.repository.repository import Repository
from ckptfs.store.boot import has_rebooted
from ckptfs.store.hot_repair import stamp
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, open_repository
from ckptfs.store.store import Store
from ckptfs.store.unreadable import unreadable


def is_lost(store: Store, generation: Generation) -> bool:
    """Whether a job could not load it, although no file of it is marked as damaged. This records nothing."""
    catalog = store.catalog
    versions = catalog.versions.among(generation.versions().values())
    unstored = [version for version in versions if version.hot and not version.stored]
    if any(
        _is_gone(store, version) or (not version.synced and has_rebooted(store.catalog))
        for version in unstored
    ):
        return True
    stored = [version.id for version in versions if version.stored]
    return any(has_no_good_copy(store, version) for version in catalog.chunks.with_bad_extents(stored))


def missing_versions(store: Store) -> set[int]:
    """Return the versions whose only copy was removed or cut short from outside the mount."""
    return {v.id for v in store.catalog.versions.unstored() if v.hot and not v.damaged and _is_gone(store, v)}


def still_unreadable(store: Store) -> set[int]:
    """Return the versions that the publisher could not read, and that cannot be read now either."""
    found = set()
    for version in store.catalog.versions.among(unreadable(store.catalog)):
        try:
            with store.hot_files.path(version.hot or 0).open("rb", buffering=0) as file:
                for start, stop in data_ranges(file.fileno(), version.size):
                    for offset in range(start, stop, MAX_CHUNK):
                        os.pread(file.fileno(), MAX_CHUNK, offset)
        except OSError:
            found.add(version.id)
    return found


def _is_gone(store: Store, version: Version) -> bool:
    found = stamp(store.hot_files.path(version.hot or 0))
    # A writer may have taken the file over meanwhile, or the version may have been uploaded and evicted.
    return (found is None or found[0] < version.size) and store.catalog.versions.find(version.id) == version


def has_no_good_copy(store: Store, version: int) -> bool:
    """Whether one of a version's bad chunks is in no hot file and no remote. A silent remote may have it."""
    if not (bad := store.catalog.chunks.bad_extents(version)):
        return False
    from ckptfs.store.inspector import Inspector

    with suppress(Unreachable, UsageError), closing(Inspector(store, _remotes(store))) as inspector:
        return any(data is None for _, data in inspector.contents(bad))
    return False


def is_in_a_remote(store: Store, version: int) -> bool:
    """Whether the remotes alone give back each of a version's chunks that is marked as bad."""
    from ckptfs.data.read.reader import ChunkReader

    chunks = store.catalog.chunks
    with suppress(UsageError), closing(ChunkReader(chunks, _remotes(store))) as reader:
        fetched = (data for extent in chunks.bad_extents(version) for _, data in reader.fetch([extent.hash]))
        return not any(isinstance(data, CkptfsError) for data in fetched)
    return False


def _remotes(store: Store) -> list[Repository]:
    return [open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT) for spec in store.specs_in_use()]
