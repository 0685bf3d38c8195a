"""Bringing the generations up to date with the tree."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from ckptfs.catalog.changes import SUBTREE, Change
from ckptfs.catalog.generations import Facts, Generation, State
from ckptfs.errors import Damaged
from ckptfs.locks import locked
from ckptfs.model import join, lineage, split
from ckptfs.remotes import Contents
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.finding import Finder, Sighting, found_of, listing
from ckptfs_lifecycle.layouts import Layouts, Verdict

_HOLDER = b"survey"
CUT_HOLDER = b"cut"


@dataclass
class View:
    """What had changed since the last snapshot, at one moment."""

    id: int
    changes: list[Change]
    frozen: list[Generation]
    places: dict[bytes, bool] = field(default_factory=dict)
    """Changed paths, each with whether all below it may have changed too."""
    checkpoints: dict[bytes, Sighting | None] = field(default_factory=dict)
    """The checkpoints that they touch: None where there is one no longer."""


def _look(store: Store, layouts: Layouts) -> View:
    catalog = store.catalog
    view = View(catalog.last_id(), catalog.changes.since(), catalog.generations.in_state(State.FROZEN))
    directories: dict[int, list[bytes]] = {}
    for change in view.changes:
        if change.is_name:
            parent, name = change.place()
            if parent not in directories:
                directories[parent] = catalog.tree.paths(parent)
            for path in (join(directory, name) for directory in directories[parent]):
                view.places[path] = view.places.get(path, False) or change.kind == SUBTREE

    finder = Finder(store, layouts)
    known = [
        g
        for path in {p for place in view.places for p in lineage(place)}
        for g in catalog.generations.at(path)
    ]
    suspects = set()
    for path, deep in view.places.items():
        inode = catalog.tree.resolve(path)
        known += catalog.generations.under(path) if deep else []
        founds = finder.below(path, inode) if deep and inode else [finder.locate(path, inode)]
        suspects |= {os.fsencode(found.path) for found in founds if found}
    for path in suspects | {generation.path for generation in known if generation.visible}:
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
    with locked(store.lock_path("survey")):
        try:
            with locked(store.lock_path("reap")):
                with catalog.read():
                    view = _look(store, layouts)
                    seen = also(view) if also else None
                sighted = (v for s in view.checkpoints.values() if s for v in s.versions().values())
                catalog.versions.hold(_HOLDER, sighted)
                catalog.versions.hold(CUT_HOLDER, seen or ())
            with Contents(store) as contents:
                _Survey(store, layouts, contents, view).run()
        finally:
            catalog.versions.let_go(_HOLDER)
        yield view


def survey(store: Store) -> None:
    with surveyed(store):
        pass


class _Survey:
    def __init__(self, store: Store, layouts: Layouts, contents: Contents, view: View) -> None:
        self._store, self._layouts, self._contents, self._view = store, layouts, contents, view
        self._catalog = store.catalog
        self._generations = store.catalog.generations
        self._runs: dict[bytes, dict[int, Generation]] = {}

    def run(self) -> None:
        """Judge in the order of saving, since each checkpoint is compared with the one before."""
        sighted = [(path, sighting) for path, sighting in self._view.checkpoints.items() if sighting]
        steps: list[tuple[int, Callable[[], None]]] = []
        steps += [(_sealed(g.versions()), partial(self._frozen, g)) for g in self._view.frozen]
        steps += [
            (_sealed(s.versions()) or self._view.id, partial(self._live, path, s)) for path, s in sighted
        ]
        for _, step in sorted(steps, key=lambda step: step[0]):
            step()
        for path in self._view.checkpoints.keys() - dict(sighted).keys():
            self._show(path, None)

    def _run_of(self, path: bytes) -> dict[int, Generation]:
        run = split(path)[0]
        if run not in self._runs:
            self._runs[run] = {g.id: g for g in ranking.checkpoints(self._generations.in_run(run))}
        return self._runs[run]

    def _history(self, path: bytes) -> list[Generation]:
        return ranking.checkpoints(self._generations.at(path))

    def _save(self, generation: Generation) -> None:
        self._generations.save(generation)
        self._run_of(generation.path)[generation.id] = generation

    def _remove(self, generation: Generation) -> None:
        self._generations.remove(generation.id)
        self._run_of(generation.path).pop(generation.id, None)

    def _frozen(self, frozen: Generation) -> None:
        known = any(g.whole and g.versions() == frozen.versions() for g in self._history(frozen.path))
        facts = None if known else self._judge(frozen)
        if facts is None or facts.fault:
            self._remove(frozen)
        else:
            self._save(replace(frozen, state=State.DELETED, facts=replace(facts, writing=False)))

    def _live(self, path: bytes, sighting: Sighting) -> None:
        history, writing = self._history(path), bool(sighting.writing)
        same = [g for g in history if g.versions() == sighting.versions() and g.facts.writing == writing]
        if known := next((g for g in reversed(same) if g.whole or g.visible), None):
            state = State.CURRENT if known.whole else State.PARTIAL
            self._show(path, replace(known, files=sighting.files, state=state))
            return
        new = Generation(
            self._catalog.tick(), path, sighting.files, State.PARTIAL, time.time(), sighting.facts()
        )
        size = sum(self._catalog.versions[version].size for version in new.versions().values())
        facts = replace(new.facts, fault="It is being written.", size=size) if writing else self._judge(new)
        if facts is None:
            self._show(path, None)
        else:
            self._show(path, replace(new, state=State.PARTIAL if facts.fault else State.CURRENT, facts=facts))

    def _show(self, path: bytes, new: Generation | None) -> None:
        """Make `new` what the tree shows at `path`, and retire what it showed."""
        with self._catalog.write():
            history = self._history(path)
            for old in history:
                if new and old.id == new.id:
                    continue
                if new and new.whole and old.whole and self._contains(new, old):
                    new.facts.pinned |= old.facts.pinned
                    self._remove(old)
                elif old.state is State.CURRENT:
                    self._save(replace(old, state=State.DELETED, state_at=time.time()))
                elif (
                    old.state is State.PARTIAL
                    and new
                    and new.whole
                    and new.id < old.id
                    and not old.facts.writing
                ):
                    # A snapshot showed the older generation in its place. This may be its only copy.
                    self._save(replace(old, state=State.QUARANTINED, state_at=time.time()))
                elif old.state is State.PARTIAL:
                    self._remove(old)
            if new and new not in history:
                self._save(new)

    def _contains(self, new: Generation, old: Generation) -> bool:
        """Whether `new` is the same save as `old`, with more files or more bytes at their ends."""
        now = new.versions()
        return all(name in now and self._continues(now[name], was) for name, was in old.versions().items())

    def _continues(self, now: int, before: int) -> bool:
        if now == before:
            return True
        new, old = self._catalog.versions[now], self._catalog.versions[before]
        return new.hot is not None and new.hot == old.hot and now > before

    def _judge(self, generation: Generation) -> Facts | None:
        """A generation's facts, or None if it turns out to be no checkpoint."""
        facts, sealed = generation.facts, _sealed(generation.versions())
        before = [g for g in self._run_of(generation.path).values() if _sealed(g.versions()) <= sealed]
        replaced = max((g for g in before if g.whole and g.path == generation.path), key=_age, default=None)
        if replaced and self._contains(generation, replaced):
            replaced = None
        series = [g for g in before if g.facts.series == facts.series and g.path != generation.path]
        earlier = max((g for g in series if g.whole or g.facts.by_comparison), key=_age, default=None)
        files = listing(self._store, self._contents, generation.files)
        others = (listing(self._store, self._contents, g.files) if g else None for g in (earlier, replaced))
        try:
            verdict = self._layouts.judge(found_of(generation), files, *others)
        except Damaged as error:
            verdict = Verdict(str(error), step=facts.step, layout=facts.layout)
        if verdict.foreign:
            return None
        if earlier and earlier.state is State.PARTIAL and not verdict.fault:
            # Two saves in a row of the smaller shape: the job has changed, and both are whole.
            self._save(replace(earlier, state=State.CURRENT, facts=replace(earlier.facts, fault=None)))
        return replace(
            facts,
            layout=verdict.layout or facts.layout,
            step=facts.step if verdict.step is None else verdict.step,
            size=sum(node.size for node in files.values()),
            metrics=verdict.metrics,
            best=list(verdict.best),
            fault=verdict.fault,
            by_comparison=verdict.by_comparison,
        )


def _sealed(versions: dict[bytes, int]) -> int:
    """When the last file was sealed, in the order of ids."""
    return max(versions.values(), default=0)


def _age(generation: Generation) -> tuple[int, int]:
    return _sealed(generation.versions()), generation.id
