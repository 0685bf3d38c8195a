"""A cut: the records by which the catalog, at one moment, differs from the last snapshot."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

from ckptfs import records
from ckptfs.catalog.changes import GENERATION, Change
from ckptfs.catalog.generations import Generation, State
from ckptfs.model import Entry, Inode, join, lineage, split
from ckptfs.remotes import Contents
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.pointing import pointers_in
from ckptfs_lifecycle.checkpoints.survey import CUT_HOLDER, View, surveyed


@dataclass
class Cut:
    changes: list[Change] = field(default_factory=list)
    """Those that publishing this cut settles."""
    records: dict[bytes, bytes | None] = field(default_factory=dict)
    versions: dict[int, bytes] = field(default_factory=dict)
    """All that the records name, each with one of its paths."""
    postponed: set[bytes] = field(default_factory=set)
    """Older checkpoints, left for the next cut so that the newest is durable first."""


@contextmanager
def take_cut(store: Store, *, newest_first: bool) -> Iterator[Cut]:
    """Its versions are held until the block ends, even if training deletes them."""
    cutter = _Cutter(store)
    try:
        with surveyed(store, cutter.read_tree) as view:
            cut = cutter.finish(view, newest_first=newest_first)
            store.catalog.versions.hold(CUT_HOLDER, cut.versions)
        yield cut
    finally:
        store.catalog.versions.let_go(CUT_HOLDER)


class _Cutter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._entries: dict[bytes, Entry | None] = {}
        self._cut = Cut()

    def read_tree(self, view: View) -> list[int]:
        tree, places = self._catalog.tree, view.places | dict.fromkeys(view.checkpoints, True)
        for path, deep in places.items():
            if any(places.get(above) for above in lineage(path)[:-1]):
                continue
            inode = tree.resolve(path)
            if deep:
                self._entries |= dict.fromkeys(self._published(path))
            if inode:
                for each, found in tree.walk(inode, path) if deep else [(path, inode)]:
                    self._take(each, found)
        for directory in {split(path)[0] for path in places} - self._entries.keys():
            if inode := tree.resolve(directory):
                self._take(directory, inode)
        return [entry.version for entry in self._entries.values() if entry and entry.version]

    def _published(self, top: bytes) -> list[bytes]:
        return [top, *(key[1:] for key in self._catalog.published.keys(*records.keys_below(top)))]

    def _take(self, path: bytes, inode: Inode) -> None:
        if inode.is_file and (inode.version is None or self._is_lost(inode.version)):
            before = self._catalog.published.get(records.path_key(path))
            entry = records.decode_entry(before) if before else None
            self._entries[path] = entry if entry and entry.version else None  # The file that was there stays.
        else:
            self._entries[path] = inode.entry()

    def _is_lost(self, version: int) -> bool:
        found = self._catalog.versions[version]
        return bool(found.damaged and not found.stored)

    def finish(self, view: View, *, newest_first: bool) -> Cut:
        catalog, cut = self._catalog, self._cut
        histories = {path: catalog.generations.at(path) for path in view.checkpoints}
        if newest_first:
            cut.postponed = self._backlog([g for history in histories.values() for g in history])
        self._hold_back(histories)
        for path, entry in self._entries.items():
            self._add(records.path_key(path), entry and records.encode_entry(entry))
            if entry and entry.version:
                cut.versions[entry.version] = path
        cut.changes = [change for change in view.changes if change.is_name]
        self._add_generations()
        return cut

    def _hold_back(self, histories: dict[bytes, list[Generation]]) -> None:
        """Keep out of the tree the checkpoints that would mix two saves, or lack a file that was lost."""
        untouched, stand_ins = set(self._cut.postponed), {}
        for path, history in histories.items():
            before = ranking.overwritten(history)
            shown = before or next((g for g in history if g.visible), None)
            if shown and any(map(self._is_lost, shown.versions().values())):
                untouched.add(path)
            elif before:
                stand_ins[path] = before.files
        if held := untouched | stand_ins.keys():
            self._entries = {path: e for path, e in self._entries.items() if held.isdisjoint(lineage(path))}
        for path, files in stand_ins.items():
            self._entries |= dict.fromkeys(self._published(path))
            self._entries |= {join(path, name): entry for name, entry in files.items()}

    def _backlog(self, generations: list[Generation]) -> set[bytes]:
        """The checkpoints that await uploading behind a newer one. One that a pointer names does not wait."""
        catalog = self._catalog
        waiting = [
            g for g in generations if g.state is State.CURRENT and not ranking.health(catalog, g).stored
        ]
        older = defaultdict[bytes, set[bytes]](set)
        for series in ranking.in_series(waiting):
            first = {g.path for g in ranking.newest(series)}
            older[series[0].run] |= {g.path for g in series if g.path not in first}
        with Contents(self._store) as contents:
            return {
                path
                for run, paths in older.items()
                if paths
                for path in paths
                - {join(run, os.fsencode(p.target)) for p in pointers_in(self._store, contents, run)}
            }

    def _add_generations(self) -> None:
        catalog, cut = self._catalog, self._cut
        last_good = cache(partial(ranking.last_good, catalog))
        for change in catalog.changes.since():
            if change.kind != GENERATION:
                continue
            key = records.generation_key(int.from_bytes(change.name))
            generation = catalog.generations.find(records.number_of(key))
            if generation and generation.path in cut.postponed:
                continue
            cut.changes.append(change)
            if generation is None or generation.state is State.FROZEN or b"" not in generation.files:
                self._add(key, None)
                continue
            wanted = generation.state is not State.DELETED or generation.facts.pinned
            if (
                wanted
                or ranking.health(catalog, generation).stored
                or generation.id in last_good(generation.run)
            ):
                self._add_generation(key, generation)

    def _add_generation(self, key: bytes, generation: Generation) -> None:
        lost = {name for name, version in generation.versions().items() if self._is_lost(version)}
        if lost and (generation.state is not State.QUARANTINED or b"" in lost):
            self._add(key, None)
            return
        generation.files = {name: entry for name, entry in generation.files.items() if name not in lost}
        self._add(key, records.encode_generation(generation))
        for name, version in generation.versions().items():
            self._cut.versions.setdefault(version, join(generation.path, name))

    def _add(self, key: bytes, value: bytes | None) -> None:
        if self._catalog.published.get(key) != value:
            self._cut.records[key] = value
