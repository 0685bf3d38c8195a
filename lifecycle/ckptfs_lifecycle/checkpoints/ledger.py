"""Record what a survey has found as generations, with their verdicts. The caller holds the survey's lock."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ckptfs.errors import Unreachable
from ckptfs.model import split
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import evidence, ranking, run_evidence
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.finding import Sighting
from ckptfs_lifecycle.checkpoints.guard import LOST_POINTER
from ckptfs_lifecycle.checkpoints.judge import COMPARED, judge
from ckptfs_lifecycle.checkpoints.saves import files_of, series_of
from ckptfs_lifecycle.checkpoints.view import View
from ckptfs_lifecycle.layouts import Layouts

_BATCH = 200
_NEAR = 8
"""The stages of a save are among this many generations at its path."""


class Ledger:
    """Works on copies of the generations that one view concerns, and then writes back what has changed."""

    def __init__(self, store: Store, layouts: Layouts, contents: Contents, view: View) -> None:
        self._store, self._layouts, self._contents, self._view = store, layouts, contents, view
        self._catalog = store.catalog
        self._stored: dict[int, Generation] = {}
        self._now: dict[int, Generation] = {}
        self._at = defaultdict[bytes, dict[int, None]](dict)
        self._unjudged: list[Generation] = []

    def update(self) -> list[Generation]:
        """Return the generations that must wait, because some of their files are only on other nodes."""
        view, generations = self._view, self._catalog.generations
        frozen = [g for g in view.frozen if g.info.layout != LOST_POINTER]
        self._stored |= {g.id: g for g in view.frozen}
        self._read(self._due(frozen))
        for path in view.checkpoints.keys() | {g.path for g in [*frozen, *self._now.values()]}:
            self._read(generations.at(path))
        for g in list(self._now.values()):
            if not (g.evidence.seen or g.is_settled) and _is_judged(g):
                self._reconsider(g)
        for g in frozen:
            self._thaw(g)
        for path, sighting in sorted(view.checkpoints.items(), key=lambda pair: _last_version(pair[1])):
            self._show(path, self._sighted(path, sighting) if sighting else None)
        self._look_back()
        self._put(run_evidence.with_pointers(self._store, view, self._now.values()))
        self._update_endings()
        self._judge()
        self._drop_needless()
        self._put(list(run_evidence.with_run_jobs(self._store, view, self._now.values(), self._stored)))
        self._update_endings()
        self._write()
        return self._unjudged

    def _due(self, frozen: list[Generation]) -> list[Generation]:
        """Return the unsettled generations of the runs that have changed, or one of whose jobs has."""
        view, waiting = self._view, ranking.checkpoints(self._catalog.generations.unsettled())
        runs = {*view.runs, *(split(path)[0] for path in view.checkpoints), *(g.run for g in frozen)}
        now = evidence.with_endings(self._store, waiting, view.id)
        runs |= {g.run for g, new in zip(waiting, now, strict=True) if g != new or not g.evidence.reason}
        runs |= {
            g.run for g in waiting if view.checkpoints and g.evidence.doubted
        }  # Its job may have moved on.
        return [g for g in waiting if g.run in runs]

    def _read(self, generations: Iterable[Generation]) -> None:
        new = [g for g in ranking.checkpoints(generations) if g.id not in self._stored]
        self._stored |= {g.id: g for g in new}
        self._put(new)

    def _put(self, generations: Iterable[Generation]) -> None:
        for g in generations:
            self._now[g.id], self._at[g.path][g.id] = g, None

    def _history(self, path: bytes) -> list[Generation]:
        return [self._now[id] for id in self._at[path] if id in self._now]

    def _reconsider(self, old: Generation) -> None:
        """Inspect again one in which version 0.1.0 found a fault, which may have been a guess."""
        with suppress(Unreachable):
            new = replace(old, evidence=structs.replace(old.evidence, seen=old.id))
            found = self._examine(replace(new, info=replace(new.info, writing=False)))
            if found and _is_judged(found):
                self._put([found])

    def _thaw(self, frozen: Generation) -> None:
        if any(g.versions() == frozen.versions() and _is_judged(g) for g in self._history(frozen.path)):
            return
        seen = structs.replace(frozen.evidence, seen=frozen.id)
        new = self._examine(replace(frozen, state=State.DELETED, evidence=seen))
        fault = code_of(new.info.fault) if new else None
        if fault is FaultCode.UPLOADING or (fault is FaultCode.UNREADABLE and self._may_be_last(frozen)):
            self._unjudged += [frozen] * (fault is FaultCode.UPLOADING)
            del self._stored[frozen.id]  # It stays frozen.
        elif new and not fault:
            self._put([new])

    def _may_be_last(self, frozen: Generation) -> bool:
        later = (g for g in self._catalog.generations.in_run(frozen.run) if g.mtime > frozen.mtime)
        return not any(g.whole and g.info.series == frozen.info.series for g in later)

    def _sighted(self, path: bytes, sighting: Sighting) -> Generation | None:
        """Return the generation that the tree shows at `path`, which may be a known one."""
        new = sighting.generation(0, State.PARTIAL, self._view.id)
        obstacle, versions = FaultCode.WRITING if sighting.writing else self._obstacle(new), new.versions()
        for known in reversed(self._history(path)):
            waits = None if _is_judged(known) else code_of(known.info.fault)
            fits = (
                waits is (None if obstacle is FaultCode.DAMAGED else obstacle)
                and not known.evidence.run_removed
            )
            fits &= known.info.writing == bool(waits)  # Else it was frozen while a file was open.
            if fits and known.versions() == versions and (known.whole or known.visible):
                self._unjudged += [known] * (obstacle is FaultCode.UPLOADING)
                state = State.CURRENT if known.whole else State.PARTIAL
                return replace(known, files=sighting.files, state=state)
        found = self._examine(replace(new, id=self._catalog.tick()), obstacle)
        if found and not _is_judged(found):
            found.info.writing, found.evidence.final = True, True
            self._unjudged += [found] * (obstacle is FaultCode.UPLOADING)
        return found

    def _examine(self, new: Generation, obstacle: FaultCode | None = None) -> Generation | None:
        """Gather its evidence. If its files cannot be inspected just now, its fault says why."""
        self._read(sharing := self._catalog.generations.having(set(new.versions().values())))
        relatives = [
            *(g for g in ranking.checkpoints(sharing) if g.id in self._now),
            *self._history(new.path)[-_NEAR:],
        ]
        new = evidence.with_writers(self._store, new, (g for g in relatives if g.id != new.id))
        obstacle = obstacle or self._obstacle(new)
        if obstacle is FaultCode.DAMAGED:
            new.evidence.proof = obstacle.value
            return new
        new.info.fault = obstacle.value if obstacle else None
        return new if obstacle else evidence.inspected(self._store, self._layouts, self._contents, new)

    def _obstacle(self, new: Generation) -> FaultCode | None:
        """Say why its files, or those of a save before it, cannot be read from this node just now."""
        found = self._catalog.versions.among(new.versions().values()) if self._catalog.shared else []
        if any(version.is_lost for version in found):
            return FaultCode.DAMAGED
        follows = any((g.run, g.info.series) == (new.run, new.info.series) for g in self._unjudged)
        return FaultCode.UPLOADING if follows or any(version.elsewhere for version in found) else None

    def _show(self, path: bytes, new: Generation | None) -> None:
        """Make `new` what the tree shows at `path`, and retire what it showed."""
        for old in (g for g in self._history(path) if g.visible and not (new and new.id == g.id)):
            # If a snapshot showed an older generation in its place, this may be its only copy.
            stood_in = new and new.whole and new.id < old.id and not (old.whole or old.info.writing)
            state = State.QUARANTINED if stood_in else State.DELETED
            self._put([replace(old, state=state, state_at=time.time())])
        self._put([new] if new else [])

    def _look_back(self) -> None:
        """Read each run from its newest generation, until each series has enough to compare with."""
        wanted: dict[bytes, dict[str, set[int]]] = {run: {} for run in self._view.runs}
        for g in (g for g in self._now.values() if not g.is_final):
            wanted.setdefault(g.run, {})[series_of(g)] = set()
        for run, series in wanted.items():
            for count, g in enumerate(self._catalog.generations.latest_first(run)):
                if count > COMPARED and all(len(saves) > COMPARED + 1 for saves in series.values()):
                    break
                self._read([g])
                if g.whole and g.is_final and (saves := series.get(series_of(g))) is not None:
                    saves.add(g.evidence.save or g.id)

    def _update_endings(self) -> None:
        unsettled = [g for g in self._now.values() if not g.is_settled]
        self._put(evidence.with_endings(self._store, unsettled, self._view.id))

    def _judge(self) -> None:
        histories = defaultdict[int, list[Generation]](list)
        for g in self._now.values():
            if _is_judged(g) and not (g.state is State.QUARANTINED and g.is_final):
                histories[g.evidence.run_removed].append(g)
        for history in histories.values():
            for id, (found, whole) in judge(history).items():
                g = self._now[id]
                state, fault = g.state, None if whole else found.reason
                if g.visible:
                    state = State.CURRENT if whole else State.PARTIAL
                elif state is State.QUARANTINED:
                    fault = fault or FaultCode.UNPROVEN.value
                self._put([replace(g, state=state, info=replace(g.info, fault=fault), evidence=found)])

    def _drop_needless(self) -> None:
        paths = {g.path for id, g in self._now.items() if g != self._stored.get(id)}
        for path in paths:
            history = sorted(self._history(path), key=lambda g: (g.evidence.seen or g.id, g.id))
            for index, g in enumerate(history):
                before, after = history[max(0, index - _NEAR) : index], history[index + 1 : index + _NEAR]
                is_news = not g.whole or any(h != self._stored.get(h.id) for h in (g, *after))
                if g.state is State.DELETED and is_news and self._is_needless(g, before, after):
                    del self._now[g.id]
        for g in [g for g in self._now.values() if g.path in paths and self._is_no_save(g)]:
            del self._now[g.id]
        self._move_pins()

    def _is_no_save(self, g: Generation) -> bool:
        """Whether a directory without tensors is not even the start of a save that was cut short."""
        known = g.evidence
        if not (g.visible and known.reason) or known.proof or any(f.tensors for f in known.files.values()):
            return False
        if not (known.ending is Ending.RUNNING or known.ending.is_bad):
            return True
        others = (h for h in self._now.values() if known.foreign and h.whole and h.run == g.run)
        return known.foreign and not any(known.files.keys() & files_of(h).keys() for h in others)

    def _write(self) -> None:
        every = self._stored | self._now
        changed = [g for id, g in every.items() if self._now.get(id) != self._stored.get(id)]
        changed.sort(key=lambda g: (g.path, g.id))
        while changed:
            with self._catalog.write():  # Short, so as not to stall a save, but never within one path.
                for count, g in enumerate(changed, 1):
                    if g.id in self._now:
                        self._catalog.generations.save(g)
                    else:
                        self._catalog.generations.remove(g.id)
                    if count >= _BATCH and all(other.path != g.path for other in changed[count : count + 1]):
                        break
            del changed[:count]

    def _is_needless(self, g: Generation, before: list[Generation], after: list[Generation]) -> bool:
        """Whether one that has left the tree is only a stage of another, or a save that came to nothing."""
        if not _is_judged(g):
            return True
        grew = any(self._contains(new, g) for new in after if new.whole or (not g.whole and _is_judged(new)))
        if not g.whole:  # While what replaced it is not whole, it may show that to be a mix.
            return grew or (g.evidence.final and not any(new.state is State.PARTIAL for new in after))
        was_settled = (stored := self._stored.get(g.id)) is not None and stored.whole and stored.is_final
        is_half_deleted = not was_settled and any(
            old.whole and old.id in self._now and self._contains(old, g) for old in before
        )
        is_absorbed = self._catalog.tree.paths_of_version(g.versions().get(b"", 0)) == [g.path] and not after
        return grew or is_half_deleted or is_absorbed

    def _contains(self, new: Generation, old: Generation) -> bool:
        """Whether `new` has all the files of `old`, with perhaps more bytes at their ends."""
        now, serials = new.versions(), {file.serial for file in files_of(new).values()}
        counted, share_a_file = files_of(old), self._catalog.versions.share_a_file
        return all(
            now.get(name) == was
            or (
                name in counted and counted[name].serial in serials and old.evidence.save == new.evidence.save
            )
            or (now.get(name, 0) > was and share_a_file(now[name], was))
            for name, was in old.versions().items()
        )

    def _move_pins(self) -> None:
        """A pin goes to the generation that a pinned one has grown into, or was renamed to."""
        for old in (g for g in self._stored.values() if g.info.pinned and g.whole):
            if (now := self._now.get(old.id)) and (now.visible or not old.visible):
                continue
            heirs = (g for g in self._now.values() if g.whole and g.id != old.id)
            same = (
                g
                for g in heirs
                if (g.path == old.path and not now)
                or (g.visible and g.id > old.id and g.versions() == old.versions())
            )
            if heir := max(same, key=lambda g: g.id, default=None):
                self._put([replace(heir, info=replace(heir.info, pinned=True))])
                self._put([replace(now, info=replace(now.info, pinned=False))] if now else [])


def _is_judged(generation: Generation) -> bool:
    """Whether its files could be inspected."""
    return code_of(generation.info.fault) not in (
        FaultCode.WRITING,
        FaultCode.UPLOADING,
        FaultCode.UNREADABLE,
    )


def _last_version(sighting: Sighting | None) -> int:
    return max(sighting.versions().values(), default=0) if sighting else 0
