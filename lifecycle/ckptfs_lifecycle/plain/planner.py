"""Decide which of the journal's changes may enter the catalog now.

They enter in the order in which they happened, so that a marker, a pointer or a deletion is never ahead of
the files that came before it. A change that must wait holds up the later ones of its run.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ckptfs.formats import is_complete
from ckptfs.linux.sparse import ends_in_hole
from ckptfs.model import lineage, split
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.checkpoints.guard import MAX_COMPANION
from ckptfs_lifecycle.layouts import Found, Layouts, contents, names
from ckptfs_lifecycle.plain import rounds
from ckptfs_lifecycle.plain.directory import TICK_SECONDS, Directory, Stamp
from ckptfs_lifecycle.plain.journal import Change, Journal
from ckptfs_lifecycle.plain.record import Record
from ckptfs_lifecycle.plain.rounds import Write, Written

QUIET_SECONDS = 0.25
"""Large copies wait until the job has not written for this long, so that they do not slow its save."""
_LARGE_BYTES = 4 << 20
_MAX_DELAY_SECONDS = 30.0
_DEATH_SECONDS = 0.5
"""How long before a job's end its death may have closed a file."""
_LINGER_SECONDS = 2.0
"""How long a temporary file is given to be renamed, and a job's last processes to close their files."""


class Urgency(NamedTuple):
    hurry: bool = False
    """Somebody is waiting."""
    ended_at: float | None = None
    """When the job ended."""
    ended_well: bool = False
    was_killed: bool = False


class Hold(Enum):
    SOON = auto()
    """It will pass in a moment."""
    OPEN = auto()
    LONG = auto()
    """Other checkpoints do not wait for it."""
    ALONE = auto()
    """Nothing waits for it."""


class Group(NamedTuple):
    """A checkpoint's directory, or the loose files that can be one save."""

    run: bytes
    key: Hashable
    is_fixed: bool

    @classmethod
    def of(cls, found: Found, *, is_loose: bool) -> "Group":
        name = found.path.rpartition("/")[2]
        key = _family(name) if is_loose else os.fsencode(found.path)
        return cls(os.fsencode(found.run), key, "*" not in found.series)


@lru_cache(1 << 14)
def _family(name: str) -> Hashable:
    return names.family(name).key, names.parse(name).step


@dataclass
class Item:
    """A change, with what was there when it was planned."""

    path: bytes
    change: Change
    stamp: Stamp | None
    group: Group | None
    is_side: bool
    write: Write | None = None
    is_removal: bool = False
    """It stands for the removal of a directory that has been made again."""
    is_open: bool = False
    left_open: bool = False
    backlog: int = 0
    """The bytes of its checkpoint's closed files that are yet to be copied."""

    @property
    def order(self) -> int:
        return self.change.removed if self.is_removal else self.change.order

    @property
    def may_grow(self) -> bool:
        """Whether it is a log, whose start is worth having even if more is added while that is copied."""
        return not names.is_temporary(os.fsdecode(self.path)) and (
            self.is_side or (self.is_open and not self.group)
        )


def in_one_piece(items: Iterable[Item]) -> set[Group]:
    """Return the checkpoints that got their names by a rename, and so must enter all at once."""
    return {item.group for item in items if item.group and item.change.is_renamed and item.stamp}


@dataclass
class Plan:
    items: list[Item] = field(default_factory=list)
    held: list[tuple[Item, Hold]] = field(default_factory=list)
    to_retract: list[list[Written]] = field(default_factory=list)


class Blocks:
    """The changes that were held so far, and which later ones they hold up."""

    def __init__(self) -> None:
        self._groups: dict[Group, Hold] = {}
        self._runs: dict[bytes, Hold] = {}
        self._above: dict[bytes, Hold] = {}
        self._removals: dict[bytes, Hold] = {}

    def add(self, item: Item, hold: Hold) -> None:
        if item.is_removal:
            self._removals[item.path] = hold
        if hold is Hold.ALONE or item.is_side:
            return
        run = item.group.run if item.group else split(item.path)[0]
        if item.group:
            self._groups.setdefault(item.group, hold)
        if self._runs.get(run, Hold.LONG) is Hold.LONG:
            self._runs[run] = hold
        for above in (b"", *lineage(run)):
            self._above.setdefault(above, hold)

    def on(self, item: Item) -> Hold | None:
        paths = [b"", *lineage(item.path)]
        own = item.group and self._groups.get(item.group)
        if hold := own or next((self._removals[p] for p in paths if p in self._removals), None):
            return hold
        if item.stamp and item.group:
            hold = self._runs.get(item.group.run)
            return None if hold is Hold.LONG else hold
        if item.is_side and item.stamp:
            return None
        if item.stamp is None and (hold := self._above.get(item.path)):
            return hold
        return self._above.get(item.group.run if item.group else split(item.path)[0])


