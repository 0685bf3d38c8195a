"""Writes a snapshot, and records it in the catalog. docs/internals/format.md derives the order."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

from ckptfs.catalog import volume_settings
from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.changes import PACK, PART, VERSION, Change
from ckptfs.catalog.limits import MAX_RECORD_BYTES
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import ATTEMPTED, RECORDING, SNAPSHOT
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.model import show
from ckptfs.repository import lineage, records, settings, snapshots
from ckptfs.repository.keys import snapshot_key
from ckptfs.repository.lease import Lease
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import Snapshot
from ckptfs.text.units import format_size
from ckptfs_lifecycle.publish.change_set import ChangeSet
from ckptfs_lifecycle.publish.index import IndexUpdate, record_part

_BATCH = 200
_VERSIONS_PER_QUERY = 32
_CONTENTS = (records.VERSION, records.HEAD)


def commit(catalog: Catalog, lease: Lease, change_set: ChangeSet, *, compact: bool = False) -> None:
    """Publish a change set whose versions are all stored. With `compact`, rewrite all the metadata too."""
    contents, changes = _content_records(catalog, change_set)
    _check_sizes(contents, change_set)
    index = IndexUpdate(catalog, contents, [int.from_bytes(c.name) for c in changes if c.kind == PART])
    new = catalog.published.differing(index.records) | change_set.records
    _check_sizes(new, change_set)
    last = last_snapshot(catalog)
    term = lineage.Term(lease.epoch, lease.store[:8], last.key if last else "")
    if terms := lineage.extended(catalog.published.get(lineage.KEY), term):
        new[lineage.KEY] = terms
    revision = volume_settings.newest_read(catalog)
    if revision and (record := settings.encode(revision)) != catalog.published.get(settings.KEY):
        new[settings.KEY] = record
    compact = compact or catalog.get(RECORDING)  # `published` is between two snapshots.
    # After an unconfirmed attempt, or in a new epoch, the remote's newest snapshot may not be `last`.
    if new or compact or not index.is_empty or last is None or last.key != catalog.get(ATTEMPTED):
        below = last.segments if last else []
        compact = compact or 2 * index.moved_bytes > sum(segment.size for segment in below)
        first = 0 if compact else snapshots.first_to_merge(below, snapshots.record_bytes(new.items()))
        kept = (record for record in catalog.published.from_segment(first) if record[0] not in new)
        merged = (record for record in chain(new.items(), kept) if first or record[1] is not None)
        with ThreadPoolExecutor(1, "index") as pool:
            parts = pool.submit(index.write, lease)
            segments = [*below[:first], lease.repository.write_segment(lease.epoch, merged)]
        key = snapshot_key(lease.epoch, catalog.tick())
        snapshot = Snapshot(
            key, catalog.volume_id(), time.time(), catalog.last_id(), segments, parts.result()
        )
        catalog.set(ATTEMPTED, key)
        catalog.sync()
        lease.repository.write_snapshot(snapshot)
        lease.check()
        _record(catalog, snapshot, index, new)
    catalog.changes.settle(change_set.changes + changes)


def _check_sizes(new: dict[bytes, bytes | None], change_set: ChangeSet) -> None:
    """Refuse a record that is too large. No node could load it, so the last snapshot must stay the newest."""
    for key, value in new.items():
        if value and len(value) > MAX_RECORD_BYTES and key[:1] == records.EVIDENCE:
            new[key] = None  # Another node then knows its verdict, and not who wrote it.
        elif value and len(value) > MAX_RECORD_BYTES and key[:1] in (records.VERSION, records.GENERATION):
            is_file, named = (
                key[:1] == records.VERSION,
                change_set.versions.get(records.number_of(key), b"A file"),
            )
            path = named if is_file else records.decode_generation(key, value).path
            raise CkptfsError(
                f"{show(path)} cannot be published: its list of {'chunks' if is_file else 'files'} takes "
                f"over {format_size(MAX_RECORD_BYTES)}. Move it out of the volume, or split it."
            )


def _content_records(
    catalog: Catalog, change_set: ChangeSet
) -> tuple[dict[bytes, bytes | None], list[Change]]:
    """Return the records of the packs and versions that may have changed, and the changes that they settle.

    They are read in one transaction, so that no version is published without its chunks.
    """
    new: dict[bytes, bytes | None] = {}
    with catalog.read():
        changes = [change for change in catalog.changes.since() if change.kind in (PACK, PART, VERSION)]
        names = [change.name.decode() for change in changes if change.kind == PACK]
        packs = catalog.chunks.pack_records(names)
        new |= {records.pack_key(name.encode()): packs.get(name) for name in names}
        numbers = change_set.versions.keys() | {int.from_bytes(c.name) for c in changes if c.kind == VERSION}
        found = catalog.versions.among(numbers)
        new |= dict.fromkeys(map(records.version_key, numbers - {version.id for version in found}))
        due = [version for version in found if not version.durable or version.id not in change_set.versions]
        for start in range(0, len(due), _VERSIONS_PER_QUERY):
            batch = due[start : start + _VERSIONS_PER_QUERY]
            extents = catalog.chunks.extents_of([version.id for version in batch])
            for version in batch:
                assert version.stored
                new[records.version_key(version.id)] = records.encode_version(version, extents[version.id])
    return new, changes


def _record(catalog: Catalog, snapshot: Snapshot, index: IndexUpdate, new: dict[bytes, bytes | None]) -> None:
    """Update the catalog's copy of the snapshot, in transactions short enough not to stall a save."""
    top = len(snapshot.segments) - 1
    with catalog.write() as tx:
        tx.set(SNAPSHOT, snapshot)
        tx.set(RECORDING, True)
    index.record(top)
    _record_segment(catalog, top, new)


def finish_recording(catalog: Catalog, repository: Repository) -> None:
    """Complete the catalog's copy of the last snapshot from the remote, if a crash has cut that short.

    The next snapshot repeats the copy wherever its change set is silent: in a checkpoint that is held back,
    or in another area. Half of one snapshot and half of another would mix two saves there.
    """
    if not catalog.get(RECORDING) or (snapshot := last_snapshot(catalog)) is None:
        return
    top, known = len(snapshot.segments) - 1, {part.number: part for part in catalog.chunks.parts.all()}
    with suppress(Damaged):  # The next commit then replaces all of that snapshot.
        found = repository.read_records(snapshot.segments[top:])
        for part in snapshot.parts:
            if known.pop(part.number, None) != part:
                record_part(catalog, part, {k: v for k, v in repository.read_part(part.key) if v}, top)
        for number in known:
            catalog.chunks.parts.remove(number)
        gone = dict.fromkeys(catalog.published.keys_from_segment(top))  # Segment 0 has no deletions.
        _record_segment(catalog, top, gone | {key: value for key, (value, _) in found.items()})


def _record_segment(catalog: Catalog, top: int, new: dict[bytes, bytes | None]) -> None:
    keys = sorted(new)
    for start in range(0, len(keys), _BATCH):
        batch = [
            (key, new[key], records.versions_named(key, new[key])) for key in keys[start : start + _BATCH]
        ]
        durable = [records.number_of(key) for key, value, _ in batch if key[:1] in _CONTENTS and value]
        with catalog.write():
            catalog.published.put_all(batch, top)
            catalog.versions.mark_durable(durable)
    with catalog.write() as tx:
        catalog.published.merge(top)
        tx.set(RECORDING, False)
