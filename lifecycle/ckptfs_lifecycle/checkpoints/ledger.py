"""Judging checkpoints, and recording each as a generation. The caller holds the survey's lock."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ckptfs.errors import Damaged, ReadFailed
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.finding import Sighting, found_of, listing
from ckptfs_lifecycle.checkpoints.guard import LOST_LINK, is_resealed
from ckptfs_lifecycle.checkpoints.lookback import Lookback, age, sealed
from ckptfs_lifecycle.layouts import Inspection, Layouts


class Ledger:
    def __init__(self, store: Store, layouts: Layouts, contents: Contents) -> None:
        self._store, self._layouts, self._contents = store, layouts, contents
        self._catalog = store.catalog
        self._runs: dict[bytes, Lookback] = {}
        self._unjudged: list[Generation] = []
        self._unread: set[int] = set()

    def update(
        self, frozen: Sequence[Generation], sightings: Mapping[bytes, Sighting | None]
    ) -> list[Generation]:
        """Judge in the order of saving, since each checkpoint is compared with the one before.

        Return those that must wait, because some of their files are still only on other nodes.
        """
        steps: list[tuple[float, Callable[[], None]]]
        steps = [(sealed(g.versions()), partial(self._frozen, g)) for g in frozen]
        steps += [
            (sealed(seen.versions()) or math.inf, partial(self._live, path, seen))
            for path, seen in sightings.items()
            if seen
        ]
        for _, step in sorted(steps, key=lambda step: step[0]):
            step()
        for path in (path for path, seen in sightings.items() if not seen):
            with self._catalog.write():
                self._follow_rename(path, sightings)
                self._show(path, None)
        for generation in frozen:
            judged = self._run(generation).as_put(generation)
            if (
                judged.state is State.FROZEN
                and generation not in self._unjudged
                and not self._may_be_last(generation)
            ):
                torn = (g for g in self._history(generation.path) if g.state is State.PARTIAL)
                if not any(self._is_lost_under(each, generation) for each in torn):
                    self._remove(generation)  # It was not whole, or was known already.
        return self._unjudged

    def _may_be_last(self, frozen: Generation) -> bool:
        """Whether the disk could not read it just now, and no later save of its series is whole."""
        if frozen.id not in self._unread:
            return False
        return not any(
            g.whole and age(g) > age(frozen) for g in self._run(frozen).in_series(frozen.facts.series)
        )

    def _out_of_reach(self, versions: dict[bytes, int], run: bytes, series: str) -> FaultCode | None:
        """Why a checkpoint's files, or those it is to be compared with, cannot be read from here just now."""
        found = self._catalog.versions.among(versions.values()) if self._catalog.shared else []
        if not any(version.elsewhere for version in found):
            follows = any((g.run, g.facts.series) == (run, series) for g in self._unjudged)
            return FaultCode.UPLOADING if follows and not any(version.is_lost for version in found) else None
        return FaultCode.DAMAGED if any(version.is_lost for version in found) else FaultCode.UPLOADING

    def _follow_rename(self, vacated: bytes, sightings: Mapping[bytes, Sighting | None]) -> None:
        """Move a pin to where its checkpoint now is."""
        for old in (g for g in self._history(vacated) if g.visible and g.facts.pinned):
            moved = (path for path, seen in sightings.items() if seen and seen.versions() == old.versions())
            for new in (g for path in moved for g in self._history(path) if g.visible):
                self._save(replace(new, facts=replace(new.facts, pinned=True)))
                self._save(replace(old, facts=replace(old.facts, pinned=False)))

    def _run(self, member: Generation) -> Lookback:
        if member.run not in self._runs:
            self._runs[member.run] = Lookback(self._catalog, member.run)
        return self._runs[member.run]

    def _history(self, path: bytes) -> list[Generation]:
        return ranking.checkpoints(self._catalog.generations.at(path))

    def _save(self, generation: Generation) -> None:
        self._catalog.generations.save(generation)
        self._run(generation).put(generation)

    def _remove(self, generation: Generation) -> None:
        self._catalog.generations.remove(generation.id)
        self._run(generation).drop(generation.id)

    def _frozen(self, frozen: Generation) -> None:
        known = any(g.whole and g.versions() == frozen.versions() for g in self._history(frozen.path))
        obstacle = None if known else self._out_of_reach(frozen.versions(), frozen.run, frozen.facts.series)
        facts = None if known or obstacle else self._judge(frozen)
        if obstacle is FaultCode.UPLOADING:
            self._unjudged.append(frozen)
        if facts and code_of(facts.fault) is FaultCode.UNREADABLE:
            self._unread.add(frozen.id)
        if facts and not facts.fault:
            self._save(replace(frozen, state=State.DELETED, facts=replace(facts, writing=False)))
        elif facts and facts.by_comparison:  # The next save may yet vouch for it.
            self._run(frozen).put(replace(frozen, facts=facts))

    def _live(self, path: bytes, sighting: Sighting) -> None:
        writing, versions = bool(sighting.writing), sighting.versions()
        run, series = os.fsencode(sighting.found.run), sighting.found.series
        obstacle = FaultCode.WRITING if writing else self._out_of_reach(versions, run, series)
        for known in reversed(self._history(path)):
            still_waits = obstacle is code_of(known.facts.fault) is FaultCode.UPLOADING
            if (
                known.versions() == versions
                and (known.facts.writing == writing or still_waits)
                and (known.whole or known.visible)
            ):
                state = State.CURRENT if known.whole else State.PARTIAL
                self._show(path, replace(known, files=sighting.files, state=state))
                self._unjudged += [known] * still_waits
                return
        new = Generation(
            self._catalog.tick(), path, sighting.files, State.PARTIAL, time.time(), sighting.facts()
        )
        if obstacle is FaultCode.UPLOADING:
            new.facts.writing = True
            self._unjudged.append(new)
        facts = (
            replace(new.facts, fault=obstacle.value, size=self._size(new)) if obstacle else self._judge(new)
        )
        state = State.PARTIAL if facts and facts.fault else State.CURRENT
        self._show(path, replace(new, state=state, facts=facts) if facts else None)

    def _size(self, generation: Generation) -> int:
        versions = generation.versions().values()
        sizes = {version.id: version.size for version in self._catalog.versions.among(versions)}
        return sum(sizes[version] for version in versions)

    def _show(self, path: bytes, new: Generation | None) -> None:
        """Make `new` what the tree shows at `path`, and retire what it showed."""
        with self._catalog.write():
            history = self._history(path)
            whole = new if new and new.whole else None
            for old in (g for g in history if not new or g.id != new.id):
                if whole and old.whole and self._contains(whole, old):
                    whole.facts.pinned |= old.facts.pinned
                    self._remove(old)
                elif new and self._disproves(new, old):
                    self._remove(old)
                elif old.state is State.CURRENT:
                    self._save(replace(old, state=State.DELETED, state_at=time.time()))
                elif old.state is State.PARTIAL and whole and whole.id < old.id and not old.facts.writing:
                    # A snapshot showed the older generation in its place. This may be its only copy.
                    self._save(replace(old, state=State.QUARANTINED, state_at=time.time()))
                elif old.state is State.PARTIAL:
                    self._remove(old)
            if new and new not in history:
                self._save(new)

    def _disproves(self, new: Generation, old: Generation) -> bool:
        """A run's first step directory passes for whole after each file, until the next one is torn."""
        torn = not new.whole and not new.facts.writing
        if not (torn and old.whole and old.facts.layout == "directory" and self._contains(new, old)):
            return False
        if old.facts.compared or old.facts.pinned:
            return False
        others = (g for g in self._run(old).in_series(old.facts.series) if g.whole)
        return all(self._contains(new, g) for g in others)

    def _contains(self, new: Generation, old: Generation) -> bool:
        """Whether `new` is the same save as `old`, with more files or more bytes at their ends."""
        now = new.versions()
        return all(name in now and self._continues(now[name], was) for name, was in old.versions().items())

    def _continues(self, now: int, before: int) -> bool:
        return now == before or (now > before and self._catalog.versions.share_a_file(now, before))

    def _is_lost_under(self, new: Generation, old: Generation) -> bool:
        """Whether `old` lost a file before it could be judged, and `new` still has some of its files.

        Only `old` can then show that `new` mixes two saves, so it stays frozen until `new` is gone or whole.
        """
        own = self._catalog.versions.among(old.versions().values()) if old.state is State.FROZEN else []
        if not any(version.is_lost for version in own):
            return False
        return bool(self._as_sealed(old, new).versions().items() & new.versions().items())

    def _replaced(self, new: Generation) -> Generation | None:
        """The save that `new` grew from, overwrote, or is what is left of."""
        files, latest = new.versions().items(), sealed(new.versions())

        def fits(old: Generation) -> bool:
            # With no save before it, only its former self can show that its last file was deleted.
            shrunk = files and files < old.versions().items() and not old.facts.compared
            if sealed(old.versions()) > latest and not shrunk:
                return False
            if old.whole:
                return old.facts.layout != LOST_LINK
            return self._is_lost_under(new, old) and not self._contains(new, old)

        # An older save shares more files with it if it was brought back.
        here = filter(fits, self._catalog.generations.at(new.path))
        return max(here, key=lambda old: (len(old.versions().items() & files), age(old)), default=None)

    def _judge(self, generation: Generation) -> CheckpointInfo | None:
        """A generation's facts, or None if it turns out to be no checkpoint."""
        facts, path, replaced = generation.facts, generation.path, self._replaced(generation)
        earlier = previous = self._run(generation).before(
            generation, lambda g: g.path != path and (g.whole or _is_doubtful(g))
        )
        compared = bool(earlier or replaced)
        if replaced and self._contains(generation, replaced):  # The same save, which has grown.
            compared, earlier, replaced = replaced.facts.compared, replaced, None
        verdict = self._verdict(generation, earlier, replaced and self._as_sealed(replaced, generation))
        if verdict.foreign:
            return None
        if earlier and not earlier.whole and not verdict.fault:
            self._vouch(generation, earlier)
        elif previous and earlier and previous is not earlier:
            self._reconsider(generation, earlier, previous)
        return replace(
            facts,
            layout=verdict.layout or facts.layout,
            step=facts.step if verdict.step is None else verdict.step,
            size=self._size(generation),
            metrics=verdict.metrics,
            best=list(verdict.best),
            fault=verdict.fault,
            writing=facts.writing or code_of(verdict.fault) is FaultCode.UNREADABLE,  # So it is judged again.
            by_comparison=False,
            compared=compared,
        )

    def _as_sealed(self, old: Generation, new: Generation) -> Generation:
        """A file that was captured when it was closed, and sealed later, has not been rewritten."""
        now = new.versions()
        same = (name for name, was in old.versions().items() if is_resealed(self._store, now.get(name), was))
        return replace(old, files=old.files | {name: new.files[name] for name in same})

    def _vouch(self, whole: Generation, doubtful: Generation) -> None:
        """Two saves in a row of the smaller shape mean that the job saves so, and both are whole."""
        if not self._verdict(doubtful, whole, None).fault:
            facts = replace(doubtful.facts, fault=None, writing=False)
            self._save(
                replace(doubtful, state=State.CURRENT if doubtful.visible else State.DELETED, facts=facts)
            )

    def _reconsider(self, grown: Generation, half: Generation, vouched: Generation) -> None:
        """A save that was seen between two of its files, as `half`, only seemed to have the smaller shape."""
        if not (vouched.whole and vouched.facts.by_comparison) or vouched.facts.pinned or half.facts.pinned:
            return
        larger = self._run(vouched).before(vouched, lambda g: g.whole and g.path != vouched.path)
        gained = grown.versions().keys() - half.versions().keys()
        if vouched.facts.compared and not (larger and gained & larger.versions().keys()):
            return  # It is something new, such as an export.
        if (verdict := self._verdict(vouched, grown, None)).fault:
            state = State.PARTIAL if vouched.visible else State.QUARANTINED
            with self._catalog.write():
                self._save(replace(vouched, state=state, facts=replace(vouched.facts, fault=verdict.fault)))
                if half.whole:
                    self._remove(half)

    def _verdict(
        self, generation: Generation, earlier: Generation | None, replaced: Generation | None
    ) -> Inspection:
        listings = (
            listing(self._store, self._contents, g.files if g else {})
            for g in (generation, earlier, replaced)
        )
        try:
            return self._layouts.inspect(found_of(generation), next(listings))
        except ReadFailed as error:
            if error.version in generation.versions().values():
                return Inspection(FaultCode.UNREADABLE.value)
            return self._verdict(generation, None, None)
        except Damaged as error:
            return Inspection(str(error))


def _is_doubtful(generation: Generation) -> bool:
    """Whether it is either unfinished, or the first of a smaller shape."""
    return generation.facts.by_comparison and generation.state is not State.QUARANTINED
