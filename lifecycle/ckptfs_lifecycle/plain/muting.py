"""Spares a stream of writes the cost of inotify, and then makes up the events that it did not cause.

Each write() in a watched directory makes an event, which slows it even if the kernel then merges the event.
One file cannot be left out of a watch. So for a moment the whole directory is asked for opens in place of
writes. Stamps then show which files were written, and opens and closes show how often and in what order.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from inotify_simple import Event, INotify, flags

from ckptfs.linux.leases import has_writer
from ckptfs_lifecycle.plain.directory import TICK_SECONDS, Stamp

_ALWAYS = flags.ATTRIB | flags.CLOSE_WRITE | flags.CREATE | flags.DELETE
_ALWAYS |= flags.MOVED_FROM | flags.MOVED_TO | flags.ONLYDIR | flags.EXCL_UNLINK
WANTED = _ALWAYS | flags.MODIFY | flags.MASK_ADD
"""It adds to a watch's mask, since the kernel drops an event that comes just as one is replaced."""
UNTIMED = 1 << 32
"""Marks a made-up write that may have come before the events that precede it."""
_MAX_NAMES = 256


class Mute:
    """One directory's time without events for writes. It is held open, since it may be renamed meanwhile."""

    def __init__(self, inotify: INotify, watch: int, path: bytes) -> None:
        self._inotify, self._watch = inotify, watch
        self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        self._path = f"/proc/self/fd/{self._fd}"
        self._before: dict[str, Stamp] = {}
        self._after: dict[str, Stamp] = {}
        self._settled = set[str]()
        """The files that are old enough for any write to change their stamps."""
        self._reopened = set[str]()

    def close(self) -> None:
        os.close(self._fd)

    def prepare(self, may_be_written: Callable[[str, Stamp], bool]) -> bool:
        """Say whether it may begin. It may not if a file has a writer, unless that file `may_be_written`.

        Such a writer may be in the middle of its only write(), which has already changed the stamp.
        """
        with os.scandir(self._path) as entries:
            names = [entry.name for entry in islice(entries, _MAX_NAMES + 1)]
        if len(names) > _MAX_NAMES or self._inotify.add_watch(self._path, WANTED) != self._watch:
            return False
        old = (time.time() - TICK_SECONDS) * 1e9
        self._before = dict(self._stamps(names))
        self._settled = {name for name, stamp in self._before.items() if stamp.ctime < old}
        return all(
            may_be_written(name, was) or not self._has_writer(name) for name, was in self._before.items()
        )

    def begin(self) -> None:
        with suppress(OSError):
            self._inotify.add_watch(self._path, _ALWAYS | flags.OPEN)

    def end(self) -> None:
        self._inotify.add_watch(self._path, WANTED)

    def look(self, events: list[Event]) -> None:
        """See how the files are, given the events up to the end. Those that follow must then be read too."""
        self._after = dict(self._stamps(list(self._before)))
        opened = {event.name for event in events if event.wd == self._watch and event.mask == flags.OPEN}
        self._reopened = {name for name in opened if self._has_writer(name)}

    def make_up(self, events: list[Event]) -> list[Event]:
        """Return the events with the writes that they lack. In doubt, opening to write counts as one."""
        opens: dict[str, int] = {}
        writing, told = set[str](), set[str]()
        missing: list[tuple[int, str, int]] = []
        for at, (number, mask, _, name) in enumerate(events):
            if number != self._watch:
                continue
            if mask == flags.OPEN:
                opens[name] = (
                    at  # The last is taken for the writer's, since a write placed early may hide a mix.
                )
            elif mask == flags.MODIFY:
                writing.add(name)
            elif mask == flags.CLOSE_WRITE:
                opened = opens.pop(name, None)
                if name not in writing and self._may_have_changed(name):
                    missing.append((at, name, UNTIMED) if opened is None else (opened, name, 0))
                writing.discard(name)
            if mask not in (flags.OPEN, flags.ATTRIB):
                told.add(name)
        for name in self._reopened & opens.keys():
            if self._may_have_changed(name):
                missing.append((opens[name], name, 0))
        touched = {event.name for event in events if event.wd == self._watch and event.mask == flags.ATTRIB}
        for name, now in self._after.items():
            was = self._before[name]
            is_changed = now.size != was.size or (now.mtime != was.mtime and name not in touched)
            if is_changed and now.inode == was.inode and (name not in told or (was.size and not now.size)):
                missing.append((len(events), name, UNTIMED))
        events = events.copy()
        for at, name, mark in sorted(missing, reverse=True):
            events.insert(at, Event(self._watch, flags.MODIFY | mark, 0, name))
        return events

    def _may_have_changed(self, name: str) -> bool:
        return name not in self._settled or self._before[name] != self._after.get(name)

    def _has_writer(self, name: str) -> bool:
        """In doubt, it has."""
        with suppress(OSError):
            return has_writer(os.fsencode(f"{self._path}/{name}")) is not False
        return True

    def _stamps(self, names: list[str]) -> Iterator[tuple[str, Stamp]]:
        for name in names:
            with suppress(OSError):
                if stat.S_ISREG((found := os.lstat(name, dir_fd=self._fd)).st_mode):
                    yield name, Stamp.of(found)
