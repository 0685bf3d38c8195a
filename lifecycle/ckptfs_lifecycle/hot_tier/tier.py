"""Keeping the hot files within `hot_size` and the disk. docs/reference/hot-tier.md gives the rules.

Writes go straight to the disk, so room can only be made before them. The mover does that in advance
(`tend`). The worker checks each new file (`admit`), in case saves come faster than the mover looks.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from ckptfs.catalog.hot import HotIndex
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import FULL
from ckptfs.mount.vfs.rules import NotReady
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.hot_tier import deleted, eviction
from ckptfs_lifecycle.hot_tier.meter import Meter
from ckptfs_lifecycle.hot_tier.room import (
    FLOOR,
    REMEMBERED_SAVES,
    Room,
    next_save,
    reason_to_wait,
    rest_of_save,
)

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05
_AGAIN_SECONDS = 10
"""How soon to try again to make room when nothing seems to have changed."""
_PASS_SECONDS = 2
_STEPS = 32
"""Room is made, and looked at again, in steps of one part in this many."""


class _Pass(NamedTuple):
    """New files are admitted without a closer look until one of these is reached."""

    used: float = 0
    free: int = 0
    time: float = 0


class HotTier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._index = HotIndex(store.catalog)
        self._meter = Meter(store.hot_files)
        self._sweeper = deleted.Sweeper(store.hot_files)
        self._pass = _Pass()
        self._turns = threading.Semaphore(0)
        self._forecast_failed = False
        self._tried: object = None

    def admit(self) -> None:
        """Before a file is created or rewritten. It runs among the rules, so it must not block."""
        if self._turns.acquire(blocking=False):
            return
        limits, disk = self._pass, os.statvfs(self._store.path)
        if time.monotonic() < limits.time and disk.f_bavail * disk.f_frsize >= limits.free:
            used = 0 if self._store.settings.hot_size is None else self._meter.at_most_now()
            if used is not None and used < limits.used:
                return
        raise NotReady(self._await_room)

    def make_room(self, size: int, keep: Collection[int] = ()) -> bool:
        """Evict until `size` more bytes fit, and say whether they do. The versions in `keep` stay."""
        self._meter.at_most()  # It learns what other downloads are about to write.
        if not self._room().short(size):
            return True
        with self._store.lock(Lock.EVICT):
            ordinary, precious = eviction.queues(self._catalog, keep)
            for queue in (ordinary, precious):
                room = self._room(exact=True)
                wanted = _with_slack(room, size) if queue is ordinary else 0
                eviction.evict_from(
                    self._store.hot_files, self._meter, queue, needed=room.short(size), wanted=wanted
                )
        return not self._room(exact=True).short(size)

    def capacity(self) -> int:
        """The most that hot files could take."""
        used = self._meter.exactly()
        return self._room()._replace(used=used).capacity

    def tend(self) -> None:
        """Called by the mover twice a second."""
        self._sweeper.sweep()
        if self._room().short(self._next_save()):
            self._relieve(saving=False)
        if not self._store.settings.read_only:
            self._report(self._cause(coming=0) or self._still_waiting())

    def _room(self, *, exact: bool = False) -> Room:
        hot_size, meter = self._store.settings.hot_size, self._meter
        used = meter.exactly() if exact else 0 if hot_size is None else meter.at_most()
        disk = os.statvfs(self._store.path)
        promised = meter.promised()
        return Room(hot_size, used, disk.f_bavail * disk.f_frsize - promised, disk.f_blocks * disk.f_frsize)

    def _next_save(self) -> int:
        return 0 if self._store.settings.read_only else next_save(self._index.recent_saves(REMEMBERED_SAVES))

    def _rest_of_save(self) -> int:
        if not (expected := self._next_save()):
            return 0
        since = self._index.recent_saves(1)[0].id
        writing = (i.work for i in self._catalog.tree.at_work() if i.work and i.work > since)
        written = self._index.bytes_sealed_since(since) + sum(map(self._meter.taken, writing))
        return rest_of_save(expected, written)

    def _relieve(self, *, saving: bool) -> None:
        """Make room for the next save: from older files, then deleted checkpoints, then the newest."""
        room, save = self._room(), self._next_save()
        state = (self._catalog.last_id(), self._index.pulse(), room.hot_size, room.short(save) >> 20)
        if self._tried == (now := (state, time.monotonic() // _AGAIN_SECONDS)):
            return
        spared = self._evict(save, precious=False, saving=saving)
        room = self._room()
        # Judging may have to wait for the remote, which a save must not while it has room.
        may_judge = not saving or room.over_hot_size or room.short_on_disk(save)
        if room.short(save) > spared and may_judge and not self._store.settings.read_only:
            with deleted.judged(self._store):
                deleted.drop_never_uploaded(self._store.catalog, room.short(self._rest_of_save()) - spared)
            self._store.collect_garbage()
        if room.short(save) > spared:
            self._evict(self._rest_of_save(), precious=True, saving=saving, spared=spared)
        self._tried = now

    def _evict(self, size: int, *, precious: bool, saving: bool, spared: int = 0) -> int:
        """Evict from one queue so that `size` will fit. Return the bytes that were spared for now."""
        with self._store.lock(Lock.EVICT):
            room = self._room(exact=True)
            if not room.short(size):
                return 0
            queue = eviction.queues(self._catalog)[precious]
            needed = max(room.short(1), room.short_on_disk(size) if saving else 0)
            wanted = room.short(size) - spared if precious else _with_slack(room, size)
            spared = eviction.evict_from(
                self._store.hot_files, self._meter, queue, needed=needed, wanted=wanted
            )
            self._meter.exactly()
            return spared

    def _uploading(self) -> int:
        """The bytes that the publisher is about to make evictable."""
        return self._index.pending_bytes() if self._catalog.changes.newest(urgent=True) else 0

    def _cause(self, coming: int) -> str | None:
        room = self._room()
        if not room.over_hot_size and room.free >= FLOOR + coming:
            return None
        return reason_to_wait(room, coming, self._uploading())

    def _still_waiting(self) -> str | None:
        """What `status` should say when there is room for a small file only, or nothing to wait for."""
        if self._catalog.get(FULL) and (cause := self._cause(self._rest_of_save())):
            return cause
        if self._room().free < FLOOR:
            return "The store's disk is full, and nothing in the store can be evicted."
        return None

    def _await_room(self) -> None:
        timeout = self._store.settings.space_wait
        deadline = time.monotonic() + timeout
        while cause := self._look():
            self._report(cause)
            if time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            elif self._cause(coming=0):
                advice = "Check the remote, delete checkpoints, or give the store more room."
                raise OSError(errno.ENOSPC, f"No room after {format_duration(timeout)}. {cause} {advice}")
            else:
                self._forecast_failed = True  # Not full yet, and this file may be a small one.
        self._renew_pass()
        self._turns.release()

    def _look(self) -> str | None:
        """Make what room can be made, and say why a new file must wait all the same."""
        room, save = self._room(), self._next_save()
        if not room.short_on_disk(save):
            self._forecast_failed = False
        if not room.short(save + 1):
            return None
        self._relieve(saving=True)
        return self._cause(0 if self._forecast_failed else self._rest_of_save())

    def _renew_pass(self) -> None:
        room = self._room()
        used = float("inf")
        if room.hot_size is not None:
            used = room.used + room.hot_size // _STEPS + 1
            used = used if room.over_hot_size else min(used, room.hot_size)
        self._pass = _Pass(used, room.free - room.free // _STEPS, time.monotonic() + _PASS_SECONDS)

    def _report(self, cause: str | None) -> None:
        before = self._catalog.get(FULL)
        if cause and not before:
            log.warning("There is no room for new files. %s", cause)
        if cause != before:
            with suppress(OSError):  # The disk may be too full even for this.
                self._catalog.set(FULL, cause)


def _with_slack(room: Room, size: int) -> int:
    """Somewhat more than is short, so that a stream of small files does not cost a search each."""
    short = room.short(size)
    return short and max(short, min(room.capacity // _STEPS, room.reserve))
