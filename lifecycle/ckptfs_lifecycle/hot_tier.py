"""Keeping the hot files within the disk."""

import os

from ckptfs.store import Store


class HotTier:
    def __init__(self, store: Store) -> None:
        self._store = store

    def admit(self) -> None:
        """Before a file is created or rewritten. It runs among the rules, so it must not block."""
        self._store.catalog.get("full")

    def make_room(self, size: int) -> None:
        """Evict durable files, oldest first, until `size` more bytes fit."""
        versions = self._store.catalog.versions
        for hot, _ in sorted(versions.hot_files().items(), key=lambda item: item[1]):
            disk = os.statvfs(self._store.path)
            if disk.f_bavail * disk.f_frsize >= size:
                return
            if versions.evict(hot):
                self._store.collect_garbage()

    def tend(self) -> None:
        """Called by the mover twice a second."""
