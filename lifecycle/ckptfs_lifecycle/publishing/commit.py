"""Writing a snapshot, and noting that it was written. docs/format.md derives the order of the steps."""

import time
from itertools import chain

from ckptfs import records, snapshots
from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.changes import PACK, VERSION, Change
from ckptfs.lease import Lease
from ckptfs.loading import last_snapshot
from ckptfs.snapshots import Snapshot
from ckptfs_lifecycle.publishing.cut import Cut

_BATCH = 200


def commit(catalog: Catalog, lease: Lease, cut: Cut, *, compact: bool = False) -> None:
    """Publish a cut whose versions are all stored. With `compact`, rewrite all the metadata as well."""
    new, changes = _content_records(catalog, cut)
    new |= cut.records
    last = last_snapshot(catalog)
    compact = compact or catalog.get("noting", False)  # A crash left `published` between two snapshots.
    # After an unconfirmed attempt, or in a new epoch, the remote's newest snapshot may not be `last`.
    if new or compact or last is None or last.key != catalog.get("attempted"):
        below = last.segments if last else []
        first = 0 if compact else snapshots.first_to_merge(below, snapshots.record_bytes(new.items()))
        kept = (record for record in catalog.published.from_segment(first) if record[0] not in new)
        merged = (record for record in chain(new.items(), kept) if first or record[1] is not None)
        segment = snapshots.write_segment(lease.remote, lease.epoch, merged)
        key = snapshots.snapshot_key(lease.epoch, catalog.tick())
        snapshot = Snapshot(
            key, catalog.get("volume"), time.time(), catalog.last_id(), [*below[:first], segment]
        )
        catalog.set("attempted", key)
        catalog.sync()
        snapshots.write_snapshot(lease.remote, snapshot)
        lease.check()
        _note(catalog, snapshot, new)
    catalog.changes.settle(cut.changes + changes)


def _content_records(catalog: Catalog, cut: Cut) -> tuple[dict[bytes, bytes | None], list[Change]]:
    """Packs and versions, from one view, so that no version is published without its chunks."""
    new: dict[bytes, bytes | None] = {}
    with catalog.read():
        changes = [change for change in catalog.changes.since() if change.kind in (PACK, VERSION)]
        for change in changes:
            if change.kind == PACK:
                new[records.pack_key(change.name)] = catalog.chunks.pack_record(change.name.decode())
        for number in cut.versions.keys() | {int.from_bytes(c.name) for c in changes if c.kind == VERSION}:
            version = catalog.versions.find(number)
            if version is None:
                new[records.version_key(number)] = None
            elif not version.durable or number not in cut.versions:
                assert version.stored
                new[records.version_key(number)] = records.encode_version(
                    version, catalog.chunks.extents(number)
                )
        return {key: value for key, value in new.items() if catalog.published.get(key) != value}, changes


def _note(catalog: Catalog, snapshot: Snapshot, new: dict[bytes, bytes | None]) -> None:
    """Update the catalog's copy of the snapshot, in transactions short enough not to stall a save."""
    top, keys = len(snapshot.segments) - 1, sorted(new)
    with catalog.write() as tx:
        tx.set("snapshot", snapshot)
        tx.set("noting", True)
    for start in range(0, len(keys), _BATCH):
        with catalog.write():
            for key in keys[start : start + _BATCH]:
                catalog.published.put(key, new[key], top, records.versions_named(key, new[key]))
                if key[:1] == records.VERSION and new[key] is not None:
                    catalog.versions.update(records.number_of(key), durable=1)
    with catalog.write() as tx:
        catalog.published.merge(top)
        tx.set("noting", False)
