"""Find the checkpoints and runs that have changed since the last snapshot."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, islice

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.changes import SUBTREE, Change
from ckptfs.model import Inode, join, lineage, split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder, Sighting
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.layouts import Found, Layouts, names

_CROWD = 8
"""With this many changes in one directory, it is cheaper to ask about all of it."""


@dataclass
class View:
    """What had changed since the last snapshot, at one moment."""

    id: int
    """The catalog's last id at that moment."""
    changes: list[Change]
    frozen: list[Generation]
    places: dict[bytes, bool] = field(default_factory=dict)
    """Changed paths, each with whether all below it may have changed too."""
    checkpoints: dict[bytes, Sighting | None] = field(default_factory=dict)
    """The checkpoints that they touch: None where there is one no longer."""
    runs: dict[bytes, dict[bytes, Inode]] = field(default_factory=dict)
    """For a directory that may be a run: its changed pointers and temporary files, and as "" itself."""
    unjudged: list[Generation] = field(default_factory=list)
    """Those that cannot be judged until other nodes have uploaded their files."""
    unread: set[int] = field(default_factory=set)
    """The versions of the pointers that may show a save to be finished, and that only other nodes have."""
    with_deletions: set[bytes] = field(default_factory=set)
    """The runs in which the survey found a deleted generation, or judged one anew."""


def _shown_near(catalog: Catalog, places: dict[bytes, bool]) -> set[bytes]:
    """Return the known checkpoints at or above a changed path, or below one whose subtree changed."""
    generations, siblings = catalog.generations, Counter(split(path)[0] for path in places if path)
    crowded = {directory for directory, count in siblings.items() if count >= _CROWD}
    touched = {above for place in places for above in lineage(place)}
    found = {p for p in touched if split(p)[0] not in crowded and any(g.visible for g in generations.at(p))}
    alone = {path for path, deep in places.items() if deep and (not path or split(path)[0] not in crowded)}
    for path in (path for top in crowded | alone for path in generations.shown_under(top)):
        if path in touched or any(places.get(above) for above in (b"", *lineage(path))):
            found.add(path)
    return found


def look(store: Store, layouts: Layouts) -> View:
    """Read the changes since the last snapshot, and find the checkpoints and runs that they touch."""
    catalog = store.catalog
    view = View(catalog.last_id(), catalog.changes.since(), catalog.generations.in_state(State.FROZEN))
    directories: dict[int, list[bytes]] = {}
    changed: dict[int, set[bytes]] = defaultdict(set)
    for change in view.changes:
        if change.is_name:
            parent, name = change.place()
            changed[parent].add(name)
            if parent not in directories:
                directories[parent] = catalog.tree.paths(parent)
            for path in (join(directory, name) for directory in directories[parent]):
                view.places[path] = view.places.get(path, False) or change.kind == SUBTREE

    finder = Finder(store, layouts)
    suspects = _shown_near(catalog, view.places)
    inodes = {b"": catalog.tree.resolve(b"")}
    for parent, wanted in changed.items():
        children = catalog.tree.lookup_all(parent, wanted) if directories[parent] else {}
        inodes |= {
            join(above, name): child for above in directories[parent] for name, child in children.items()
        }
    for path, deep in view.places.items():
        inode = inodes.get(path)
        founds = finder.below(path, inode) if deep and inode else [finder.locate(path, inode)]
        suspects |= {os.fsencode(found.path) for found in founds if found}
    for path in filter(None, view.places):
        (run, name), inode = split(path), inodes.get(path)
        text = os.fsdecode(name)
        if inode and (inode.target or Layouts.is_pointer_name(text) or names.is_temporary(text)):
            view.runs.setdefault(run, {})[name] = inode
        elif not inode and b"" not in view.runs.get(run, ()) and (directory := catalog.tree.resolve(run)):
            view.runs.setdefault(run, {})[b""] = directory
    for old in view.frozen:
        view.runs.setdefault(old.run, {})
    for path in suspects:
        inode = catalog.tree.resolve(path)
        found = finder.locate(path, inode) if inode else None
        view.checkpoints[path] = finder.sight(found) if found and os.fsencode(found.path) == path else None
    directories_changed = {path for path, inode in inodes.items() if inode and inode.is_dir}
    _add_starts_of_saves(
        store, finder, view, suspects | directories_changed | {split(p)[0] for p in view.places}
    )
    return view


def _add_starts_of_saves(store: Store, finder: Finder, view: View, paths: set[bytes]) -> None:
    """Add the directories that no layout recognises yet, since they have only the first files of a save.

    The evidence is that a checkpoint of the same series has every name that they have.
    """
    catalog, shapes = store.catalog, defaultdict[tuple[bytes, str], set[bytes]](set)
    paths = {path for path in paths if path and not view.checkpoints.get(path)}
    for path, seen in view.checkpoints.items():
        if seen and b"" not in seen.versions():
            shapes[split(path)[0], seen.found.series].update(seen.files)
    recent = (
        g for run in {split(p)[0] for p in paths} for g in islice(catalog.generations.latest_first(run), 32)
    )
    for g in chain(view.frozen, recent):
        if (g.whole or g.state is State.FROZEN) and not is_loose(g) and not g.evidence.run_removed:
            shapes[g.run, g.info.series].update(g.files)
    for path in paths if shapes else ():
        text, run = os.fsdecode(path), split(path)[0]
        parsed = names.parse(text.rpartition("/")[2])
        top = catalog.tree.resolve(path) if (shape := shapes.get((run, parsed.series))) else None
        if not (top and shape and top.is_dir) or finder.locate(path, top):
            continue
        if all(name in shape or names.is_temporary(os.fsdecode(name)) for name, _ in catalog.tree.walk(top)):
            seen = finder.sight(Found(text, os.fsdecode(run), "directory", parsed.series, parsed.step, False))
            inside = {join(path, name) for name in seen.files} & view.checkpoints.keys()
            view.checkpoints |= dict.fromkeys(inside) | {path: seen}
