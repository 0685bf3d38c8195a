"""Record what a survey has found as generations, with their verdicts. The caller holds the survey's lock."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ckptfs.errors import Unreachable
from ckptfs.model import split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs.store.unreadable import cannot_upload
from ckptfs_lifecycle.checkpoints import checks, evidence, ranking, run_evidence
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of, is_judged
from ckptfs_lifecycle.checkpoints.finding import Sighting
from ckptfs_lifecycle.checkpoints.guard import LOST_POINTER
from ckptfs_lifecycle.checkpoints.judge import COMPARED, judge
from ckptfs_lifecycle.checkpoints.saves import series_of
from ckptfs_lifecycle.checkpoints.tidying import NEAR, tidy
from ckptfs_lifecycle.checkpoints.view import View
from ckptfs_lifecycle.layouts import Layouts

_BATCH = 200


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
            if not (g.evidence.seen or g.is_settled) and is_judged(g):
                self._reconsider(g)
        for g in frozen:
            self._thaw(g)
        for path, sighting in sorted(view.checkpoints.items(), key=lambda pair: _last_version(pair[1])):
            self._show(path, self._sighted(path, sighting) if sighting else None)
        lost = cannot_upload(self._catalog) if self._now or view.runs else set()
        self._look_back(lost)
        self._put(run_evidence.with_pointers(self._store, view, self._now.values()))
        self._update_endings()
        self._judge()
        tidy(self._store, self._now, self._stored)
        self._put(list(run_evidence.with_run_jobs(self._store, view, self._now.values(), self._stored, lost)))
        self._update_endings()
        self._write()
        return self._unjudged

    def _due(self, frozen: list[Generation]) -> list[Generation]:
        """Return the unsettled generations of the runs that have changed, or one of whose jobs has."""
        view, waiting = self._view, ranking.checkpoints(self._catalog.generations.unsettled())
        runs = {*view.runs, *(split(path)[0] for path in view.checkpoints), *(g.run for g in frozen)}
        now = evidence.with_endings(self._store, waiting, view.id)
        runs |= {g.run for g, new in zip(waiting, now, strict=True) if g != new or not g.evidence.reason}
        # The job of a doubted save may have moved on to another run.
        runs |= {g.run for g in waiting if view.checkpoints and g.evidence.doubted}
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
            if found and is_judged(found):
                self._put([found])

    def _thaw(self, frozen: Generation) -> None:
        """Inspect a frozen generation, and keep it as a deleted one unless it is known or no checkpoint."""
        if any(g.versions() == frozen.versions() and is_judged(g) for g in self._history(frozen.path)):
            return
        seen = structs.replace(frozen.evidence, seen=frozen.order[0])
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
            waits = None if is_judged(known) else code_of(known.info.fault)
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
        if found and not is_judged(found):
            found.info.writing, found.evidence.final = True, True
            self._unjudged += [found] * (code_of(found.info.fault) is FaultCode.UPLOADING)
        return found

    def _examine(self, new: Generation, obstacle: FaultCode | None = None) -> Generation | None:
        """Gather its evidence. If its files cannot be inspected just now, its fault says why."""
        self._read(sharing := self._catalog.generations.having(set(new.versions().values())))
        relatives = [
            *(g for g in ranking.checkpoints(sharing) if g.id in self._now),
            *self._history(new.path)[-NEAR:],
        ]
        new = evidence.with_writers(self._store, new, (g for g in relatives if g.id != new.id))
        obstacle = obstacle or self._obstacle(new)
        if obstacle is FaultCode.DAMAGED:
            new.evidence.proof = obstacle.value
            return new
        new.info.fault = obstacle.value if obstacle else None
        if obstacle:
            return new
        return evidence.inspected(self._store, self._layouts, self._contents, new)

    def _obstacle(self, new: Generation) -> FaultCode | None:
        """Say why it, or a save before it, cannot be inspected from this node just now."""
        found = self._catalog.versions.among(new.versions().values()) if self._catalog.shared else []
        if any(version.is_lost for version in found):
            return FaultCode.DAMAGED
        follows = any((g.run, g.info.series) == (new.run, new.info.series) for g in self._unjudged)
        return FaultCode.UPLOADING if follows or checks.awaited(self._store, found) else None

    def _show(self, path: bytes, new: Generation | None) -> None:
        """Record that the tree shows `new` at `path`, and that what it showed before has gone."""
        for old in (g for g in self._history(path) if g.visible and not (new and new.id == g.id)):
            # If a snapshot showed an older generation in its place, this may be its only copy.
            stood_in = new and new.whole and new.id < old.id and not (old.whole or old.info.writing)
            state = State.QUARANTINED if stood_in else State.DELETED
            self._put([replace(old, state=state, state_at=time.time())])
        self._put([new] if new else [])

    def _look_back(self, lost: set[int]) -> None:
        """Load each run's generations, newest first, until each series has enough to compare with.

        Go on until one can record the run's last jobs, which none with a `lost` version can. Also load the
        one that has that record now, however old it is, or an outdated record would stay in it.
        """
        held_back = {g.run for g in self._now.values() if not lost.isdisjoint(g.versions().values())}
        wanted: dict[bytes, dict[str, set[int]]] = {run: {} for run in {*self._view.runs, *held_back}}
        for g in (g for g in self._now.values() if not g.is_final):
            wanted.setdefault(g.run, {})[series_of(g)] = set()
        for run, series in wanted.items():
            self._read(run_evidence.newest_record(self._catalog.generations.latest_first(run)))
            can_record = False
            for count, g in enumerate(self._catalog.generations.latest_first(run)):
                has_enough = count > COMPARED and all(len(saves) > COMPARED + 1 for saves in series.values())
                if has_enough and can_record:
                    break
                self._read([g])
                can_record = can_record or run_evidence.is_publishable(self._now.get(g.id, g), lost)
                saves = series.get(series_of(g)) if g.whole and g.is_final else None
                if saves or (saves is not None and not g.rounding):  # Rounding gives an old save a new id.
                    saves.add(g.evidence.save or g.id)

    def _update_endings(self) -> None:
        unsettled = [g for g in self._now.values() if not g.is_settled]
        self._put(evidence.with_endings(self._store, unsettled, self._view.id))

    def _judge(self) -> None:
        histories = defaultdict[int, list[Generation]](list)
        for g in self._now.values():
            if is_judged(g) and not (g.state is State.QUARANTINED and g.is_final):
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

    def _write(self) -> None:
        every = self._stored | self._now
        changed = [g for id, g in every.items() if self._now.get(id) != self._stored.get(id)]
        self._view.with_deletions |= {g.run for g in changed if not g.visible}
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


def _last_version(sighting: Sighting | None) -> int:
    return max(sighting.versions().values(), default=0) if sighting else 0
