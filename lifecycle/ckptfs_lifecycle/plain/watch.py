"""Fills the journal from inotify's events, and from scans where there were none.

Events are missed in a directory that is too new to be watched, when the kernel's queue overflows, when the
user has no watches left, and for what another machine writes. A scan finds the changes all the same, but
not their order, nor how often a file was written.
"""

import logging
import select
import time
from collections.abc import Set
from contextlib import ExitStack, suppress
from os import fsdecode, fsencode

from inotify_simple import Event, INotify, flags

from ckptfs.model import join, lineage, split
from ckptfs_lifecycle.layouts import contents, names
from ckptfs_lifecycle.plain.directory import IGNORED, Directory, Stamp
from ckptfs_lifecycle.plain.journal import Change, Journal, is_side_file
from ckptfs_lifecycle.plain.muting import UNTIMED, WANTED, Mute
from ckptfs_lifecycle.plain.path_map import PathMap
from ckptfs_lifecycle.plain.record import Record

log = logging.getLogger(__name__)
_BUSY_SECONDS = 0.01
"""The pause amid a stream of writes. The kernel merges their events meanwhile, and wakes nobody."""
_STREAM_SECONDS = 0.002
"""A file that is still written after this pause has its directory muted."""
_PAIR_MILLISECONDS = 5
"""How long the second event of a rename may follow the first."""


def _without_opens(events: list[Event]) -> list[Event]:
    """A directory goes on telling of opens after a mute, though they matter only during one."""
    return [event for event in events if not event.mask & flags.OPEN]