class Planner:
    def __init__(self, store: Store, directory: Directory, journal: Journal, record: Record) -> None:
        self._store, self._directory, self._journal, self._record = store, directory, journal, record
        self._is_outrun = False
        """The job has destroyed a save before it was copied, so copying no longer waits for quiet."""
        self._proves_whole = lru_cache(1024)(self._read_proof)

    def plan(self, urgency: Urgency, failed: Mapping[bytes, object]) -> Plan:
        """The caller holds the journal's lock. The `failed` paths are not to be tried just now."""
        plan, blocks = Plan(), Blocks()
        items = sorted(self._items(), key=lambda item: (item.order, not item.is_removal))
        groups = defaultdict[Group, list[Item]](list)
        for item in items:
            if item.group:
                groups[item.group].append(item)
            else:
                self._journal.forget_writes(
                    (item.path, w) for w in self._journal.writes.get(item.path, [])[:-8]
                )
        for alike in groups.values():
            backlog = sum(i.stamp.size for i in alike if i.stamp and i.stamp.is_file and not i.change.is_open)
            for item in alike:
                item.backlog = backlog
        whole = {group: self._hold_of_group(group, own, urgency, plan) for group, own in groups.items()}
        holds = [Hold.LONG if item.path in failed else self._hold_of_item(item, urgency) for item in items]
        renamed = in_one_piece(items)
        for item, hold in zip(items, holds, strict=True):
            if hold and item.group and item.group in renamed and not item.is_side:
                whole[item.group] = whole[item.group] or hold
        for item, own in zip(items, holds, strict=True):
            if hold := (item.group and whole[item.group]) or blocks.on(item) or own:
                blocks.add(item, hold)
                plan.held.append((item, hold))
            else:
                plan.items.append(item)
        return plan

    def _items(self) -> Iterator[Item]:
        journal, known = self._journal, self._record.known
        locate = self._directory.locator(
            Layouts(self._store.settings.layouts), lambda at: known.beside(at) + journal.changes.beside(at)
        )
        for path, change in journal.changes.items():
            stamp = self._directory.stamp(path)
            was = stamp or (known[path].stamp if path in known else None)
            is_dir = was.is_dir if was else bool(change.removed)
            is_link = bool(was and not (was.is_dir or was.is_file))
            found = locate(split(path)[0], True) if is_link else locate(path, is_dir)
            text = os.fsdecode(path)
            group = found and Group.of(found, is_loose=found.path == text and not is_dir)
            name = text.removeprefix(f"{found.path}/") if found and found.path != text else split(path)[1]
            is_side = not (is_dir or (found and found.path == text)) and contents.is_extra(os.fsdecode(name))
            writes = journal.writes.get(path)
            yield Item(path, replace(change), stamp, group, is_side, writes[-1] if writes else None)
            if change.removed and stamp:
                yield Item(path, replace(change), None, group, False, is_removal=True)

    def writes_of(self, group: Group) -> list[Written]:
        journal = self._journal
        if isinstance(group.key, bytes):
            skip = len(group.key) + 1
            paths = [
                p for p in journal.writes.under(group.key) if not contents.is_extra(os.fsdecode(p[skip:]))
            ]
        else:
            beside = ((path, os.fsdecode(split(path)[1])) for path in journal.writes.beside(group.run))
            paths = [p for p, name in beside if _family(name) == group.key and names.is_checkpoint_file(name)]
        return [(path, write) for path, write in journal.writes_to(paths) if not write.is_stream]

    def _hold_of_group(self, group: Group, items: list[Item], urgency: Urgency, plan: Plan) -> Hold | None:
        """Hold a checkpoint that may have files of two saves, or that may be half deleted."""
        writes = self.writes_of(group)
        for path in (logs := rounds.logs_among(writes, self._store.settings.settle_time)):
            self._journal.note_stream(path)
        writes = [(path, write) for path, write in writes if path not in logs]
        counted = [item for item in items if not (item.is_side or (item.write and item.write.is_stream))]
        review = rounds.review(writes, is_fixed=group.is_fixed)
        plan.to_retract += review.to_retract
        self._journal.forget_writes(review.done)
        self._is_outrun |= review.may_be_mixed or any(
            w.is_state and w.is_overwritten and not w.is_copied for _, w in writes if group.is_fixed
        )
        self._is_outrun |= bool(writes) and not any(w.is_live or w.is_copied for _, w in writes)
        files = [item for item in counted if not (item.stamp and item.stamp.is_dir)]
        is_shrinking = bool(files) and files[-1].change.is_unexplained and any(item.stamp for item in files)
        if not (review.may_be_mixed or review.wait or is_shrinking):
            return None
        if not urgency.ended_well:
            quiet = (urgency.ended_at or time.monotonic()) - max((i.change.at for i in counted), default=0)
            if any(item.change.is_open for item in counted):
                quiet = 0
            if review.may_be_mixed and not rounds.repeats_itself(writes, quiet):
                return Hold.LONG
            if quiet < max(review.wait, rounds.MIN_PAUSE):
                return Hold.SOON if urgency.ended_at is None else Hold.LONG
        if review.may_be_mixed or review.wait:  # From here on, its files count as one save.
            plan.to_retract += filter(None, [rounds.outgrown(writes)])
            self._journal.forget_writes(pair for pair in writes if not pair[1].is_live)
            for _, write in writes:
                write.unseen_for = 0
        return None

    def _hold_of_item(self, item: Item, urgency: Urgency) -> Hold | None:
        if item.stamp is None:
            return self._hold_of_removal(item, urgency)
        known = self._record.known.get(item.path)
        if not item.stamp.is_file:
            return None
        has_writer = self._directory.has_writer(item.path)  # One writer's close says nothing of another's.
        is_recent = urgency.ended_at is None and time.monotonic() - item.change.at < _LINGER_SECONDS
        if has_writer is None and item.change.is_open is None and is_recent:
            return Hold.SOON  # Only its next write would show that it is open.
        item.is_open = bool(item.change.is_open if has_writer is None else has_writer)
        if item.is_open and known and known.stamp == item.stamp:
            return Hold.ALONE
        if item.is_side or not item.group:
            return self._hold_of_other_file(item, item.stamp, known and known.stamp, urgency)
        if item.is_open and known:
            self._look_for_overwrite(item.path, item.stamp, known.stamp)
        return self._hold_of_open_file(item, item.stamp, urgency) or self._hold_of_copy(
            item, item.stamp, urgency
        )

    def _look_for_overwrite(self, path: bytes, now: Stamp, was: Stamp) -> None:
        """No event tells whether a file was emptied first. It was not if it changes and stays full."""
        is_full = (now.inode, now.size) == (was.inode, was.size) and now.mtime != was.mtime
        if is_full and not ends_in_hole(self._directory.path / os.fsdecode(path), now.size):
            change = self._journal.changes[path]
            change.full_at = change.full_at or now.mtime
            change.is_in_place |= change.full_at != now.mtime

    def _hold_of_removal(self, item: Item, urgency: Urgency) -> Hold | None:
        """Deletions wait until it is clear that they are not the start of the whole directory's."""
        journal, now = self._journal, time.monotonic()
        if self._directory.is_hidden(item.path):
            return Hold.ALONE
        if item.change.is_renamed or not self._record.known.under(item.path):
            return None
        calm = now - max(journal.removed_at, item.change.at * (not item.is_removal))
        is_cut_short = urgency.ended_at and not urgency.ended_well  # A scheduler may be wiping the node.
        needed = _LINGER_SECONDS if is_cut_short and journal.last_made < item.order else QUIET_SECONDS
        if calm < needed and now - item.change.at < _MAX_DELAY_SECONDS:
            return Hold.SOON
        is_sure = urgency.hurry or journal.last_made > item.order or calm > self._store.settings.settle_time
        return None if is_sure else Hold.SOON

    def _hold_of_open_file(self, item: Item, stamp: Stamp, urgency: Urgency) -> Hold | None:
        """A forked child keeps a file open that its writer has closed. Only its format can show that."""
        if not item.is_open:
            return None
        now, settle = time.monotonic(), self._store.settings.settle_time
        if urgency.ended_at and now - urgency.ended_at < _LINGER_SECONDS:
            return Hold.SOON
        idle = min(now - item.change.at, abs(time.time() - stamp.ctime / 1e9))  # A mapping causes no events.
        if idle > (_LINGER_SECONDS if urgency.hurry else settle) and self._proves_whole(item.path, stamp):
            item.left_open = True
            return None
        return self._hold_of_stream(item) or (
            Hold.LONG if idle > self._store.settings.capture_interval else Hold.OPEN
        )

    def _hold_of_stream(self, item: Item) -> Hold | None:
        """A file that stays open beside the saves, as a log or a lock does, must not hold them up."""
        assert item.group is not None
        journal, settings, write = self._journal, self._store.settings, item.write
        name = os.fsdecode(split(item.path)[1])
        age = time.monotonic() - write.began if write else time.time() - item.change.began
        if drafts.is_lock(name) or not contents.may_be_state(name):
            is_stream = age > settings.settle_time
        elif write and not write.is_stream and age > settings.capture_interval:
            others = journal.writes_to(journal.writes.under(item.group.run))
            is_stream = rounds.outlasts_a_pause(write, others, settings.settle_time)
            if is_stream and not item.group.is_fixed:
                return Hold.LONG  # It may be the slow end of that step's save.
        else:
            is_stream = bool(write and write.is_stream)
        if write and is_stream:
            journal.note_stream(item.path)
        return Hold.ALONE if is_stream else None

    def _read_proof(self, path: bytes, stamp: Stamp) -> bool:
        try:
            with self._directory.opened(path) as fd:
                return is_complete(os.fsdecode(path), lambda at, size: os.pread(fd, size, at), stamp.size)
        except OSError:
            return False

    def _hold_of_other_file(
        self, item: Item, stamp: Stamp, was: Stamp | None, urgency: Urgency
    ) -> Hold | None:
        """A log is copied once in a while, and at a sync. So is any file that stays open."""
        interval, name = self._store.settings.capture_interval, os.fsdecode(split(item.path)[1])
        age = time.time() - item.change.began
        if names.is_temporary(name):
            if item.is_open or (age < _LINGER_SECONDS and not urgency.hurry):
                return Hold.ALONE
        elif item.is_open:
            # Half of a new content must not take the place of the whole old one.
            replaces = was and was.size and (stamp.size < was.size or not contents.is_extra(name))
            is_due = age > interval and (not was or abs(time.time() - was.mtime / 1e9) > interval)
            if not (is_due or (urgency.hurry and not (replaces and age < interval))):
                return (
                    Hold.OPEN
                    if name.lower().endswith(names.STATE_SUFFIXES) and age < interval
                    else Hold.ALONE
                )
            item.left_open = True
        elif was and was.inode == stamp.inode and stamp.size > was.size and not urgency.hurry:
            is_log = item.is_side or was.size > MAX_COMPANION
            if is_log and abs(time.time() - was.mtime / 1e9) < interval:
                return Hold.ALONE
        return None if item.may_grow else self._hold_of_copy(item, stamp, urgency)

    def _hold_of_copy(self, item: Item, stamp: Stamp, urgency: Urgency) -> Hold | None:
        journal, change, now = self._journal, item.change, time.monotonic()
        if abs(time.time() - stamp.ctime / 1e9) < TICK_SECONDS:
            return Hold.SOON
        if change.was_just_closed and change.order > journal.last_act:
            if urgency.ended_at is None and now - change.at < _DEATH_SECONDS:
                return Hold.SOON
            item.left_open |= (
                urgency.was_killed and (urgency.ended_at or math.inf) - change.at < _DEATH_SECONDS
            )
        is_saving = now - journal.wrote_at < QUIET_SECONDS and now - change.at < _MAX_DELAY_SECONDS
        is_large = max(stamp.size, item.backlog) > _LARGE_BYTES
        gives_way = is_large and is_saving and not (urgency.hurry or self._is_outrun)
        return Hold.SOON if gives_way else None
