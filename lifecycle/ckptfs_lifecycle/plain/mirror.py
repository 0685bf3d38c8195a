"""Keeps one directory and the catalog alike for as long as jobs use it, and records how those jobs end.

Nothing tells which process wrote a file. So all the commands that run at one time are one job, which ends
with the last of them, and ends well only if all of them do.
"""

import logging
import os
import time
from pathlib import Path

from ckptfs.catalog.jobs import new_id
from ckptfs.catalog.state import ERROR, UNCOPIED
from ckptfs.errors import CkptfsError
from ckptfs.model import within
from ckptfs.progress import Notify, Progress
from ckptfs.repository.evidence import Ending, Mark, Origin
from ckptfs.store.store import Store
from ckptfs_lifecycle.plain import half_copied
from ckptfs_lifecycle.plain.checkin import Checkin
from ckptfs_lifecycle.plain.checkout import Checkout
from ckptfs_lifecycle.plain.directory import Directory, hold_directory
from ckptfs_lifecycle.plain.planner import Hold, Item, Plan, Urgency
from ckptfs_lifecycle.plain.record import Record
from ckptfs_lifecycle.plain.start import sort_out

log = logging.getLogger(__name__)
_STEP_SECONDS = 0.03
_SCAN_SECONDS = 10.0
_POLL_SECONDS = 0.5
_DUTY = 20
"""Scanning takes at most one part in this many of the time."""
_PATIENCE_SECONDS = 70.0
"""How long a sync waits for changes that were to settle in a moment, and do not."""
_MAX_LISTED = 100


