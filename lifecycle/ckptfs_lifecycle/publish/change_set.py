"""A change set: the records by which the catalog, at one moment, differs from the last snapshot."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

from ckptfs.catalog.changes import GENERATION, Change
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import RECORDING, WANTED_SAVE
from ckptfs.errors import NotUploaded
from ckptfs.model import Entry, Inode, join, lineage, split, within
from ckptfs.repository import records
from ckptfs.repository.generation import Generation, State
from ckptfs.store.store import Store
from ckptfs.store.unreadable import cannot_upload
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.pointing import LenientContents, pointers_in, reached_by
from ckptfs_lifecycle.checkpoints.survey import CHANGE_SET_HOLDER, surveyed
from ckptfs_lifecycle.checkpoints.view import View
from ckptfs_lifecycle.layouts import Layouts, Pointer
from ckptfs_lifecycle.layouts.names import final_name
from ckptfs_lifecycle.layouts.pointer_files import follows_newest
from ckptfs_lifecycle.publish.open_files import is_closing


@dataclass
class ChangeSet:
    changes: list[Change] = field(default_factory=list)
    """The journal's entries that are removed once this change set is published."""
    records: dict[bytes, bytes | None] = field(default_factory=dict)
    versions: dict[int, bytes] = field(default_factory=dict)
    """Every version that the records name, each with one of its paths."""
    postponed: set[bytes] = field(default_factory=set)
    """Checkpoints left for later: older ones behind a backlog, and those with a file that is `closing`."""
    skips_deleted: bool = False
    """A cluster has yet to upload a deleted checkpoint, which a later change set will have."""
    unjudged: list[Generation] = field(default_factory=list)
    """Checkpoints that cannot be classified until other nodes have uploaded their files."""
    unread: set[int] = field(default_factory=set)
    """Pointers that other nodes have yet to upload. They are evidence, and say what can be postponed."""
    closing: set[bytes] = field(default_factory=set)
    """Where a file has been closed and is not yet a version, so that a marker may be ahead of it."""
    seen: int = 0
    """The catalog's last id at that moment."""


@contextmanager
def take_change_set(store: Store, *, newest_first: bool) -> Iterator[ChangeSet]:
    """Yield a change set. Its versions are kept until the block ends, even if the job deletes them."""
    builder = _Builder(store)
    try:
        with surveyed(store, builder.read_tree) as view:
            change_set = builder.finish(view, newest_first=newest_first)
            store.catalog.versions.add_refs(CHANGE_SET_HOLDER, change_set.versions)
        yield change_set
    finally:
        if not store.catalog.get(RECORDING):  # Else the records that are yet to be noted need them.
            store.catalog.versions.release(CHANGE_SET_HOLDER)


