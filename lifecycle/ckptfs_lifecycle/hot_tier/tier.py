"""Keeps the hot files within `hot_size` and the disk. docs/reference/hot-tier.md gives the rules.

Writes go straight to the disk, so room can only be made before them. The mover does that in advance
(`maintain`). The worker checks each new file (`admit`), in case saves come faster than the mover checks.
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
_RETRY_SECONDS = 10
"""How soon to try again to make room when nothing seems to have changed."""
_ALLOWANCE_SECONDS = 2
_STEPS = 32
"""Room is made, and checked again, in steps of one part in this many."""


class _Allowance(NamedTuple):
    """New files are admitted without a full check until one of these limits is reached."""

    used: float = 0
    free: int = 0
    time: float = 0


class HotTier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._index = HotIndex(store.catalog)
        self._meter = Meter(store.hot_files)
        self._deleted = deleted.DeletedFiles(store.hot_files)
        self._allowance = _Allowance()
        self._admitted = threading.Semaphore(0)
        self._forecast_failed = False
        self._last_attempt: object = None

    def admit(self) -> None:
        """Raise NotReady until a file may be created or rewritten. It must not block the worker."""
        if self._admitted.acquire(blocking=False):
            return
        limits, disk = self._allowance, os.statvfs(self._store.path)
        if time.monotonic() < limits.time and disk.f_bavail * disk.f_frsize >= limits.free:
            used = 0 if self._store.settings.hot_size is None else self._meter.at_most_now()
            if used is not None and used < limits.used:
                return
        raise NotReady(self._await_room)

    def make_room(self, size: int, keep: Collection[int] = ()) -> bool:
        """Evict until `size` more bytes fit, and say whether they do. The versions in `keep` stay."""
        self._meter.at_most()  # This updates what other downloads are about to write.
        if not self._room().short(size):
            return True
        with self._store.lock(Lock.EVICT):
            ordinary, newest = eviction.queues(self._catalog, keep)
            for queue in (ordinary, newest):
                room = self._room(exact=True)
                wanted = _with_slack(room, size) if queue is ordinary else 0
                eviction.evict_from(
                    self._store.hot_files, self._meter, queue, needed=room.short(size), wanted=wanted
                )
        return not self._room(exact=True).short(size)

    def await_room_for(self, size: int, timeout: float) -> None:
        """Wait for uploads until a copy of `size` bytes may be made, or raise ENOSPC before the disk does."""
        deadline = time.monotonic() + timeout
        while self._room().short(size):
            uploading = self._uploading()  # First, so that what stops being counted here is then evicted.
            self.make_room(size)
            cause = reason_to_wait(room := self._room(), size, uploading)
            if not cause and room.free >= FLOOR + size:
                return
            if not uploading or time.monotonic() >= deadline:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._report(cause)
            time.sleep(_POLL_SECONDS)

    def capacity(self) -> int:
        """Return the most that the hot files could take."""
        used = self._meter.exactly()
        return self._room()._replace(used=used).capacity

    def maintain(self) -> None:
        """Make room for the next save, and report a lack of it. The mover calls this twice a second."""
        self._deleted.evict()
        if self._room().short(self._next_save()):
            self._free_for_next_save(saving=False)
        if not self._store.settings.read_only:
            self._report(self._reason_to_wait(coming=0) or self._lasting_problem())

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

    def _free_for_next_save(self, *, saving: bool) -> None:
        """Make room for the next save: from older files, then deleted checkpoints, then the newest."""
        room, save = self._room(), self._next_save()
        state = (self._catalog.last_id(), self._index.change_token(), room.hot_size, room.short(save) >> 20)
        if self._last_attempt == (now := (state, time.monotonic() // _RETRY_SECONDS)):
            return
        spared = self._evict(save, newest=False, saving=saving)
        room = self._room()
        # Classifying may have to wait for the remote, and a save that has room must not wait.
        may_classify = not saving or room.over_hot_size or room.short_on_disk(save)
        if room.short(save) > spared and may_classify and not self._store.settings.read_only:
            with deleted.classified(self._store):
                deleted.drop_never_uploaded(self._store.catalog, room.short(self._rest_of_save()) - spared)
            self._store.collect_garbage()
        if room.short(save) > spared:
            self._evict(self._rest_of_save(), newest=True, saving=saving, spared=spared)
        self._last_attempt = now

    def _evict(self, size: int, *, newest: bool, saving: bool, spared: int = 0) -> int:
        """Evict from one queue so that `size` will fit. Return the bytes that were spared for now."""
        with self._store.lock(Lock.EVICT):
            room = self._room(exact=True)
            if not room.short(size):
                return 0
            queue = eviction.queues(self._catalog)[newest]
            needed = max(room.short(1), room.short_on_disk(size) if saving else 0)
            wanted = room.short(size) - spared if newest else _with_slack(room, size)
            spared = eviction.evict_from(
                self._store.hot_files, self._meter, queue, needed=needed, wanted=wanted
            )
            self._meter.exactly()
            return spared

    def _uploading(self) -> int:
        """Return the bytes that the publisher is about to make evictable."""
        return self._index.pending_bytes() if self._catalog.changes.newest(urgent=True) else 0

    def _reason_to_wait(self, coming: int) -> str | None:
        room = self._room()
        if not room.over_hot_size and room.free >= FLOOR + coming:
            return None
        return reason_to_wait(room, coming, self._uploading())

    def _lasting_problem(self) -> str | None:
        """Return what `status` should say if only a small file would fit, or if waiting would not help."""
        if self._catalog.get(FULL) and (cause := self._reason_to_wait(self._rest_of_save())):
            return cause
        if self._room().free < FLOOR:
            return "The store's disk is full, and nothing in the store can be evicted."
        return None

    def _await_room(self) -> None:
        timeout = self._store.settings.space_wait
        deadline = time.monotonic() + timeout
        while cause := self._free_and_check():
            self._report(cause)
            if time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            elif self._reason_to_wait(coming=0):
                advice = "Check the remote, delete checkpoints, or give the store more room."
                raise OSError(errno.ENOSPC, f"No room after {format_duration(timeout)}. {cause} {advice}")
            else:
                self._forecast_failed = True  # The disk is not full yet, and this file may be a small one.
        self._renew_allowance()
        self._admitted.release()

    def _free_and_check(self) -> str | None:
        """Make what room can be made, and say why a new file must wait all the same."""
        room, save = self._room(), self._next_save()
        if not room.short_on_disk(save):
            self._forecast_failed = False
        if not room.short(save + 1):
            return None
        self._free_for_next_save(saving=True)
        return self._reason_to_wait(0 if self._forecast_failed else self._rest_of_save())

    def _renew_allowance(self) -> None:
        room = self._room()
        used = float("inf")
        if room.hot_size is not None:
            used = room.used + room.hot_size // _STEPS + 1
            used = used if room.over_hot_size else min(used, room.hot_size)
        self._allowance = _Allowance(
            used, room.free - room.free // _STEPS, time.monotonic() + _ALLOWANCE_SECONDS
        )

    def _report(self, cause: str | None) -> None:
        before = self._catalog.get(FULL)
        if cause and not before:
            log.warning("There is no room for new files. %s", cause)
        if cause != before:
            with suppress(OSError):  # The disk may be too full even for this.
                self._catalog.set(FULL, cause)


def _with_slack(room: Room, size: int) -> int:
    """Return somewhat more than must be freed, so that many small files do not cost a search each."""
    short = room.short(size)
    return short and max(short, min(room.capacity // _STEPS, room.reserve))