class Mirror:
    """All its methods but `listen` are for one thread."""

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._catalog = store, store.catalog
        self._directory = Directory(path)
        self._job: Origin | None = None
        self._uncopied: list[str] | None = None
        self._is_behind = False
        """Some of a checkpoint is not copied."""
        self._has_orphan = False
        """A command may have outlived its `run`."""
        self._open(Record(self._catalog, path), hold_directory(path, store.path))

    def _open(self, record: Record, root: int) -> None:
        self._record, self._root = record, root
        self._checkin = Checkin(self._store, self._directory, self._record, self._is_there)
        self._checkout = Checkout(self._store, self._directory, self._record, self._checkin)
        self._scan_due = 0.0

    def close(self) -> None:
        with self._checkin.journal.lock:
            self._checkin.watch.close()
        os.close(self._root)

    def listen(self) -> float:
        return self._checkin.watch.listen()

    def catch_up(self) -> None:
        self._checkin.watch.catch_up()

    def _is_there(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._root), os.stat(self._directory.path))
        except OSError:
            return False

    def _find_directory(self) -> bool:
        """If the directory has vanished nothing is deleted, and one that takes its place starts empty."""
        if self._is_there():
            return True
        if self._record.known:
            log.warning("%s has vanished. The volume keeps what it had.", self._directory.path)
            self._record.clear()
        with (journal := self._checkin.journal).lock:
            self.catch_up()
            is_cut_short = any(not writes[-1].is_copied for writes in journal.writes.values())
        if is_cut_short:  # The catalog may have half a save, which the job's good ending would confirm.
            self._record_end(Ending.FAILED)
        if (path := self._directory.path).is_dir():
            record, root = Record(self._catalog, path), hold_directory(path, self._store.path)
            self.close()
            self._open(record, root)
            self.begin()
        return self._is_there()

    def start(self, tell: Notify) -> None:
        """Take in what the directory has that is newer than the volume, and set aside what is in doubt."""
        crashed, found = not self._record.is_closed, sort_out(self._store, self._directory, self._record)
        cause = "the volume has something else, and this store cannot tell that they are newer and whole"
        self._checkout.set_aside(found.in_doubt, tell, cause)
        self._checkout.found = set() if crashed else found.newer
        if crashed:
            self._scan_after_death(is_job_alive=False)
        else:
            self._scan()
        self._record.note_session()
        if found.newer:
            self._origin(0 if crashed else Mark.COPIED.value)
        try:
            self._settle(Urgency(True, time.monotonic(), ended_well=True, was_killed=crashed))
        finally:
            self._record_end(Ending.LOST if crashed else Ending.IMPORTED)
        self._record.note_start()

    def resume(self) -> None:
        """Go on beside a living job, after the last watcher died. Nothing may be moved."""
        self.begin()
        self._scan_after_death(is_job_alive=True)

    def _scan_after_death(self, *, is_job_alive: bool) -> None:
        again = half_copied.mark_changed(
            self._store, self._directory, self._record, is_job_alive=is_job_alive
        )
        self._scan(unseen_for=_SCAN_SECONDS * is_job_alive)
        with (journal := self._checkin.journal).lock:
            for path in again & journal.changes.keys():
                if not journal.changes[path].is_written:  # The dead watcher saw it closed by the living job.
                    journal.changes[path].was_just_closed = False

    def begin(self) -> None:
        """Record that a job may write from now on, so that after a crash what is not copied is in doubt."""
        self._record.note_session(closed=False)

    def _origin(self, marks: int = 0) -> Origin:
        if self._job is None:
            job = Origin(new_id(), 1, marks)
            self._catalog.jobs.record(job.job, Ending.RUNNING, is_new=True)
            self._job = job
        return self._job

    def _record_end(self, ending: Ending) -> None:
        if self._job:
            self._catalog.jobs.record(self._job.job, ending)
        self._job = None
        journal = self._checkin.journal
        with journal.lock:  # The next job begins with a new save.
            for path in journal.writes.keys() - journal.changes.keys():
                del journal.writes[path]

    def _scan(self, unseen_for: float = 0) -> None:
        started = time.monotonic()
        self._checkin.watch.scan(unseen_for)
        pause = _POLL_SECONDS if self._checkin.watch.is_polling else _SCAN_SECONDS
        self._scan_due = time.monotonic() + max(pause, _DUTY * (time.monotonic() - started))

    def step(self) -> float:
        """Take in what is due, and return how long to pause."""
        self.catch_up()
        if not self._find_directory():
            return _POLL_SECONDS
        if time.monotonic() > self._scan_due:
            self._scan()
        started = time.monotonic()
        plan = self._take(Urgency())
        return _STEP_SECONDS if plan.items else max(_STEP_SECONDS, 5 * (time.monotonic() - started))

    def _take(self, urgency: Urgency) -> Plan:
        self._is_behind = True
        plan = self._checkin.step(urgency, self._origin)
        left = [*plan.items, *(item for item, hold in plan.held if hold is not Hold.ALONE)]
        self._is_behind = any(item.group and item.stamp and not item.is_side for item in left)
        waiting = (item for item, hold in plan.held if item.is_open or hold in (Hold.OPEN, Hold.LONG))
        paths = sorted(os.fsdecode(item.path) for item in waiting if item.stamp and item.stamp.is_file)
        if paths[:_MAX_LISTED] != self._uncopied:
            self._catalog.set(UNCOPIED, paths[:_MAX_LISTED] or None)
            self._uncopied = paths[:_MAX_LISTED]
        if (failure := self._failure()) and not self._catalog.get(ERROR):
            self._catalog.set(ERROR, failure)
        return plan

    def _failure(self) -> str | None:
        failed = [message for message, _ in self._checkin.failures.values()]
        return next(iter([*failed, *self._directory.unreadable.values()]), None)

    def _settle(self, urgency: Urgency) -> Plan:
        """Take in all that has happened so far, and return the last plan, with what had to be left."""
        if not self._find_directory():
            return Plan()
        self._scan()
        journal, checkin = self._checkin.journal, self._checkin
        checkin.failures.clear()
        with journal.lock:
            last = max((change.order for change in journal.changes.values()), default=0)
        logs, moved_at = set[bytes](), time.monotonic()
        while True:
            left = len(journal.changes)
            plan = self._take(urgency)
            due = {item.path for item in plan.items if item.order <= last} - logs
            logs |= {item.path for item in plan.items if item.may_grow and item.stamp}
            is_soon = any(hold is Hold.SOON and item.order <= last for item, hold in plan.held)
            moved_at = time.monotonic() if len(journal.changes) < left else moved_at
            if not (due or is_soon or plan.to_retract):
                return plan
            if time.monotonic() - moved_at > _PATIENCE_SECONDS:
                raise CkptfsError(f"{self._directory.path} keeps changing, so not all of it could be copied.")
            if len(journal.changes) >= left:
                time.sleep(_STEP_SECONDS)

    def settle(self) -> dict[bytes, bytes]:
        """Take in every file that has been closed so far, or raise.

        Return, for each run in which a checkpoint's file is being written, one such file.
        """
        plan = self._settle(Urgency(hurry=True))
        if failure := self._failure():
            raise CkptfsError(f"{failure} Mend that, and try again.")
        if not self._is_there() and os.fstat(self._root).st_nlink:
            raise CkptfsError(
                f"{self._directory.path} has been moved, so what is saved in it is no longer copied. "
                "Move it back."
            )
        opened = (item for item, hold in plan.held if item.is_open and hold is not Hold.ALONE)
        return {item.group.run: item.path for item in opened if item.group and not item.is_side}

    def end(self, tell: Notify, *, well: bool, killed: bool, at: float, is_orphan: bool = False) -> None:
        """Take in what a job has left, and record its ending.

        Unless the job `is_orphan`, and so may live on, nothing in doubt stays behind.
        """
        self._has_orphan |= is_orphan
        is_whole = False  # Otherwise the catalog may lack the end of its last save.
        try:
            plan = self._settle(urgency := Urgency(True, at, ended_well=well, was_killed=killed))
            if not (well or is_orphan) and (held := self._given_up(plan)):
                self._set_aside(held, tell)
                self._settle(urgency)
            is_whole = not self._is_behind
        finally:
            self._record_end(Ending.WELL if well and is_whole else Ending.FAILED)

    def abandon(self, tell: Notify, top: bytes) -> None:
        """Take the user's word that a job is over, and set aside what may be a mix of its saves at `top`."""
        if held := self._given_up(self._settle(Urgency(hurry=True)), top):
            last = max(item.change.at for item in held)
            time.sleep(max(0, last + self._store.settings.settle_time - time.monotonic()))
            held = self._given_up(self._settle(Urgency(hurry=True)), top)
            if all(item.change.at <= last for item in held):
                self._set_aside(held, tell)

    def _given_up(self, plan: Plan, top: bytes = b"") -> list[Item]:
        """Return what waits for a save to be finished, unless something else may be the cause."""
        held = [item for item, hold in plan.held if hold is Hold.LONG and within(item.path, top)]
        return [] if self._checkin.failures or any(item.is_open for item in held) else held

    def _set_aside(self, items: list[Item], tell: Notify) -> None:
        cause = "the job destroyed a save before it was copied, so they may not be of one save"
        self._checkout.set_aside({item.path for item in items}, tell, cause)

    def follow(self, tell: Notify, progress: Progress | None, *, fetch: bool) -> bool:
        if not self._find_directory():
            return False
        self._settle(Urgency(hurry=fetch))
        return self._checkout.follow(tell, progress, fetch=fetch)

    def finish(self) -> None:
        """Record that the directory is left in order, if all of each save is copied."""
        if self._is_there() and not (self._is_behind or self._has_orphan):
            self._record.note_session(closed=True)
        self._catalog.set(UNCOPIED, None)
