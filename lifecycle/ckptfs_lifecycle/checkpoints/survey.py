"""Finding the checkpoints that have changed, so that the ledger can judge them."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.changes import SUBTREE, Change
from ckptfs.catalog.locks import Lock
from ckptfs.model import join, lineage, split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder, Sighting
from ckptfs_lifecycle.checkpoints.ledger import Ledger
from ckptfs_lifecycle.layouts import Layouts

_HOLDER = b"survey"
CHANGE_SET_HOLDER = b"cut"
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
    unjudged: list[Generation] = field(default_factory=list)
    """Those that cannot be judged until other nodes have uploaded their files."""


def _shown_near(catalog: Catalog, places: dict[bytes, bool]) -> set[bytes]:
    """The known checkpoints that are at or above a changed path, or below one that changed deeply."""
    generations, siblings = catalog.generations, Counter(split(path)[0] for path in places if path)
    crowded = {directory for directory, count in siblings.items() if count >= _CROWD}
    touched = {above for place in places for above in lineage(place)}
    found = {p for p in touched if split(p)[0] not in crowded and any(g.visible for g in generations.at(p))}
    alone = {path for path, deep in places.items() if deep and (not path or split(path)[0] not in crowded)}
    for path in (path for top in crowded | alone for path in generations.shown_under(top)):
        if path in touched or any(places.get(above) for above in (b"", *lineage(path))):
            found.add(path)
    return found


def _look(store: Store, layouts: Layouts) -> View:
    catalog = store.catalog
    view = View(catalog.last_id(), catalog.changes.since(), catalog.generations.in_state(State.FROZEN))
    directories: dict[int, list[bytes]] = {}
    names: dict[int, set[bytes]] = defaultdict(set)
    for change in view.changes:
        if change.is_name:
            parent, name = change.place()
            names[parent].add(name)
            if parent not in directories:
                directories[parent] = catalog.tree.paths(parent)
            for path in (join(directory, name) for directory in directories[parent]):
                view.places[path] = view.places.get(path, False) or change.kind == SUBTREE

    finder = Finder(store, layouts)
    suspects = _shown_near(catalog, view.places)
    inodes = {b"": catalog.tree.resolve(b"")}
    for parent, wanted in names.items():
        children = catalog.tree.lookup_all(parent, wanted) if directories[parent] else {}
        inodes |= {
            join(above, name): child for above in directories[parent] for name, child in children.items()
        }
    for path, deep in view.places.items():
        inode = inodes.get(path)
        founds = finder.below(path, inode) if deep and inode else [finder.locate(path, inode)]
        suspects |= {os.fsencode(found.path) for found in founds if found}
    for path in suspects:
        inode = catalog.tree.resolve(path)
        found = finder.locate(path, inode) if inode else None
        view.checkpoints[path] = finder.sight(found) if found and os.fsencode(found.path) == path else None
    return view


@contextmanager
def surveyed(store: Store, also: Callable[[View], Iterable[int]] | None = None) -> Iterator[View]:
    """Judge what has changed. Until the block ends, nobody else alters a judged generation.

    `also` reads from the same view of the catalog. The versions that it returns are held for CUT_HOLDER.
    """
    catalog, layouts = store.catalog, Layouts(store.settings.layouts)
    with store.catalog.lock(Lock.SURVEY):
        try:
            with store.catalog.lock(Lock.REAP):
                with catalog.read():
                    view = _look(store, layouts)
                    seen = also(view) if also else None
                sighted = (v for s in view.checkpoints.values() if s for v in s.versions().values())
                catalog.versions.add_refs(_HOLDER, sighted)
                catalog.versions.add_refs(CHANGE_SET_HOLDER, seen or ())
            with Contents(store) as contents:
                view.unjudged = Ledger(store, layouts, contents).update(view.frozen, view.checkpoints)
        finally:
            catalog.versions.release(_HOLDER)
        yield view


def survey(store: Store) -> None:
    with surveyed(store):
        pass
