"""Copies versions out of a hot file that is about to be written in place."""

import threading
import time
from typing import NamedTuple

from ckptfs.model import Version
from ckptfs.mount.vfs.rules import NotReady
from ckptfs.store import hot_repair
from ckptfs.store.hot_files import HotFiles

_KEPT_SECONDS = 10.0


class _Copy(NamedTuple):
    hot: int
    versions: frozenset[int]
    made_at: float


class CopyOut:
    def __init__(self, hot_files: HotFiles) -> None:
        self._hot_files = hot_files
        self._versions = hot_files.catalog.versions
        self._copy_locks = [threading.Lock() for _ in range(16)]
        self._made: list[_Copy] = []
        self._unsynced = False

    def _not_durable(self, hot: int) -> list[Version]:
        """Return the versions in a hot file that could not be fetched again."""
        versions = self._versions.on_hot_file(hot)
        return [v for v in versions if v.size and v.complete and not self._versions.is_safe(v)]

    def _copy_for(self, not_durable: list[Version]) -> int | None:
        ids = {version.id for version in not_durable}
        return next((copy.hot for copy in self._made if ids <= copy.versions), None)

    def prepare(self, hot: int, *, keeps_prefix: bool) -> None:
        """Raise NotReady until `hot` may be written. Call it in the transaction that gives it to writers."""
        if hot_repair.is_being_repaired(self._hot_files, hot):  # It would undo new bytes as damage.
            raise NotReady(lambda: time.sleep(0.01))
        if not keeps_prefix and (not_durable := self._not_durable(hot)) and not self._copy_for(not_durable):
            raise NotReady(lambda: self._copy(hot))

    def _copy(self, hot: int) -> None:
        with self._copy_locks[hot % len(self._copy_locks)]:
            if not (not_durable := self._not_durable(hot)) or self._copy_for(not_durable):
                return
            try:
                copy = self._hot_files.copy(hot, max(version.size for version in not_durable))
            except OSError:
                if self._not_durable(hot) == not_durable:
                    raise
                return  # It became durable meanwhile, and another writer has taken the file.
            self._made.append(_Copy(copy, frozenset(version.id for version in not_durable), time.monotonic()))

    def move_versions(self, hot: int) -> None:
        """Point every version in `hot` at the copy that `prepare` made, or else at the remote."""
        not_durable = self._not_durable(hot)
        copy = self._copy_for(not_durable)
        for version in self._versions.on_hot_file(hot):
            self._versions.update(version.id, hot=copy if version in not_durable else None)
        self._unsynced |= bool(not_durable)

    def commit(self) -> None:
        """Sync the catalog if versions were moved. Call it before the first write.

        Otherwise power loss could leave a version that has no hashes pointing at changed bytes.
        """
        if self._unsynced:
            self._hot_files.catalog.sync()
            self._unsynced = False

    def drop_unused(self) -> None:
        for copy in [copy for copy in self._made if time.monotonic() - copy.made_at > _KEPT_SECONDS]:
            self._versions.drop_hot_if_unused(copy.hot)
            self._made.remove(copy)
