"""Brings a catalog up to a snapshot, at a cost that depends on what changed. No record is trusted."""

import stat
import time

from ckptfs.catalog import changes, volume_settings
from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.load import validate
from ckptfs.catalog.load.apply import Applier
from ckptfs.catalog.state import ATTEMPTED, RECORDING, SNAPSHOT, WROTE
from ckptfs.model import ROOT, Entry, join, split
from ckptfs.remote import NotFound
from ckptfs.repository import records, settings, snapshots
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import Snapshot

Found = dict[bytes, tuple[bytes | None, int]]
"""Each record's value, and the index of its segment."""


def last_snapshot(catalog: Catalog) -> Snapshot | None:
    """Return the snapshot that the catalog last committed or loaded."""
    fields = catalog.get(SNAPSHOT)
    return Snapshot.from_list(fields) if fields else None


def to_load_again(catalog: Catalog) -> str | None:
    """Return the key of the last snapshot, if a read has replaced its index with that of a later one."""
    with catalog.read() as tx:
        last = None if tx.get(WROTE) else last_snapshot(catalog)
        return last.key if last and sorted(last.parts) != catalog.chunks.parts.all() else None


def fetch(repository: Repository, key: str) -> tuple[Snapshot, Found]:
    """Read a snapshot with its records, or a newer one if gc deletes it meanwhile."""
    return _fetch(repository, key, [])[:2]


def fetch_changes(catalog: Catalog, repository: Repository, key: str) -> tuple[Snapshot, Found, int]:
    """Like `fetch`, but leave out the bottom segments that the catalog has, and say how many they are."""
    last = last_snapshot(catalog)
    snapshot, found, shared = _fetch(
        repository, key, last.segments if last and not catalog.get(RECORDING) else []
    )
    if shared and not found.keys() >= set(catalog.published.keys_from_segment(shared)):
        return _fetch(repository, key, [])  # It does not descend from ours: that was a fenced writer's.
    return snapshot, found, shared


def _fetch(repository: Repository, key: str, known: list[snapshots.Segment]) -> tuple[Snapshot, Found, int]:
    while True:
        try:
            with validate.refusing(key):
                snapshot = repository.read_snapshot(key)
                validate.check_snapshot(snapshot, key)
                shared = sum(snapshot.segments[: n + 1] == known[: n + 1] for n in range(len(known)))
                shared = min(shared, len(snapshot.segments))
                found = repository.read_records(snapshot.segments[shared:])
            return snapshot, {k: (value, index + shared) for k, (value, index) in found.items()}, shared
        except NotFound:
            if (newer := repository.newest_snapshot(key)) is None:
                raise
            key = newer


def load(catalog: Catalog, snapshot: Snapshot, found: Found, shared: int = 0) -> None:
    """Make the catalog show a snapshot, or on failure leave it as it was.

    The catalog's own changes are undone. A file that is open keeps its inode and its bytes.
    """
    with catalog.write() as tx:
        catalog.skip_ids(snapshot.last_id)
        stale = _own_changes(catalog)
        catalog.chunks.parts.follow(snapshot.parts, changed=[k for k in stale if k[:1] == records.PACK])
        if not shared:
            for key in set(catalog.published.keys()) - found.keys():
                catalog.published.put(key, None, 0, ())
                stale.add(key)
            catalog.published.merge(0)
        for key, (value, segment) in found.items():
            if differs := catalog.published.get(key) != value:
                stale.add(key)
            if differs or segment:
                with validate.refusing(snapshot.key, key):
                    catalog.published.put(key, value, segment, records.versions_named(key, value))
        Applier(catalog, snapshot).run(stale)
        if record := catalog.published.get(settings.KEY):
            volume_settings.note_record(catalog, record)
        tx.set(SNAPSHOT, snapshot)
        tx.set(ATTEMPTED, snapshot.key)
        tx.set(WROTE, False)
        tx.set(RECORDING, False)


def _own_changes(catalog: Catalog) -> set[bytes]:
    """Return the keys of the records from which the catalog may differ.

    It may have healed a run, for instance, or once have been the writer's.
    """
    keys, paths = set(), set()
    for change in catalog.changes.since():
        if change.is_name:
            parent, name = change.place()
            paths |= {join(directory, name) for directory in catalog.tree.paths(parent)}
        elif change.kind != changes.PART:
            kinds = {changes.PACK: records.PACK, changes.VERSION: records.VERSION}
            keys.add(kinds.get(change.kind, records.GENERATION) + change.name)
    if catalog.get(WROTE):  # A writer also leaves things out of its snapshots.
        paths = {b""}
        keys |= {
            *catalog.published.keys(),
            *(records.generation_key(g.id) for g in catalog.generations.under()),
        }
    for path in paths:
        top = catalog.tree.resolve(path)
        below = (name for name, _ in catalog.tree.walk(top, path)) if top else ()
        keys |= {*map(records.path_key, (path, split(path)[0], *below))}
        keys |= {*catalog.published.keys(*records.keys_below(path))}
    return keys


def make_root(catalog: Catalog, uid: int, gid: int) -> None:
    if catalog.tree.inode(ROOT) is None:
        now = time.time_ns()
        catalog.tree.make(Entry(stat.S_IFDIR | 0o755, uid, gid, 0, now, now, now), ROOT)