class _Builder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._entries: dict[bytes, Entry | None] = {}
        self._shown: dict[int, list[bytes]] = {}
        self._without_content: list[bytes] = []
        self._lost: set[int] = set()
        """The versions that cannot be uploaded, for good or for now."""
        self._stuck: set[bytes] = set()
        """The paths that show one of those versions."""
        self._incomplete: set[bytes] = set()
        """The paths that stay as the last snapshot has them, for lack of one of those versions."""
        self._change_set = ChangeSet()

    def read_tree(self, view: View) -> list[int]:
        tree, places = self._catalog.tree, view.places | dict.fromkeys(view.checkpoints, True)
        for above in {above for path in places for above in lineage(path)[:-1]}:
            if self._catalog.published.get(records.path_key(above)) is None:
                places[above] = True  # No snapshot may have a name without its directory.
        self._change_set.seen = view.id
        files = (inode for inode in tree.at_work(anywhere=True) if is_closing(self._store, inode))
        closing = {path for inode in files for path in tree.paths(inode.id)}
        postponed = {top for path in closing for top in lineage(path)} & view.checkpoints.keys()
        self._change_set.postponed = postponed
        self._change_set.closing = closing if self._catalog.shared else set(postponed)
        self._lost = cannot_upload(self._catalog)
        kept = view.frozen + [g for path in view.checkpoints for g in self._catalog.generations.at(path)]
        self._shown = tree.paths_of_versions({v for g in kept for v in g.versions().values()})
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
        self._keep_earlier_files()
        return [entry.version for entry in self._entries.values() if entry and entry.version]

    def _published(self, top: bytes) -> list[bytes]:
        return [top, *(key[1:] for key in self._catalog.published.keys(*records.keys_below(top)))]

    def _take(self, path: bytes, inode: Inode) -> None:
        if inode.is_file and (inode.version is None or self._is_lost(inode.version)):
            self._without_content.append(path)
            self._stuck.update([path] if inode.version else ())
            self._entries[path] = None
        else:
            self._entries[path] = inode.entry()

    def _keep_earlier_files(self) -> None:
        """Keep the published file at each path whose new file has no content to publish.

        A published file that has only moved is not kept at its old path, because one version is one file.
        """
        before = self._catalog.published.among([records.path_key(path) for path in self._without_content])
        entries = {key[1:]: records.decode_entry(value) for key, value in before.items() if value}
        moved = self._catalog.tree.paths_of_versions({e.version for e in entries.values() if e.version})
        self._entries |= {path: e for path, e in entries.items() if e.version and e.version not in moved}

    def _is_lost(self, version: int) -> bool:
        return version in self._lost

    def finish(self, view: View, *, newest_first: bool) -> ChangeSet:
        catalog, change_set = self._catalog, self._change_set
        histories = {path: catalog.generations.at(path) for path in view.checkpoints}
        change_set.unjudged, change_set.unread = view.unjudged, view.unread
        if newest_first:
            change_set.postponed |= self._backlog([g for history in histories.values() for g in history])
            change_set.postponed |= self._archived_behind(histories)
        unsettled = self._hold_back(histories)
        for path, entry in self._entries.items():
            self._add(records.path_key(path), entry and records.encode_entry(entry))
            if entry and entry.version:
                change_set.versions[entry.version] = path
        change_set.changes = [
            change for change in view.changes if change.is_name and change[:2] not in unsettled
        ]
        self._add_generations(every=catalog.shared and not newest_first)
        before = catalog.published.among(change_set.records)
        change_set.records = {
            key: value for key, value in change_set.records.items() if before.get(key) != value
        }
        return change_set

    def _hold_back(self, histories: dict[bytes, list[Generation]]) -> set[tuple[str, bytes]]:
        """Leave out the checkpoints that would mix two saves, or that lack a file that was lost.

        Return the journal's entries for them, which stay there so that every later change set looks at them
        again.
        """
        untouched, stand_ins, incomplete = set(self._change_set.postponed), {}, set()
        if self._change_set.closing:
            untouched.update(*(self._dependents(path, histories) for path in self._change_set.postponed))
        for path, history in histories.items():
            before = ranking.overwritten(history)
            shown = before or next((g for g in history if g.visible), None)
            if shown and any(map(self._is_lost, shown.versions().values())):
                incomplete.add(path)
                untouched.update(() if self._is_superseded(shown) else self._dependents(path, histories))
            elif before:
                stand_ins[path] = self._own_files(before)
        incomplete |= {path for path in self._stuck if stand_ins.keys().isdisjoint(lineage(path))}
        self._incomplete = incomplete
        untouched |= incomplete | set(self._pointing_to(incomplete))
        if held := untouched | stand_ins.keys():
            self._entries = {path: e for path, e in self._entries.items() if held.isdisjoint(lineage(path))}
        for path, files in stand_ins.items():
            self._entries |= dict.fromkeys(self._published(path))
            self._entries |= {join(path, name): entry for name, entry in files.items()}
        parents = {path: self._catalog.tree.resolve(split(path)[0]) for path in held}
        return {self._catalog.changes.keep(at.id, split(path)[1]) for path, at in parents.items() if at}

    def _dependents(self, lost: bytes, checkpoints: Collection[bytes]) -> Iterator[bytes]:
        """Yield the pointers beside a checkpoint, and what was deleted in its favour, wholly or in part."""
        run = split(lost)[0]
        depth = len(lineage(run))
        for path, entry in self._entries.items():
            if path == run or not within(path, run):
                continue
            beside = lineage(path)[depth]
            name = os.fsdecode(split(beside)[1])
            if entry is None and (beside in checkpoints or final_name(name) != name):
                yield from [beside] * self._catalog.published.has(records.path_key(path))
            elif path == beside and (Layouts.is_pointer_name(name) or (entry and entry.target)):
                yield path
            elif path == beside and entry is None and self._catalog.generations.at(path):
                yield path  # An earlier change set saw it go.

    def _is_superseded(self, generation: Generation) -> bool:
        """Say whether the series has a later checkpoint that can be uploaded, so that the run can go on."""
        return any(
            g.state is State.CURRENT
            and g.info.series == generation.info.series
            and ranking.by_time(g) > ranking.by_time(generation)
            and self._lost.isdisjoint(g.versions().values())
            for g in self._catalog.generations.in_run(generation.run)
        )

    def _pointing_to(self, paths: set[bytes]) -> Iterator[bytes]:
        """Yield the changed links and pointers that lead to one of these paths, or into it."""
        changed = {path: entry for path, entry in self._entries.items() if entry} if paths else {}
        reached = reached_by({path: entry.target for path, entry in changed.items() if entry.target})
        yield from (link for path in paths for link in reached.get(path, ()))
        for run in {split(path)[0] for path in paths}:
            beside = {split(p)[1]: entry for p, entry in changed.items() if p and split(p)[0] == run}
            if (pointers := self._pointers(run, beside)) is None:
                yield from (join(run, name) for name in beside if Layouts.is_pointer_name(os.fsdecode(name)))
            for pointer in pointers or ():
                if join(run, os.fsencode(pointer.target)) in paths:
                    yield join(run, os.fsencode(pointer.name))

    def _pointers(self, run: bytes, seen: dict[bytes, Entry] | None = None) -> list[Pointer] | None:
        """Return a run's pointers, or None if one is only on another node."""
        try:
            with LenientContents(self._store, waits=False) as contents:
                return pointers_in(self._store, contents, run, seen)
        except NotUploaded as error:
            self._change_set.unread.add(error.version)
            return None

    def _own_files(self, generation: Generation) -> dict[bytes, Entry]:
        """Return a generation's files, after cloning each version that has since moved to another name."""
        catalog, clones = self._catalog, dict[int, int]()
        with catalog.write():
            for name, version in generation.versions().items():
                shown = self._shown.get(version)
                if shown and join(generation.path, name) not in shown:
                    if version not in clones:
                        old = catalog.versions[version]
                        clones[version] = catalog.versions.clone(version, old.hot if old.complete else None)
                        catalog.versions.update(clones[version], synced=old.synced)
                    generation.files[name] = generation.files[name]._replace(version=clones[version])
            if clones:
                catalog.generations.save(generation)
        return generation.files

    def _backlog(self, generations: list[Generation]) -> set[bytes]:
        """Return the checkpoints whose upload can wait for a newer one's. One that a pointer names cannot."""
        catalog = self._catalog
        waiting = [
            g for g in generations if g.state is State.CURRENT and not ranking.health(catalog, g).stored
        ]
        older = defaultdict[bytes, set[bytes]](set)
        for series in ranking.in_series(waiting):
            first = {g.path for g in ranking.newest(series)}
            new = (g for g in series if catalog.published.get(records.path_key(g.path)) is None)
            older[series[0].run] |= {g.path for g in new if g.path not in first}
        pointers = {run: self._pointers(run) for run, paths in older.items() if paths}
        # These are the current pointers. If one has changed since the view, its target then is unknown.
        later = {
            change.place()[1] for change in catalog.changes.since(self._change_set.seen) if change.is_name
        }
        postponed = set()
        for run, found in pointers.items():
            if found is None or any(map(follows_newest, later)):
                continue
            if later.isdisjoint(os.fsencode(p.name) for p in found):
                postponed |= older[run] - {join(run, os.fsencode(p.target)) for p in found}
        return postponed

    def _archived_behind(self, histories: dict[bytes, list[Generation]]) -> set[bytes]:
        """Return the archived checkpoints that let a newer save go first.

        Each does so for one snapshot only, or on a busy link the archive would never leave the node.
        """
        catalog = self._catalog
        last = last_snapshot(catalog)
        unstored = [
            g
            for history in histories.values()
            for g in history
            if (g.is_archived or g.state is State.CURRENT) and not ranking.health(catalog, g).stored
        ]
        if not any(g.visible for g in unstored):
            return set()
        new = {g.path for g in unstored if g.state_at > (last.time if last else 0)}
        return {path for path in new if not any(g.visible for g in histories[path])}

    def _add_generations(self, *, every: bool) -> None:
        """Add the changed ones. A deleted one that is not stored is left out, unless something keeps it."""
        catalog, change_set = self._catalog, self._change_set
        last_good = cache(partial(ranking.last_good, catalog))
        for change in catalog.changes.since():
            if change.kind != GENERATION:
                continue
            key = records.generation_key(int.from_bytes(change.name))
            generation = catalog.generations.find(records.number_of(key))
            if (generation and generation.path in change_set.postponed) or self._is_still_shown(key):
                continue
            change_set.changes.append(change)
            if generation is None or generation.state is State.FROZEN or b"" not in generation.files:
                self._remove_generation(key)
                continue
            wanted = every or generation.state is not State.DELETED or generation.is_kept
            if (
                wanted
                or generation.id == catalog.get(WANTED_SAVE)
                or ranking.health(catalog, generation).stored
                or generation.id in last_good(generation.run)
            ):
                self._add_generation(key, generation)
            elif catalog.shared:  # Its nodes upload it, and keep its hot files until it is durable.
                change_set.changes.pop()
                change_set.skips_deleted = True

    def _is_still_shown(self, key: bytes) -> bool:
        """Say whether the snapshot keeps this generation's files. A new node needs it to judge them."""
        value = self._catalog.published.get(key) if self._incomplete else None
        was = records.decode_generation(key, value) if value else None
        return bool(was and was.visible and was.path in self._incomplete)

    def _add_generation(self, key: bytes, generation: Generation) -> None:
        lost = {name for name, version in generation.versions().items() if self._is_lost(version)}
        if lost and (generation.state is not State.QUARANTINED or b"" in lost):
            self._remove_generation(key)
            return
        generation.files = {name: entry for name, entry in generation.files.items() if name not in lost}
        if lost:
            generation.info.fault = generation.info.fault or "a file in it was never uploaded"
        self._add(key, records.encode_generation(generation))
        self._add(records.evidence_key(generation.id), generation.evidence_bytes())
        for name, version in generation.versions().items():
            self._change_set.versions.setdefault(version, join(generation.path, name))

    def _remove_generation(self, key: bytes) -> None:
        self._add(key, None)
        self._add(records.evidence_key(records.number_of(key)), None)

    def _add(self, key: bytes, value: bytes | None) -> None:
        self._change_set.records[key] = value
