"""Tracks the files that could not be sealed at their RELEASE, and finds those that now can be.

No FUSE request reports the end of a mapping, and testing every pending file before every call would cost the
square of their number. But inotify reports a close of the hot file, before munmap() returns.
"""

import ctypes
import itertools
import os
import weakref
from contextlib import suppress
from struct import Struct

from ckptfs.store import seal
from ckptfs.store.hot_files import HotFiles

_EVENT = Struct("=4xI4xI")  # mask, length of the name that follows
_CLOSE_WRITE, _OVERFLOW = 0x8, 0x4000
_RECENT = 16
"""This many files stay under test, since the kernel reports a close just before the file loses its writer."""
_libc = ctypes.CDLL(None)


class PendingSeals:
    def __init__(self, hot_files: HotFiles) -> None:
        self._hot_files = hot_files
        self._order = itertools.count()
        self._hot: dict[int, int] = {}
        self._files: dict[int, tuple[int, int]] = {}
        """For each hot file, its place in the order of closing and its inode."""
        self._to_test: dict[int, None] = {}
        self._events = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_watching = _libc.inotify_add_watch(self._events, bytes(hot_files.dir), _CLOSE_WRITE) >= 0
        weakref.finalize(self, _libc.close, self._events)

    def __contains__(self, inode: int) -> bool:
        return inode in self._hot

    def add(self, inode: int, hot: int) -> None:
        self.discard(self._files[hot][1] if hot in self._files else inode)
        self.discard(inode)
        self._hot[inode], self._files[hot] = hot, (next(self._order), inode)
        self._to_test[hot] = None

    def discard(self, inode: int) -> None:
        if hot := self._hot.pop(inode, None):
            del self._files[hot]
            self._to_test.pop(hot, None)

    def ready(self, *, thorough: bool = False) -> list[int]:
        """Return the inodes that have lost their last writer, in the order in which they were closed."""
        if not (self._files or thorough):
            return []
        closed = self._closed()
        if thorough or closed is None:
            self._to_test = dict.fromkeys(self._files) | self._to_test
        for hot in (hot for hot in closed or () if hot in self._files):
            self._to_test.pop(hot, None)
            self._to_test[hot] = None
        open_for_writing = [hot for hot in self._to_test if seal.has_writer(self._hot_files, hot)]
        free = sorted(self._files[hot] for hot in self._to_test.keys() - open_for_writing)
        for hot in open_for_writing[:-_RECENT]:
            del self._to_test[hot]
        return [inode for _, inode in free]

    def _closed(self) -> list[int] | None:
        """Return the hot files that a writer has closed since the last call, or None if that is unknown."""
        if not self._is_watching:  # The user has used up the kernel's inotify instances.
            return None
        closed, is_complete = [], True
        with suppress(BlockingIOError):
            while events := os.read(self._events, 1 << 16):
                at = 0
                while at < len(events):
                    mask, length = _EVENT.unpack_from(events, at)
                    at += _EVENT.size + length
                    is_complete &= not mask & _OVERFLOW
                    if (name := events[at - length : at].rstrip(b"\0")).isdigit():
                        closed.append(int(name))
        return closed if is_complete else None