class Watch:
    def __init__(self, directory: Directory, journal: Journal, record: Record) -> None:
        self._directory, self._journal, self._record = directory, journal, record
        self._paths: dict[int, bytes] = {}
        self._watches = PathMap[int]()
        self._heard_at = self._scanned_at = time.monotonic()
        self._mutes: list[Mute] = []
        self._early: list[Event] = []
        """What was read as the mutes began."""
        self._written = set[bytes]()
        """The files in the last events, if those were all writes."""
        self.is_polling = False
        """Some directory cannot be watched, so only scans find its changes."""
        try:
            self._inotify: INotify | None = INotify()
        except OSError as error:
            self._inotify = None
            self._start_polling(error)

    def close(self) -> None:
        while self._mutes:
            self._mutes.pop().close()
        if self._inotify:
            self._inotify.close()
        self._inotify = None

    def _start_polling(self, error: OSError) -> None:
        if not self.is_polling:
            log.warning(
                "%s cannot be watched: %s. It is scanned instead. Raise the sysctls fs.inotify.max_user_*.",
                *(self._directory.path, error.strerror),
            )
        self.is_polling = True

    def _add(self, path: bytes) -> None:
        try:
            with self._journal.lock:
                if not self._inotify:
                    return
                number = self._inotify.add_watch(self._directory / path, WANTED | flags.DONT_FOLLOW)
                if self._watches.get(before := self._paths.get(number, path)) == number:
                    del self._watches[before]
                self._paths[number], self._watches[path] = path, number
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass
        except OSError as error:
            self._start_polling(error)

    def listen(self) -> float:
        """Wait a moment for events, and note them. Return how long to pause before the next call."""
        poller = select.poll()
        with self._journal.lock:
            if self._inotify:
                poller.register(self._inotify, select.POLLIN)
        poller.poll(100)
        with self._journal.lock:
            before = self._written
            if not self.catch_up():
                return 0
            saved = {p for p in self._written if not is_side_file(p) or names.is_temporary(fsdecode(p))}
            if saved and saved.isdisjoint(before):
                return _STREAM_SECONDS
            for path in {split(path)[0]: path for path in saved}.values():
                self._prepare_mute(path)
            if not (self._inotify and self._mutes):
                return _BUSY_SECONDS
            self._early = _without_opens(self._inotify.read(0))  # Preparing has opened files.
            for mute in self._mutes:
                mute.begin()
            self._early += self._inotify.read(0)  # These would end the next wait at once.
            if all(event.mask == flags.MODIFY for event in self._early):
                return 0
            self.catch_up()
            return _STREAM_SECONDS

    def _prepare_mute(self, path: bytes) -> None:
        """Prepare to mute the directory of a file that is being written, until the next `catch_up`."""
        top = split(path)[0]

        def may_be_written(name: str, stamp: Stamp) -> bool:
            """Whether the journal knows of its writer, or its stamp would show one."""
            if change := self._journal.changes.get(other := join(top, fsencode(name))):
                return bool(change.is_open)
            return (known := self._record.known.get(other)) is not None and known.stamp == stamp

        if not self._inotify or (number := self._watches.get(top)) is None:
            return
        with suppress(OSError), ExitStack() as undo:
            if self._directory.has_writer(path):  # Otherwise it may have no leases, which a mute needs.
                undo.callback((mute := Mute(self._inotify, number, self._directory / top)).close)
                if mute.prepare(may_be_written):
                    self._mutes.append(mute)
                    undo.pop_all()

    def _read(self) -> list[Event]:
        """End the mutes, and return the events so far as if there had been none."""
        if not self._inotify:
            return []
        mutes, self._mutes = self._mutes, []
        for mute in mutes:
            try:
                mute.end()
            except OSError as error:  # A scan watches it anew.
                self._start_polling(error)
        events, self._early = self._early + self._inotify.read(0), []
        for mute in mutes:
            mute.look(events)
            mute.close()
        if mutes:
            events += _without_opens(self._inotify.read(0))
        if (told := _without_opens(events)) and told[-1].mask & flags.MOVED_FROM:
            events += _without_opens(self._inotify.read(_PAIR_MILLISECONDS))
        for mute in mutes:
            events = mute.make_up(events)
        return _without_opens(events)

    def catch_up(self) -> bool:
        """Note all the events so far. Return whether there were some, and all were writes."""
        with self._journal.lock:
            started = time.monotonic()
            events, paths = self._read(), set[bytes]()
            arrivals = {event.cookie for event in events if event.mask & flags.MOVED_TO}
            sources: dict[int, bytes] = {}
            for number, mask, cookie, name in events:
                if mask & flags.Q_OVERFLOW:
                    self._after_overflow()
                elif mask & flags.IGNORED:
                    if (gone := self._paths.pop(number, None)) is not None and self._watches.get(
                        gone
                    ) == number:
                        del self._watches[gone]
                elif (
                    number in self._paths
                    and (path := join(self._paths[number], fsencode(name))) not in IGNORED
                ):
                    if mask & flags.MOVED_FROM and cookie in arrivals:
                        sources[cookie] = path
                    else:
                        self._note(path, mask, sources.pop(cookie, None))
                        paths.add(path)
            self._heard_at = started
            are_writes = all(event.mask & flags.MODIFY for event in events)
            if events:
                self._written = paths if are_writes else set()
            return bool(events) and are_writes

    def _note(self, path: bytes, mask: int, source: bytes | None) -> None:
        journal, is_dir = self._journal, bool(mask & flags.ISDIR)
        scanned = change.scanned if (change := journal.changes.get(path)) else None
        if change and scanned and change.is_open is False and self._directory.stamp(path) == scanned:
            if source:  # The scan has seen what this event tells, which must not count as a second write.
                journal.missing(source).is_unexplained = False
        elif mask & flags.MODIFY and not is_dir:
            journal.opened(path, is_sure=True, is_timed=not mask & UNTIMED)
        elif mask & flags.CLOSE_WRITE:
            if self._has_unheard_write(path):
                journal.mapped(path)
            journal.closed(path)
        elif mask & (flags.DELETE | flags.MOVED_FROM):
            if is_dir:
                self._lose(path)
            journal.removed(path, is_dir=is_dir)
        elif mask & flags.MOVED_TO:
            self._moved_directory(source, path) if is_dir else journal.moved_file(source, path)
        elif mask & flags.CREATE and is_dir:
            journal.made(path)
            self._note_differences(path, self._look(path), self._heard_at)
        elif mask & flags.CREATE:
            journal.opened(path, is_sure=False)
        else:
            journal.touch(path)
        if mask & (flags.CLOSE_WRITE | flags.ATTRIB | flags.MOVED_TO) and path in journal.changes:
            journal.changes[path].mtime = (stamp := self._directory.stamp(path)) and stamp.mtime

    def _has_unheard_write(self, path: bytes) -> bool:
        """Say whether a file that is being closed has changed, though no event has told of a write."""
        change, known = self._journal.changes.get(path), self._record.known.get(path)
        if change and (change.is_open is not False or change.is_in_place):
            return change.is_open is False  # Its mtime may have been read only after this write too.
        before = change.mtime if change else known and known.stamp.mtime
        return before is not None and (now := self._directory.stamp(path)) is not None and now.mtime != before

    def _lose(self, top: bytes) -> None:
        """Stop watching a directory that is gone, or has been moved out."""
        for number in self._watches.take(top, top).values():
            self._paths.pop(number, None)
            with suppress(OSError):
                assert self._inotify
                self._inotify.rm_watch(number)
        for path in self._journal.writes.under(top):
            self._journal.writes[path][-1].is_live = False

    def _moved_directory(self, source: bytes | None, path: bytes) -> None:
        journal = self._journal
        if source:
            journal.moved_directory(source, path)
            for new, number in self._watches.take(source, path).items():
                self._paths[number], self._watches[new] = new, number
        self._note_differences(path, self._look(path), None)
        journal.made(path).is_renamed = True
        if source:
            journal.touch(source, reorder=True).is_renamed = True

    def _look(self, top: bytes) -> dict[bytes, Stamp]:
        return dict(self._directory.walk(top, self._add))

    def scan(self, unseen_for: float = 0) -> None:
        """Look at the whole directory, and note the changes that no event has told of.

        `unseen_for` is how long nobody watched before the last scan, or before this object was made.
        """
        journal, started = self._journal, time.monotonic()
        with journal.lock:
            self.catch_up()
            told = {path: change.events for path, change in journal.changes.items()}
        self._directory.unreadable.clear()
        found = self._look(b"")
        with journal.lock:
            self.catch_up()  # What an event tells is worth more, so the scan leaves that out.
            news = {path for path, change in journal.changes.items() if told.get(path) != change.events}
            self._note_differences(b"", found, self._scanned_at - unseen_for, but=news - {b""})
        self._scanned_at = started

    def _is_noted(self, path: bytes, stamp: Stamp) -> bool:
        if change := self._journal.changes.get(path):
            return change.scanned in (None, stamp) or stamp.is_dir
        return (known := self._record.known.get(path)) is not None and known.stamp == stamp

    def _after_overflow(self) -> None:
        log.warning("The kernel dropped events of %s, so it is scanned.", self._directory.path)
        found = self._look(b"")
        for path in found.keys() & self._journal.changes.keys():
            self._journal.changes[path].scanned = found[path]._replace(size=-1)
        self._note_differences(b"", found, self._heard_at)

    def _note_differences(
        self, top: bytes, found: dict[bytes, Stamp], since: float | None, *, but: Set[bytes] = frozenset()
    ) -> None:
        """`since` is from when events may have been missed, or None if the files arrived all at once."""
        journal, known = self._journal, self._record.known
        unseen_for = 0 if since is None else max(1e-3, time.monotonic() - since)
        news = [(p, s) for p, s in found.items() if not self._is_noted(p, s) and but.isdisjoint(lineage(p))]
        written: list[tuple[bytes, Change]] = []
        for path, stamp in sorted(news, key=lambda pair: (min(pair[1].mtime, pair[1].ctime), pair[1].inode)):
            was = (known[each].stamp for each in self._record.names_of(stamp))
            if not stamp.is_file or any((old.size, old.mtime) == (stamp.size, stamp.mtime) for old in was):
                journal.touch(path).is_open = False
            else:
                written.append((path, change := journal.found(path, unseen_for, is_new=path not in known)))
                change.scanned = stamp
                if self._directory.has_writer(path) is False:  # Then a later event is of another write.
                    change.is_open, change.scanned = False, self._directory.stamp(path)
            journal.changes[path].mtime = stamp.mtime
        for path, change in written[:-1]:  # Of the small files, only the last can have been open at a kill.
            change.was_just_closed = contents.holds_tensors(fsdecode(split(path)[1]), found[path].size)
        for path in sorted({*known.under(top), *journal.writes.under(top)} - found.keys(), reverse=True):
            if self._directory.is_hidden(path):
                continue
            is_live = (writes := journal.writes.get(path)) and writes[-1].is_live
            if (is_live or (path in known and path not in journal.changes)) and but.isdisjoint(lineage(path)):
                journal.missing(path)
