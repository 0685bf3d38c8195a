"""Checking, packing and uploading what this node of a cluster wrote. The leader only waits, and commits."""

import os
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from ckptfs.catalog.state import ERROR, FENCED
from ckptfs.catalog.upload_queue import Queued, UploadQueue
from ckptfs.errors import Cancelled, CkptfsError
from ckptfs.model import Version
from ckptfs.store.disposal import version_names
from ckptfs.store.epoch import recorded_lease
from ckptfs.store.store import Store
from ckptfs.store.unreadable import unreadable
from ckptfs_lifecycle.checkpoints import checks
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.publish.open_files import awaits_capture, capture_open_files
from ckptfs_lifecycle.publish.publisher import Publisher

BUSY_SECONDS = 0.03
IDLE_SECONDS = 0.25
SMALL_BYTES = 1 << 20
BATCH_BYTES = 256 << 20
"""Files are uploaded together up to this size, or beyond it if they are of one checkpoint."""
_MAX_FILES = 512
_RETRY_SECONDS = 10.0
"""How often a file that the disk could not read is tried again."""


class _Lane(Enum):
    """Each lane uploads one batch at a time, so that none of them queues behind another."""

    WANTED = auto()
    """Another node is waiting to read these."""
    SMALL = auto()
    """The leader reads these to judge a save."""
    LARGE = auto()
    """What the next snapshot waits for goes first, and then the newest checkpoint."""


class _Batch(NamedTuple):
    versions: list[Version]
    future: Future[object]
    started: float
    cancel: threading.Event


class Uploader:
    def __init__(self, store: Store) -> None:
        self._store, self._catalog = store, store.catalog
        self._pool = ThreadPoolExecutor(len(_Lane), "upload")
        self._batches: dict[_Lane, _Batch] = {}
        self._checkpoints: dict[int, str | None] = {}
        """The queued versions that have been checked, each with the checkpoint that it was in."""
        self._publisher: Publisher | None = None
        self._logs_at = time.monotonic()
        self._retry_at = 0.0
        self._failed = False

    def cancel(self) -> None:
        """End the uploads that are under way. The next step begins with what is then the most urgent."""
        for batch in list(self._batches.values()):
            batch.cancel.set()

    def step(self) -> float:
        """Start the uploads that can be started, and return the seconds to pause before the next step."""
        self._collect()
        with self._catalog.read():
            queue = {each.version: each for each in UploadQueue(self._catalog).first(SMALL_BYTES, _MAX_FILES)}
            waiting, open_files = self._catalog.versions.among(queue), self._catalog.tree.at_work()
            stuck = unreadable(self._catalog) if waiting else {}
            closed = any(awaits_capture(self._store, inode) for inode in open_files)
        self._check(waiting)
        if stuck and time.monotonic() < self._retry_at:
            waiting = [version for version in waiting if version.id not in stuck]
        elif stuck and not self._batches:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
        if logs := time.monotonic() - self._logs_at > self._store.settings.capture_interval:
            self._logs_at = time.monotonic()
        if logs or closed:
            capture_open_files(self._store, logs=logs)
        self._start(waiting, queue)
        closing = any(inode.closed_at for inode in open_files)
        if self._batches and not closing:  # Every node of a job is here for as long as its shards take.
            age = time.monotonic() - max(batch.started for batch in self._batches.values())
            futures = [batch.future for batch in self._batches.values()]
            wait(futures, min(IDLE_SECONDS, BUSY_SECONDS + age / 4), FIRST_COMPLETED)
            return 0
        return BUSY_SECONDS if waiting or closing else IDLE_SECONDS

    def _check(self, waiting: list[Version]) -> None:
        """Check the files that are new in the queue, and note which checkpoint each is in."""
        known = {v.id: self._checkpoints[v.id] for v in waiting if v.id in self._checkpoints}
        new = {version.id: version for version in waiting if version.id not in known}
        if new:
            layouts = Layouts(self._store.settings.layouts)
            with self._catalog.read():
                finder, paths = Finder(self._store, layouts), version_names(self._catalog, new)
                files = [(new[v], os.fsdecode(path), finder.locate_file(path)) for v, path in paths.items()]
            known |= dict.fromkeys(new) | {version.id: found.path for version, _, found in files if found}
            self._checkpoints = known  # A check that fails is not repeated. The leader then reads the file.
            checks.record(self._store, layouts, files)

    def _start(self, waiting: list[Version], queue: dict[int, Queued]) -> None:
        if (large := self._batches.get(_Lane.LARGE)) and any(
            (each := queue.get(version.id))
            and each.is_wanted
            and sum(other.size for other in large.versions if other is not version) > BATCH_BYTES
            for version in large.versions
        ):
            large.cancel.set()  # The packs that have arrived are kept.
        taken = {version.id for batch in self._batches.values() for version in batch.versions}
        lanes: dict[_Lane, list[Version]] = {}
        for version in (version for version in waiting if version.id not in taken):
            by_size = _Lane.SMALL if version.size < SMALL_BYTES else _Lane.LARGE
            lanes.setdefault(_Lane.WANTED if queue[version.id].is_wanted else by_size, []).append(version)
        for lane, free in lanes.items():
            if lane not in self._batches and (publisher := self._connect()):
                versions = self._most_urgent(free, queue) if lane is _Lane.LARGE else _first_batch(free)
                future = self._pool.submit(self._pack, publisher, versions, cancel := threading.Event())
                self._batches[lane] = _Batch(versions, future, time.monotonic(), cancel)

    def _most_urgent(self, free: list[Version], queue: dict[int, Queued]) -> list[Version]:
        """Return one checkpoint's files, so that the link stays full and masters find their copies."""
        ranked = sorted(free, key=lambda version: (queue[version.id].is_awaited, version.id), reverse=True)
        if checkpoint := self._checkpoints.get(ranked[0].id):
            return [version for version in free if self._checkpoints.get(version.id) == checkpoint]
        return sorted(_first_batch([version for version in ranked if not self._checkpoints.get(version.id)]))

    def _collect(self) -> None:
        for lane, batch in list(self._batches.items()):
            if batch.future.done():
                del self._batches[lane]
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

    def _pack(self, publisher: Publisher, versions: list[Version], cancel: threading.Event) -> object:
        paths = self._catalog.tree.paths_of_versions([version.id for version in versions])
        names = {v.id: paths.get(v.id, [b"A file that was since deleted"])[0] for v in versions}
        return publisher.pack(versions, names, None, cancel)


def _first_batch(versions: list[Version]) -> list[Version]:
    size = 0
    for count, version in enumerate(versions):
        size += version.size
        if count and size > BATCH_BYTES:
            return versions[:count]
    return versions
