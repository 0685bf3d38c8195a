"""Bring the directory's changes into the catalog: plan, copy, and then commit them together."""

import logging
import time
from collections.abc import Callable

from ckptfs.catalog.state import FENCED
from ckptfs.errors import Fenced
from ckptfs.model import show
from ckptfs.repository.evidence import Origin
from ckptfs.store.store import Store
from ckptfs_lifecycle.plain.copier import Content, Copier
from ckptfs_lifecycle.plain.directory import Directory
from ckptfs_lifecycle.plain.journal import Journal
from ckptfs_lifecycle.plain.planner import Blocks, Group, Hold, Item, Plan, Planner, Urgency, in_one_piece
from ckptfs_lifecycle.plain.record import Record
from ckptfs_lifecycle.plain.replay import Outdated, Replay, retract
from ckptfs_lifecycle.plain.watch import Watch

log = logging.getLogger(__name__)
_BATCH_BYTES = 1 << 30
_BATCH_ITEMS = 2000
"""Past either, a batch ends with its checkpoint, so that uploads can begin."""
_RETRY_SECONDS = 5.0


class Checkin:
    def __init__(
        self, store: Store, directory: Directory, record: Record, is_there: Callable[[], bool]
    ) -> None:
        """`is_there` says whether the directory is still the one that is watched."""
        self._store, self._directory, self._record, self._is_there = store, directory, record, is_there
        self.journal = Journal()
        self.watch = Watch(directory, self.journal, record)
        self._planner = Planner(store, directory, self.journal, record)
        self.copier = Copier(store, directory, record, self._is_untouched)
        self.failures: dict[bytes, tuple[str, float]] = {}
        """Why a path could not be copied, and when."""

    def _is_untouched(self, item: Item) -> bool:
        with self.journal.lock:
            self.watch.catch_up()
            return (
                now := self.journal.changes.get(item.path)
            ) is not None and now.events == item.change.events

    def step(self, urgency: Urgency, origin: Callable[[], Origin]) -> Plan:
        """Take in one batch, and return its plan."""
        journal = self.journal
        with journal.lock:
            self.watch.catch_up()
            if not journal.changes or not self._is_there():
                return Plan()
            if fenced := self._store.catalog.get(FENCED):
                raise Fenced(fenced)
            self._move_runs(origin)
            self.failures = {path: why for path, why in self.failures.items() if path in journal.changes}
            resting = {
                p: why for p, why in self.failures.items() if time.monotonic() - why[1] < _RETRY_SECONDS
            }
            plan = self._planner.plan(urgency, resting)
        if plan.to_retract:
            self._retract(plan)
        elif plan.items:
            contents: dict[bytes, Content] = {}
            try:
                self._commit(self._copy(plan.items, contents), contents, origin())
            finally:
                for content in contents.values():
                    self.copier.drop(content)
        return plan

    def _move_runs(self, origin: Callable[[], Origin]) -> None:
        if self.journal.moves:
            by = origin()
            with self._record.changing():
                for path, to in self.journal.moves:
                    Replay(self._store, self._directory, self._record, by).move_run(path, to)
            self.journal.moves.clear()

    def _retract(self, plan: Plan) -> None:
        for writes in plan.to_retract:
            changed = retract(self._store, self._record, writes)
            with self.journal.lock:
                for path, write in writes:
                    write.version = None
                    if path in changed and write.is_live:  # It waits with the rest of its round.
                        write.is_copied = False
                        if path not in self.journal.changes:
                            self.journal.touch(path).order = write.order
            if changed:
                log.warning("The job destroyed the save with %s before it was copied.", show(changed[0]))

    def _copy(self, items: list[Item], contents: dict[bytes, Content]) -> list[Item]:
        """Fill `contents`, and return the items that are then ready."""
        ready, blocks, start = list[Item](), Blocks(), self.copier.copied
        begun, copied, renamed = set[Group | None](), set[Group | None](), in_one_piece(items)
        for item in items:
            is_full = self.copier.copied - start > _BATCH_BYTES or len(ready) > _BATCH_ITEMS
            fits = not is_full or (item.group and item.group in begun)
            # Uploads can make room only of what has been committed.
            may_wait = not copied - ({item.group} & renamed)
            if fits and not blocks.on(item) and self._take(item, contents, may_wait=may_wait):
                ready.append(item)
                if item.path in contents and not item.may_grow:
                    copied.add(item.group)
                begun.add(item.group)
                continue
            blocks.add(item, Hold.SOON)
            if item.group in renamed & begun and not item.is_side:
                ready = [each for each in ready if each.group != item.group]
                begun.remove(item.group)
                copied.discard(item.group)
        return ready

    def _take(self, item: Item, contents: dict[bytes, Content], *, may_wait: bool) -> bool:
        if not (item.stamp and item.stamp.is_file):
            return True
        try:
            content = self.copier.content(item, may_wait=may_wait)
        except OSError as error:
            message = f"{show(item.path)} cannot be copied to the store: {error.strerror}."
            if self.failures.get(item.path, [None])[0] != message:
                log.error("%s", message)
            self.failures[item.path] = message, time.monotonic()
            return False
        if content:
            contents[item.path] = content
            self.failures.pop(item.path, None)
        return content is not None

    def _commit(self, items: list[Item], contents: dict[bytes, Content], origin: Origin) -> None:
        journal, record = self.journal, self._record
        with journal.lock:
            self.watch.catch_up()
            if not (items and self._is_there()):
                return
            replay = Replay(self._store, self._directory, record, origin)
            try:
                with record.changing():
                    replay.apply(items, contents)
                    record.note_session()
            except Outdated:
                return
            for item in items:
                contents.pop(item.path, None)
                self._note_done(item, replay)
            self._forget_history(items)
        self._store.collect_garbage(wait=False)

    def _note_done(self, item: Item, replay: Replay) -> None:
        journal = self.journal
        if item.write and not item.stamp:
            item.write.is_live = False
        elif item.write:
            item.write.is_copied = True
            if item.path in replay.versions:
                item.write.version, item.write.replaced = replay.versions[item.path]
        if (change := journal.changes.get(item.path)) and change.removed == item.change.removed:
            change.removed = 0
        if change and item.is_open:
            change.is_in_place = True  # Whatever this writer does next.
        if change and not (item.is_removal or item.is_open) and change.events == item.change.events:
            del journal.changes[item.path]
        for other in self._record.names_of(item.stamp) if item.stamp and item.path in replay.versions else ():
            if other != item.path and other not in journal.changes:  # A hard link gets no event of its own.
                journal.touch(other)

    def _forget_history(self, items: list[Item]) -> None:
        """Once a checkpoint has nothing pending, the files that came and went in it were scaffolding."""
        journal = self.journal
        for group in {item.group for item in items if item.group}:
            writes = self._planner.writes_of(group)
            if not any(path in journal.changes for path, _ in writes):
                journal.forget_writes(
                    (path, w) for path, w in writes if not w.is_live and not (group.is_fixed and w.is_copied)
                )
        for item in items:
            if not (item.group or item.stamp or item.path in journal.changes):
                journal.writes.pop(item.path, None)
