"""Publishing: cut, pack, commit."""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from ckptfs.errors import CkptfsError, Damaged, UsageError
from ckptfs.lease import Lease
from ckptfs.locks import locked
from ckptfs.model import show, split
from ckptfs.store import Store
from ckptfs_lifecycle import history
from ckptfs_lifecycle.publishing.commit import commit
from ckptfs_lifecycle.publishing.cut import Cut, take_cut
from ckptfs_lifecycle.publishing.open_files import await_releases, capture_open_files

if TYPE_CHECKING:
    from ckptfs_accel import Backend
    from ckptfs_lifecycle.packing import Packer

log = logging.getLogger(__name__)
Progress = Callable[[int, int], None]
"""Takes the bytes done and the bytes in all."""
_ATTEMPTS = 5


def counting(progress: Progress | None, total: int) -> Callable[[int], None]:
    """Turn steps in bytes, from any thread, into calls of `progress`."""
    lock, done = threading.Lock(), 0

    def step(size: int) -> None:
        nonlocal done
        with lock:
            done += size
            if progress:
                progress(min(done, total), total)

    return step


def open_accel(store: Store) -> "Backend":
    from ckptfs_accel import AccelError, open_backend

    settings = store.settings
    try:
        return open_backend(settings.accel, settings.gpu_device, settings.gpu_memory)
    except AccelError as error:
        raise UsageError(str(error)) from None


class Publisher:
    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._catalog = store.catalog
        self.lease = lease

    @cached_property
    def _backend(self) -> "Backend":
        return open_accel(self._store)

    def packer(self) -> "Packer":
        from ckptfs_lifecycle.packing import Packer

        settings = self._store.settings
        return Packer(
            *(self._catalog, self.lease.remote, self.lease.epoch, self._backend),
            threads=settings.threads,
            memory=settings.memory,
            sha256=settings.sha256,
        )

    def publish(
        self,
        *,
        newest_first: bool = False,
        logs: bool = False,
        compact: bool = False,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> bool:
        """Publish one cut. Return whether it had everything, which only `newest_first` can prevent."""
        with locked(self._store.lock_path("publish")):
            while True:
                await_releases(self._store)
                capture_open_files(self._store, logs=logs)
                with take_cut(self._store, newest_first=newest_first) as cut:
                    history.observe(self._store)
                    if self._pack(cut, progress, cancel):
                        self._note_again(cut.postponed)
                        commit(self._catalog, self.lease, cut, compact=compact)
                        history.observe(self._store)
                        return not cut.postponed

    def _note_again(self, paths: Iterable[bytes]) -> None:
        for directory, name in map(split, paths):
            if parent := self._catalog.tree.resolve(directory):
                self._catalog.changes.note(parent.id, name)

    def _pack(self, cut: Cut, progress: Progress | None, cancel: threading.Event | None) -> bool:
        """Store the cut's versions. Return False if one turns out to be lost: the cut must go without it."""
        from ckptfs_lifecycle.packing import Source

        versions, failures = self._catalog.versions, dict[int, CkptfsError]()
        for _ in range(_ATTEMPTS):
            with self._catalog.read():
                waiting = [
                    found for found in map(versions.__getitem__, sorted(cut.versions)) if not found.stored
                ]
            if not waiting:
                return True
            sources = [
                Source(v.id, v.hot, self._store.hot_path(v.hot or 0), v.size, cut.versions[v.id])
                for v in waiting
            ]
            failures = self.packer().pack(sources, counting(progress, sum(v.size for v in waiting)), cancel)
            lost = [
                v for v in waiting if isinstance(failures.get(v.id), Damaged) and versions[v.id].hot == v.hot
            ]
            for version in lost:
                log.error("%s is lost: %s", show(cut.versions[version.id]), failures[version.id])
                versions.update(version.id, damaged=1)
            if lost:
                return False
        raise next(
            iter(failures.values()), CkptfsError("Files kept changing while they were packed. Try again.")
        )
