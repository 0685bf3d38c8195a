"""The changes to the directory that the catalog does not have yet, in the order in which they happened."""

import itertools
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptfs.model import split
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.plain.directory import Stamp
from ckptfs_lifecycle.plain.path_map import PathMap
from ckptfs_lifecycle.plain.rounds import Write, Written


@dataclass
class Change:
    """That a path must be looked at. What is there then counts, whatever the events said."""

    order: int
    """Of a file that is open, when it was opened. Otherwise when it was last closed, named or removed."""
    at: float
    """The monotonic time of its last event."""
    began: float = field(default_factory=lambda: time.time())
    events: int = 0
    is_open: bool | None = False
    """None if no event has told."""
    is_written: bool = False
    is_in_place: bool = False
    """It was seen to be written over its old bytes."""
    mtime: int | None = None
    """As it was after the last event that was not a write."""
    full_at: int | None = None
    """Its mtime when it was first seen open, changed, and as large as before."""
    was_just_closed: bool = False
    """Its last event was a close, which a killed process causes too."""
    is_renamed: bool = False
    """A directory came here, or went from here, in one piece."""
    removed: int = 0
    """The order at which a directory of this name was removed."""
    is_unexplained: bool = False
    """It was deleted before it was copied."""
    scanned: Stamp | None = None
    """How it looked to the scan that found it, unless an event has come since."""


def is_side_file(path: bytes) -> bool:
    """Whether no save depends on the file, as with a log or a temporary file."""
    return contents.is_extra(os.fsdecode(split(path)[1]))


