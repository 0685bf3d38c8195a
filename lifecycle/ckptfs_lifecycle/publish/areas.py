"""Divides a volume into *areas*, which a cluster makes durable independently of each other.

A run's area is the outermost directory around it that holds no other run, so it has the job's logs and
settings too. A run inside another belongs to the outer one's area. So do runs such as `rank0` and `rank1`,
which each have a part of every save.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from stat import S_ISDIR

from ckptfs.catalog.catalog import Catalog
from ckptfs.model import lineage, split
from ckptfs.repository import records
from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.publish.change_set import ChangeSet

REST = b""
"""Stands for all that is in no run's area."""


class Areas:
    def __init__(self, tops: Iterable[bytes]) -> None:
        self.tops = set(tops) - {REST}

    @classmethod
    def now(cls, catalog: Catalog) -> "Areas":
        runs = _above_ranks(catalog.generations.runs()) - {b""}
        outer = [run for run in runs if runs.isdisjoint(lineage(run)[:-1])]
        holds = Counter(above for run in outer for above in lineage(run))
        return cls(next(above for above in lineage(run) if holds[above] == 1) for run in outer)

    def is_between(self, path: bytes) -> bool:
        """Say whether a path is that of a directory above an area."""
        return any(path in _above(top) for top in self.tops)

    def of(self, path: bytes) -> bytes:
        return next((above for above in lineage(path) if above in self.tops), REST)


def _above_ranks(runs: set[bytes]) -> set[bytes]:
    """Replace the runs in directories that are named alike but for a rank with the directory above those."""
    alike = defaultdict[tuple[bytes, str], set[bytes]](set)
    for path in {above for run in runs for above in lineage(run)}:
        parent, name = split(path)
        if masked := names.family(os.fsdecode(name)).shard_of:
            alike[parent, masked].add(path)
    parents = {path: parent for (parent, _), paths in alike.items() if len(paths) > 1 for path in paths}
    return {next((parents[above] for above in lineage(run) if above in parents), run) for run in runs}


def divide(
    catalog: Catalog, change_set: ChangeSet, areas: Areas, pending: Collection[ChangeSet] = ()
) -> dict[bytes, ChangeSet]:
    """Return a part for each area that can be committed by itself, and under REST all else.

    Any of the others may go before REST, and before or after the parts in `pending`, which were taken
    earlier. Each such snapshot is valid, and shows each area in a state that it had. No part settles the
    journal.
    """
    published = catalog.published.among(
        {*change_set.records, *map(_generation_key, change_set.records)}
        | {records.path_key(above) for top in areas.tops for above in (*_above(top), top)}
    )
    area_of, tied = _owners(change_set, published, areas)
    keys = defaultdict[bytes, list[bytes]](list)
    for key, area in area_of.items():
        keys[area].append(key)
    parts = {}
    for area in keys.keys() - tied - {REST}:
        part = _part(change_set, keys[area])
        if _add_directories(part, area, [change_set, *pending], published) and not any(
            _overlaps(part, area, other) for other in pending
        ):
            parts[area] = part
    parts[REST] = _part(change_set, [key for key, area in area_of.items() if area not in parts])
    for version, path in change_set.versions.items():
        parts.get(areas.of(path), parts[REST]).versions[version] = path
    for generation in change_set.unjudged:
        parts.get(areas.of(generation.path), parts[REST]).unjudged.append(generation)
    return parts


def changed_areas(catalog: Catalog, change_set: ChangeSet, areas: Areas) -> set[bytes]:
    """Return the areas that differ from the last snapshot. A directory above areas counts if it is gone."""
    published = catalog.published.among({*change_set.records, *map(_generation_key, change_set.records)})
    between = {records.path_key(above) for top in areas.tops for above in _above(top)}
    between -= {key for key, value in change_set.records.items() if value is None}
    changed = {area for key, area in _owners(change_set, published, areas)[0].items() if key not in between}
    later = (*change_set.postponed, *change_set.closing, *(g.path for g in change_set.unjudged))
    return changed | set(map(areas.of, later))


def _generation_key(key: bytes) -> bytes:
    return records.generation_key(records.number_of(key)) if key[:1] == records.EVIDENCE else key


def _above(top: bytes) -> list[bytes]:
    return [b"", *lineage(top)[:-1]]


def _owners(
    change_set: ChangeSet, published: dict[bytes, bytes | None], areas: Areas
) -> tuple[dict[bytes, bytes], set[bytes]]:
    """Return each record's area, and the areas between which a file or a checkpoint has moved."""
    area_of, users = dict[bytes, bytes](), defaultdict[object, set[bytes]](set)
    for own in change_set.records:
        key, area_of[own] = _generation_key(own), REST
        for value in filter(None, (published.get(key), change_set.records.get(key))):
            path = key[1:] if key[:1] == records.PATH else records.decode_generation(key, value).path
            area_of[own] = areas.of(path)
            for shared in (key, *records.versions_named(key, value)):
                users[shared].add(area_of[own])
    return area_of, {area for sharing in users.values() if len(sharing) > 1 for area in sharing}


def _named(found: dict[bytes, bytes | None]) -> set[int]:
    return {version for key, value in found.items() for version in records.versions_named(key, value)}


def _part(change_set: ChangeSet, keys: Iterable[bytes]) -> ChangeSet:
    found = {key: change_set.records[key] for key in keys}
    return ChangeSet(records=found, versions={v: change_set.versions[v] for v in _named(found)})


def _add_directories(
    part: ChangeSet, area: bytes, unpublished: list[ChangeSet], published: dict[bytes, bytes | None]
) -> bool:
    """Add the new directories above an area. Return False if it or one of them is, or will be, no directory.

    An area that is deleted may have made way for another, as with a job that gives each save a directory.
    """

    def states(key: bytes) -> Iterator[bytes | None]:
        yield published.get(key) or unpublished[0].records.get(key)
        yield from (each.records[key] for each in unpublished if key in each.records)

    for key in map(records.path_key, (*_above(area), area)):
        if not all(value and S_ISDIR(records.decode_entry(value).mode) for value in states(key)):
            return False
        if not published.get(key):
            part.records[key] = unpublished[0].records[key]
    return True


def _overlaps(part: ChangeSet, area: bytes, other: ChangeSet) -> bool:
    start, stop = records.keys_below(area)
    return not _named(part.records).isdisjoint(_named(other.records)) or any(
        key == records.path_key(area)
        or start <= key < stop
        or (key[:1] != records.PATH and key in part.records)
        for key in other.records
    )
