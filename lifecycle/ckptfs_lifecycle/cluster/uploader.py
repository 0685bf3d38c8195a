"""Packing and uploading what this node of a cluster wrote. The leader then only waits, and commits."""

import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

from ckptfs.catalog.state import ERROR, FENCED
from ckptfs.errors import Cancelled, CkptfsError
from ckptfs.model import Version
from ckptfs.store.epoch import recorded_lease
from ckptfs.store.store import Store
from ckptfs.store.unreadable import unreadable
from ckptfs_lifecycle.publish.open_files import awaits_capture, capture_open_files
from ckptfs_lifecycle.publish.publisher import Publisher

BUSY_SECONDS = 0.03
IDLE_SECONDS = 0.25
BATCH_BYTES = 256 << 20
"""Small files are uploaded together, up to this size. A reader of one must wait for its batch."""
_MAX_FILES = 512
_RETRY_SECONDS = 10.0
"""How often a file that the disk could not read is tried again."""


class _Batch(NamedTuple):
    versions: list[Version]
    future: Future[object]
    started: float


class Uploader:
    """Uploads two batches at a time, so that a file that a reader wants need not queue behind a shard."""

    def __init__(self, store: Store, cancel: threading.Event) -> None:
        self._store, self._catalog, self._cancel = store, store.catalog, cancel
        self._pool = ThreadPoolExecutor(2, "upload")
        self._batches: dict[bool, _Batch] = {}
        self._publisher: Publisher | None = None
        self._logs_at = time.monotonic()
        self._retry_at = 0.0
        self._failed = False

    def step(self) -> float:
        """Start the uploads that can be started, and return the seconds to pause before the next step."""
        self._collect()
        with self._catalog.read():
            waiting, open_files = self._catalog.versions.to_upload(_MAX_FILES), self._catalog.tree.at_work()
            stuck = unreadable(self._catalog) if waiting else {}
            closed = any(awaits_capture(self._store, inode) for inode in open_files)
        if stuck and time.monotonic() < self._retry_at:
            waiting = [each for each in waiting if each[0].id not in stuck]
        elif stuck and not self._batches:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if logs := time.monotonic() - self._logs_at > self._store.settings.capture_interval:
            self._logs_at = time.monotonic()
        if logs or closed:
            capture_open_files(self._store, logs=logs)
        for urgent in (True, False):
            taken = {version.id for batch in self._batches.values() for version in batch.versions}
            free = [version for version, wanted in waiting if version.id not in taken and wanted >= urgent]
            if free and urgent not in self._batches and (publisher := self._connect()):
                versions = _first_batch(free)
                future = self._pool.submit(self._pack, publisher, versions)
                self._batches[urgent] = _Batch(versions, future, time.monotonic())
        closing = any(inode.closed_at for inode in open_files)
        if self._batches and not closing:  # Every node of a job is here for as long as its shards take.
            age = time.monotonic() - max(batch.started for batch in self._batches.values())
            futures = [batch.future for batch in self._batches.values()]
            wait(futures, min(IDLE_SECONDS, BUSY_SECONDS + age / 4), FIRST_COMPLETED)
            return 0
        return BUSY_SECONDS if waiting or closing else IDLE_SECONDS

    def _collect(self) -> None:
        for urgent, batch in list(self._batches.items()):
            if batch.future.done():
                del self._batches[urgent]
                error = batch.future.exception()
                if isinstance(error, Cancelled):
                    continue
                if error or self._failed:
                    with suppress(CkptfsError):
                        self._catalog.set(ERROR, str(error) if error else None)
                self._failed = error is not None
                batch.future.result()

    def _connect(self) -> Publisher | None:
        """Return the publisher, or None if the cluster has no lease yet or is fenced."""
        if self._publisher is None and (lease := recorded_lease(self._store)):
            self._publisher = Publisher(self._store, lease)
        return None if self._catalog.get(FENCED) else self._publisher

    def _pack(self, publisher: Publisher, versions: list[Version]) -> object:
        with self._catalog.read():
            paths = self._catalog.tree.paths_of_version
            names = {v.id: next(iter(paths(v.id)), b"A file that was since deleted") for v in versions}
        return publisher.pack(versions, names, None, self._cancel)


def _first_batch(versions: list[Version]) -> list[Version]:
    size = 0
    for count, version in enumerate(versions):
        size += version.size
        if count and size > BATCH_BYTES:
            return versions[:count]
    return versions
