"""Take the store's own copy of each file that a plan lets in."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ckptfs.catalog.state import FULL
from ckptfs.linux.sparse import reflink, send_bytes
from ckptfs.store.store import Store
from ckptfs_lifecycle.hot_tier.tier import HotTier
from ckptfs_lifecycle.plain.directory import Directory, Stamp
from ckptfs_lifecycle.plain.planner import Item
from ckptfs_lifecycle.plain.record import Record


class Content(NamedTuple):
    """Where the catalog is to get a file's bytes."""

    hot: int | None = None
    same_as: bytes | None = None
    """The path under which the catalog already has them, as `inode`."""
    inode: int | None = None


class Copier:
    def __init__(
        self, store: Store, directory: Directory, record: Record, is_untouched: Callable[[Item], bool]
    ) -> None:
        """`is_untouched` says whether no event has concerned an item since it was planned."""
        self._store, self._directory, self._record = store, directory, record
        self._is_untouched = is_untouched
        self._tier = HotTier(store)
        self._has_waited_in_vain = False
        """Then no other file waits, for as long as the store is full."""
        self.copied = 0
        """The bytes so far."""

    def content(self, item: Item, *, may_wait: bool) -> Content | None:
        """Return None if the file has changed since it was planned, or does while it is read.

        Do so too if there is no room, unless it `may_wait` for uploads to make some.
        """
        assert item.stamp is not None
        try:
            with self._directory.opened(item.path) as fd:
                if not self._is_as_planned(item, fd):
                    return None
                if same := self._known_content(item, item.stamp):
                    return same if self._is_as_planned(item, fd) else None
                return self._copy(item, fd, item.stamp.size, may_wait=may_wait)
        except OSError:
            if self._directory.stamp(item.path) == item.stamp:
                raise
            return None

    def _is_as_planned(self, item: Item, fd: int) -> bool:
        assert item.stamp is not None
        now, was = Stamp.of(os.fstat(fd)), item.stamp
        if item.may_grow:
            return now.inode == was.inode and now.size >= was.size
        if now == was and self._is_untouched(item):
            return item.is_open or not self._directory.has_writer(item.path)
        return False

    def _known_content(self, item: Item, stamp: Stamp) -> Content | None:
        """Find the file in the catalog, if it was only renamed, linked or touched."""
        record, tree = self._record, self._store.catalog.tree
        for path in sorted(record.names_of(stamp), key=lambda path: path != item.path):
            known, inode = record.known[path], tree.resolve(path)
            if not (inode and known.is_in(inode) and known.stamp.size == stamp.size):
                continue
            if known.stamp.mtime != stamp.mtime and (item.change.is_written or item.change.scanned):
                continue
            # A page of a mapping that is already dirty can change, and leave the stamp as it is.
            had_writer = item.change.is_written or item.change.was_just_closed
            is_sure = known.stamp == stamp and not (had_writer and path == item.path)
            if is_sure or self._directory.holds(item.path, self._store, known.version):
                return Content(None, path, inode.id)
        return None

    def _copy(self, item: Item, fd: int, size: int, *, may_wait: bool) -> Content | None:
        content, is_whole = Content(self._store.hot_files.new()), False
        assert content.hot is not None
        try:
            with self._store.hot_files.path(content.hot).open("r+b") as target:
                is_shared = reflink(fd, target.fileno())
                needed = 0 if is_shared else min(size, os.fstat(fd).st_blocks * 512)
                if not self._find_room(needed, may_wait=may_wait):
                    return None
                if not is_shared:
                    send_bytes(fd, target.fileno(), size)
                elif os.fstat(target.fileno()).st_size < size:  # It was cut short, and may have grown again.
                    return None
                else:
                    target.truncate(size)
            self.copied += size
            is_whole = self._is_as_planned(item, fd)
        finally:
            if not is_whole:
                self.drop(content)
        return content if is_whole else None

    def _find_room(self, size: int, *, may_wait: bool) -> bool:
        """A copy must not fill the disk, on which the catalog and perhaps the job's saves depend."""
        patient = may_wait and not self._has_waited_in_vain
        try:
            self._tier.await_room_for(size, self._store.settings.space_wait if patient else 0)
        except OSError:
            if not may_wait:
                return False
            self._has_waited_in_vain = True
            raise
        self._has_waited_in_vain &= self._store.catalog.get(FULL) is not None
        return True

    def drop(self, content: Content) -> None:
        if content.hot:
            with suppress(OSError):  # First, since the catalog may need the room.
                os.truncate(self._store.hot_files.path(content.hot), 0)
            self._store.catalog.versions.drop_hot_if_unused(content.hot)