class Journal:
    """Whoever uses it holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.changes = PathMap[Change]()
        self.writes = PathMap[list[Write]]()
        self.moves: list[tuple[bytes, bytes]] = []
        """The directories that were renamed."""
        self.last_act = 0
        """The order of the last event that only a living job causes. Logs do not count."""
        self.last_made = 0
        """The same, without removals."""
        self.wrote_at = 0.0
        self.removed_at = 0.0
        self._orders = itertools.count(1)

    def touch(self, path: bytes, *, reorder: bool = False) -> Change:
        now = time.monotonic()
        if (change := self.changes.get(path)) is None:
            change = self.changes[path] = Change(next(self._orders), now)
        elif reorder:
            change.order = next(self._orders)
        change.at, change.events, change.scanned = now, change.events + 1, None
        return change

    def made(self, path: bytes) -> Change:
        """Note a new name."""
        change = self.touch(path, reorder=True)
        change.was_just_closed = change.is_unexplained = change.is_renamed = False
        if not is_side_file(path):
            self.last_act = self.last_made = change.order
        return change

    def opened(self, path: bytes, *, is_sure: bool, is_timed: bool = True) -> None:
        """Note a write to a file, or with less certainty its creation, which may be that of a link.

        Unless it `is_timed`, it may precede the last close, and so does not show that the job lived on.
        """
        last_act = self.last_act
        if (change := self.changes.get(path)) and change.is_open is not False:
            self.touch(path)
            if not is_side_file(path):
                self.last_act = next(self._orders)
        else:
            change = self.made(path)
            change.is_open, change.is_written, change.is_in_place, change.full_at = None, True, False, None
            self._add_write(path, change.order)
        change.is_open = change.is_open or is_sure or None
        self.last_act = self.last_act if is_timed else last_act
        if contents.may_be_state(os.fsdecode(split(path)[1])):
            self.wrote_at = change.at

    def mapped(self, path: bytes) -> None:
        """Note writes through a mapping. They cause no event, so only the file's close tells of them."""
        change, writes = self.touch(path), self.writes.get(path)
        was_just_sized = writes and writes[-1].order == self.last_made and not writes[-1].is_copied
        if not was_just_sized or change.is_in_place:
            self.opened(path, is_sure=True, is_timed=False)
            change.is_in_place = True

    def closed(self, path: bytes) -> None:
        change = self.touch(path, reorder=True)
        change.is_open, change.was_just_closed = False, True
        if (writes := self.writes.get(path)) and not writes[-1].is_copied:
            writes[-1].ended = change.at

    def found(self, path: bytes, unseen_for: float, *, is_new: bool) -> Change:
        """Note a file with new content that no event has told of."""
        change = self.touch(path, reorder=True)
        change.is_open, change.was_just_closed = None, True
        self.last_made = max(self.last_made, change.order * (not is_side_file(path)))
        if (writes := self.writes.get(path)) and writes[-1].is_live and not writes[-1].is_copied:
            is_new = writes[-1].is_new
            self.forget_writes([(path, writes[-1])])  # It may only have grown.
        self._add_write(path, change.order, unseen_for, is_new=is_new)
        return change

    def missing(self, path: bytes) -> Change:
        change = self.touch(path, reorder=True)
        change.is_open = change.was_just_closed = False
        if writes := self.writes.get(path):
            change.is_unexplained = writes[-1].is_live and not writes[-1].is_copied
            writes[-1].is_live = False
        self.removed_at = change.at if not is_side_file(path) else self.removed_at
        return change

    def removed(self, path: bytes, *, is_dir: bool) -> None:
        self.last_act = (change := self.missing(path)).order
        change.removed = change.order if is_dir else change.removed

    def moved_file(self, path: bytes | None, to: bytes) -> None:
        """`path` is None if the file came from outside."""
        before = self.changes.get(path) if path else None
        change = self.made(to)
        change.is_open, change.is_written = (
            before.is_open if before else False,
            bool(before and before.is_written),
        )
        change.began = before.began if before else change.began
        change.is_in_place = bool(before and before.is_in_place)
        self._add_write(to, change.order)
        if path:
            if drafts.is_draft_of(path, to):
                self.writes.pop(path, None)
            elif writes := self.writes.get(path):
                writes[-1].is_live = False
            left = self.touch(path, reorder=True)
            left.is_open, left.was_just_closed, left.is_renamed = False, False, True

    def moved_directory(self, path: bytes, to: bytes) -> None:
        """Carry along what is pending in it. The caller then scans both places."""
        self.moves.append((path, to))
        carried = self.changes.take(path, to)
        first = min((change.order for change in carried.values()), default=self.last_act)
        for old in map(self.changes.__getitem__, self.changes.under(to)):  # Its removal must not take those.
            old.removed = min(old.removed, first)
        for new, change in carried.items():
            if there := self.changes.get(new):
                change.events, change.removed = max(change.events, there.events) + 1, there.removed
            self.changes[new] = change
        for new, writes in self.writes.take(path, to).items():
            self._supersede(new)
            for write in writes:
                write.unseen_for = 0  # Whoever renames a save has finished it.
            self.writes[new] = self.writes.get(new, []) + writes

    def _add_write(self, path: bytes, order: int, unseen_for: float = 0, *, is_new: bool = False) -> None:
        name = os.fsdecode(split(path)[1])
        if not (contents.is_extra(name) or drafts.is_lock(name)):
            self._supersede(path)
            now = time.monotonic()
            write = Write(order, contents.may_be_state(name), now, now, unseen_for, is_new)
            (writes := self.writes.setdefault(path, [])).append(write)
            if writes[0].is_stream and not write.is_state:
                self.note_stream(path)

    def note_stream(self, path: bytes) -> None:
        """Note that a file's writes tell nothing of the saves, so only the last is kept."""
        del (writes := self.writes[path])[:-1]
        writes[0].is_stream = True

    def _supersede(self, path: bytes) -> None:
        if writes := self.writes.get(path):
            writes[-1].is_live, writes[-1].is_overwritten = False, True

    def writes_to(self, paths: Iterable[bytes]) -> list[Written]:
        return sorted(
            ((path, w) for path in paths for w in self.writes[path]), key=lambda pair: pair[1].order
        )

    def forget_writes(self, writes: Iterable[Written]) -> None:
        for path, write in writes:
            if write in (left := self.writes.get(path, [])):
                left.remove(write)
                if not left:
                    del self.writes[path]

    def forget(self, path: bytes) -> None:
        self.changes.pop(path, None)
        self.writes.pop(path, None)
