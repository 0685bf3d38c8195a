"""How a cluster's leader waits for the other nodes' uploads, and meanwhile commits the areas that are ready.

The change set that it began with is committed area by area, and its rest last. While one node holds that up,
further change sets are taken for the areas that have nothing pending. docs/internals/format.md has the rules.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from ckptfs.catalog.changes import GENERATION, GROWTH
from ckptfs.catalog.events import Topic
from ckptfs.catalog.garbage import Garbage
from ckptfs.catalog.state import CAUGHT_UP, RECORDING, SYNC_DONE, SYNC_WANTED
from ckptfs.catalog.upload_queue import AWAITED_HOLDER, UploadQueue
from ckptfs.errors import Cancelled
from ckptfs.model import Version, join
from ckptfs.progress import Progress
from ckptfs.store.store import Store
from ckptfs.store.unreadable import unreadable
from ckptfs_lifecycle.checkpoints import checks
from ckptfs_lifecycle.publish.areas import REST, Areas, changed_areas, divide
from ckptfs_lifecycle.publish.change_set import ChangeSet

PATIENCE_SECONDS = 1.0
"""No further change set is taken before a wait has lasted this long, nor more often."""
_CANCEL_SECONDS = 0.25
"""How soon a wait for other nodes notices that it was cancelled."""
_MAX_RETAKES = 3


def _needed(part: ChangeSet) -> set[int]:
    return part.versions.keys() | {version for g in part.unjudged for version in g.versions().values()}


def _merged(parts: Iterable[ChangeSet]) -> ChangeSet:
    merged = ChangeSet()
    for part in parts:
        merged.records |= part.records
        merged.versions |= part.versions
        merged.unjudged += part.unjudged
    return merged


class Leader:
    """For one call of `Publisher.publish`, which holds the publishing lock."""

    def __init__(
        self,
        store: Store,
        take: Callable[[], AbstractContextManager[ChangeSet]],
        commit: Callable[[ChangeSet], None],
        progress: Progress | None,
        cancel: threading.Event | None,
    ) -> None:
        self._store, self._catalog, self._take, self._commit = store, store.catalog, take, commit
        self._progress, self._cancel = progress, cancel or threading.Event()
        self._parts: dict[bytes, ChangeSet] = {}
        self._holders: dict[bytes, bytes] = {}
        self._numbers = itertools.count()
        self._first: set[bytes] = set()
        """The areas whose pending part is of the change set that the publisher is waiting for."""
        self._areas = Areas(())
        """Those by which that change set was divided."""
        self._sizes: dict[int, int] = {}
        self._seen, self._is_stale, self._retakes = 0, False, 0
        self._take_at = time.monotonic() + PATIENCE_SECONDS

    def close(self) -> None:
        """Drop what is pending, and the references of a leader that died. `finish_recording` needs those."""
        self._parts, self._first, self._is_stale = {}, set(), True
        for holder in () if self._catalog.get(RECORDING) else Garbage(self._catalog).holders(AWAITED_HOLDER):
            self._catalog.versions.release(holder)

    def await_closings(self) -> None:
        """Wait until each file that other nodes have closed is a version, or its node is declared dead."""

        def closings() -> set[tuple[int, float | None]]:
            files = self._catalog.tree.at_work(anywhere=True)
            return {(i.id, i.closed_at) for i in files if i.elsewhere and i.closing_size is not None}

        if self._first:  # That change set has been committed, or given up.
            self.close()
        pending, started = closings(), time.monotonic()
        while pending:
            self._pause(min(_CANCEL_SECONDS, 0.01 + (time.monotonic() - started) / 10))
            if time.monotonic() - started > PATIENCE_SECONDS:
                self._go_on(*self._unstored())
            pending &= closings()

    def await_uploads(self, change_set: ChangeSet) -> bool:
        """Wait until its versions are stored, and leave in it what has not been committed meanwhile.

        Return False if it must be taken again, since a version is lost or more can now be told.
        """
        if self._parts:
            self.close()
        with self._catalog.events.subscribe(Topic.UPLOADED, Topic.SYNC_WANTED) as wait:
            while True:
                waiting, stuck = self._unstored()
                first = [self._parts[area] for area in self._first] or [change_set]
                if any(not stuck.isdisjoint(part.versions) for part in first):
                    return False
                if self._retakes < _MAX_RETAKES and self._can_tell_more(first, change_set.unread, waiting):
                    self._retakes += 1
                    return False
                if all(_needed(part) & waiting.keys() <= stuck for part in first):
                    left = _merged(first)
                    change_set.records, change_set.versions = left.records, left.versions
                    return True
                if not self._first:
                    self._divide_first(change_set, Areas.now(self._catalog))
                    self._seen = change_set.seen
                    self._is_stale = bool(change_set.postponed) or self._is_sync_waiting()
                self._go_on(waiting, stuck)
                # The more versions are waiting, the more each round costs, so the less often it runs.
                self._pause(pause := min(_CANCEL_SECONDS, len(waiting) / 5000))
                wait(_CANCEL_SECONDS - pause)

    def _pause(self, seconds: float) -> None:
        if self._cancel.wait(seconds):
            raise Cancelled("Publishing was cancelled.")

    def _unstored(self) -> tuple[dict[int, Version], set[int]]:
        """Return the versions that are not stored, and those of them that cannot be."""
        waiting = {version.id: version for version in self._catalog.versions.unstored()}
        lost = {version.id for version in waiting.values() if version.is_lost}
        return waiting, lost | unreadable(self._catalog).keys() if waiting else lost

    def _can_tell_more(
        self, parts: Iterable[ChangeSet], unread: set[int], waiting: dict[int, Version]
    ) -> bool:
        """Say whether judging or postponing lacked some checks or small files, that are all there now."""
        versions = unread | {v for part in parts for g in part.unjudged for v in g.versions().values()}
        left = versions & waiting.keys()
        return bool(versions) and not (
            checks.awaited(self._store, map(waiting.__getitem__, left))
            or UploadQueue(self._catalog).wanted_among(left)
        )

    def _divide_first(self, change_set: ChangeSet, areas: Areas) -> None:
        """Make its parts the only pending ones."""
        earlier, self._parts = [self._holders[area] for area in self._parts], {}
        self._add(divide(self._catalog, change_set, areas))
        self._first, self._areas = set(self._parts), areas
        for holder in earlier:
            self._catalog.versions.release(holder)

    def _add(self, parts: dict[bytes, ChangeSet]) -> None:
        """Hold each part's versions, which also tells the nodes to upload those first."""
        for area, part in parts.items():
            self._parts[area], self._holders[area] = part, AWAITED_HOLDER + b"%d" % next(self._numbers)
            self._catalog.versions.add_refs(self._holders[area], part.versions)

    def _go_on(self, waiting: dict[int, Version], stuck: set[int]) -> None:
        """Commit the areas that are ready, and take another change set if that may find more."""
        pending = {area: _needed(part) & waiting.keys() - stuck for area, part in self._parts.items()}
        self._sizes |= {version: waiting[version].size for each in pending.values() for version in each}
        if self._progress and self._sizes:
            done = sum(size for version, size in self._sizes.items() if version not in waiting)
            self._progress(done, sum(self._sizes.values()))
        areas = self._parts.keys() - {REST}
        blocked = {area for area in areas - self._first if not stuck.isdisjoint(self._parts[area].versions)}
        if ready := {area for area in areas - blocked if not pending[area]}:
            self._commit(_merged(self._parts[area] for area in ready))
        for area in ready | blocked:
            del self._parts[area]
            self._first.discard(area)
            self._catalog.versions.release(self._holders.pop(area))
            self._is_stale = True
        if (started := time.monotonic()) >= self._take_at and (self._is_stale or self._has_news()):
            self._take_more()
            self._take_at = time.monotonic() + max(PATIENCE_SECONDS, 2 * (time.monotonic() - started))

    def _is_sync_waiting(self) -> bool:
        with self._catalog.read() as tx:
            return tx.get(SYNC_WANTED) > tx.get(SYNC_DONE)

    def _has_news(self) -> bool:
        """Say whether a sync has begun, a job has ended, or a name has changed outside the pending areas."""
        catalog, busy = self._catalog, Areas(self._parts)
        with catalog.read() as tx:
            changes = catalog.changes.since(self._seen)
            places = [change.place() for change in changes if change.is_name and change.kind != GROWTH]
            above = {parent: catalog.tree.paths(parent) for parent in {parent for parent, _ in places}}
            return (
                tx.get(SYNC_WANTED) > max(self._seen, tx.get(SYNC_DONE))
                or any(change.kind == GENERATION and not any(change.name) for change in changes)
                or any(not busy.of(join(path, name)) for parent, name in places for path in above[parent])
            )

    def _take_more(self) -> None:
        catalog = self._catalog
        with self._take() as change_set:
            areas = Areas.now(catalog)
            if self._first and areas.tops != self._areas.tops:  # A new run's first files may be among them.
                self._divide_first(_merged(self._parts[area] for area in self._first), areas)
            behind = changed_areas(catalog, change_set, areas) | self._parts.keys() - {REST}
            closing = set(map(areas.of, change_set.closing))
            parts = divide(catalog, change_set, areas, self._parts.values())
            self._add({area: parts[area] for area in parts.keys() - self._parts.keys() - closing - {REST}})
        self._seen, self._is_stale = change_set.seen, bool(closing)
        if self._is_sync_waiting():
            tops = areas.tops | behind | {REST}
            catalog.set(CAUGHT_UP, (self._seen, {top.hex(): top not in behind for top in tops}))
