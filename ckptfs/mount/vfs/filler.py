"""Makes a version's hot file ready to be read: it is checked if it is there, and fetched if it is not."""

import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING

from ckptfs.data.read.read_ahead import ReadAhead, Streak
from ckptfs.errors import Cancelled, CkptfsError, Damaged, lost_before_upload
from ckptfs.model import Version, show
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.rules import Hooks, NotReady
from ckptfs.repository.chunks import Extent
from ckptfs.store.hot_files import HotFiles
from ckptfs.store.hot_repair import downloading, repair_in_place, stamp

if TYPE_CHECKING:
    from ckptfs.data.read.download import Download
    from ckptfs.data.read.reader import ChunkReader

log = logging.getLogger(__name__)
_MAX_CACHED = 100_000
_WHOLE_BYTES = 16 << 20
"""A file up to this size is fetched whole when it is opened. A larger one is fetched as it is read."""
_MAX_IDLE, _IDLE_SECONDS = 256, 600
"""What has arrived of a file that nobody has open is remembered for so many files, and for so long."""


@dataclass
class _Fetch:
    download: "Download"
    ahead: ReadAhead
    whole: bool = False
    """All of it is wanted, whether or not it is open."""
    used_at: float = field(default_factory=time.monotonic)


class Filler:
    """Every public method but `begin` returns at once, or raises NotReady with the slow work."""

    def __init__(
        self,
        hot_files: HotFiles,
        node_rules: NodeRules,
        hooks: Hooks,
        *,
        open_reader: Callable[[], "ChunkReader"],
        recheck_after: Callable[[], float],
    ) -> None:
        self._hot_files = hot_files
        self._versions = hot_files.catalog.versions
        self._reader = cache(open_reader)
        self._fill = downloading(self._reader)
        self._node_rules = node_rules
        self._hooks = hooks
        self._recheck_after = recheck_after
        self._lock = threading.Lock()
        self._check_locks = [threading.Lock() for _ in range(16)]
        self._checked: dict[int, tuple[object, float]] = {}
        self._fetches: dict[int, _Fetch] = {}
        self._streak = Streak()
        self._arrived: set[tuple[int, int, int | None]] = set()

    def hot_file(self, version: Version) -> int:
        """Return the hot file to open a version with. The file has been checked, or is being fetched."""
        self._node_rules.require_uploaded(version)
        if version.is_lost:
            raise lost_before_upload(self._name(version))
        if version.hot is None and not version.size:
            self._versions.update(version.id, hot=(hot := self._hot_files.new()))
            return hot
        if version.hot is None or not (version.complete or version.hot in self._fetches):
            raise NotReady(lambda: self._reporting_damage(version, self._start))
        if version.complete and not self._is_checked(version):
            raise NotReady(lambda: self._reporting_damage(version, self._check))
        return version.hot

    def require(self, version: Version, offset: int = 0, size: int | None = None) -> None:
        """Return once a range of the version, by default all of it, is in its hot file."""
        assert version.hot is not None
        key = (hot := version.hot, offset, size)
        if version.complete or key in self._arrived:
            self._arrived.discard(key)
            return
        if (
            size is not None
            and (fetch := self._fetches.get(version.hot))
            and fetch.download.has(offset, size)
        ):
            fetch.download.want(*fetch.ahead.after(offset, size))
            return

        def wait(version: Version) -> None:
            if not (fetch := self._start(version)):
                return
            try:
                if size is None:
                    fetch.download.wait()
                    self._finish(version, fetch.download)
                else:
                    fetch.download.want(offset, size)
                    fetch.download.want(*fetch.ahead.after(offset, size))
                    fetch.download.wait(offset, size)
                    self._arrived.add(key)
            except Cancelled:  # If another range failed and the fetch was replaced, look again.
                with self._lock:
                    if self._fetches.get(hot) is fetch:
                        raise

        raise NotReady(lambda: self._reporting_damage(version, wait))

    def begin(self, version: Version) -> None:
        """Start to fetch all of a version. This is slow, so call it in a thread."""
        self._reporting_damage(version, partial(self._start, whole=True))

    def stop_unread(self) -> None:
        """Stop reading ahead in the files that are no longer open."""
        if not self._fetches or not self._lock.acquire(blocking=False):
            return
        try:
            now, held = time.monotonic(), {handle.hot for handle in self._hot_files.catalog.handles.all()}
            for hot in held & self._fetches.keys():
                self._fetches[hot].used_at = now
            idle = [(f.used_at, hot) for hot, f in self._fetches.items() if hot not in held]
            for rank, (used_at, hot) in enumerate(sorted(idle, reverse=True)):
                if not (fetch := self._fetches[hot]).whole:
                    fetch.download.pause()
                if fetch.download.idle and (rank >= _MAX_IDLE or now - used_at > _IDLE_SECONDS):
                    self._fetches.pop(hot).download.cancel()
        finally:
            self._lock.release()

    def abandon(self, hot: int) -> None:
        """Stop filling a hot file that is about to be truncated."""
        if not self._lock.acquire(blocking=False):
            raise NotReady(lambda: time.sleep(0.01))
        try:
            if fetch := self._fetches.pop(hot, None):
                fetch.download.cancel()
        finally:
            self._lock.release()

    def _name(self, version: Version) -> str:
        return next(map(show, self._hot_files.catalog.tree.paths_of_version(version.id)), "An unlinked file")

    def _reporting_damage(self, version: Version, work: Callable[[Version], object]) -> None:
        try:
            work(version)
        except CkptfsError as error:
            now = self._versions.find(version.id)
            if now is None or (version.hot is not None and now.hot != version.hot):
                return  # It was overwritten meanwhile. The operation will look again.
            if isinstance(error, Damaged):
                log.error("%s is damaged: %s", self._name(version), error)
                self._hooks.damaged(version.id)
            raise

    def _is_checked(self, version: Version) -> bool:
        assert version.hot is not None
        found = stamp(self._hot_files.path(version.hot))
        if found and found[0] == version.size and not (version.stored and version.size):  # It has no hashes.
            return True
        seen, at = self._checked.get(version.hot, (None, 0.0))
        lasts = max(self._recheck_after(), 1)  # Long enough for the open that asked for it.
        return found is not None and seen == found and time.monotonic() - at < lasts

    def _check(self, version: Version) -> None:
        assert version.hot is not None
        with self._check_locks[version.hot % len(self._check_locks)]:
            if self._is_checked(version):
                return
            if (was_bad := repair_in_place(self._hot_files, version, self._fill)) is None:
                self._move_from_displaced_writer(version)
                return
            if was_bad:
                log.warning("The hot copy of %s was bad, and was fetched again.", self._name(version))
            self._note_checked(version.hot)

    def _move_from_displaced_writer(self, version: Version) -> None:
        """Copy a version out of a hot file to which a displaced writer is still appending.

        When another node takes a file over, the writer here goes on in the hot file of its last version.
        """
        catalog, hot = self._hot_files.catalog, version.hot
        if hot and any(inode.work == hot and not inode.nlink for inode in catalog.tree.at_work()):
            copy = self._hot_files.copy(hot, version.size)
            with catalog.write():
                if version.id in (each.id for each in self._versions.on_hot_file(hot)):
                    self._versions.update(version.id, hot=copy)
                self._versions.drop_hot_if_unused(copy)

    def _note_checked(self, hot: int) -> None:
        if len(self._checked) > _MAX_CACHED:
            self._checked.clear()
        self._checked[hot] = (stamp(self._hot_files.path(hot)), time.monotonic())

    def _start(self, wanted: Version, *, whole: bool = False) -> _Fetch | None:
        """Return a version's fetch, and start it if need be. Return None if it is no longer needed."""
        catalog = self._hot_files.catalog
        with self._lock:
            reader = self._reader()
        # They may have to be downloaded, so they are read before the lock is taken.
        extents = None if wanted.hot in self._fetches else reader.extents(wanted.id)
        if wanted.hot is None:
            self._hooks.make_room(sum(extent.size for extent in extents or ()))
        with self._lock:
            with catalog.write():
                version = self._versions.find(wanted.id)
                if version is None or version.complete or (wanted.hot and version.hot != wanted.hot):
                    return None
                if not (hot := version.hot):
                    hot = self._hot_files.new(version.size, complete=False)
                    self._versions.update(version.id, hot=hot)
            version, fetch = version._replace(hot=hot), self._fetches.get(hot)
            if not fetch or fetch.download.failed:
                earlier, fetch = fetch, self._new_fetch(version, hot, extents or reader.extents(version.id))
                if earlier:
                    earlier.download.cancel()
                    fetch.download.go_on_from(earlier.download)
                    fetch.ahead, fetch.whole = earlier.ahead, earlier.whole
                self._fetches[hot] = fetch
            fetch.whole |= whole or version.size <= _WHOLE_BYTES
            fetch.used_at = time.monotonic()
        if fetch.download.done:  # It has only zeros.
            self._finish(version, fetch.download)
        else:  # Nearly every reader begins with the header.
            fetch.download.want(0, version.size if fetch.whole else 1)
        return fetch

    def _new_fetch(self, version: Version, hot: int, extents: list[Extent]) -> _Fetch:
        from ckptfs.data.read.download import Download

        def finish(download: Download) -> None:
            try:
                self._finish(version, download)
            except (CkptfsError, OSError) as error:
                log.info("The hot copy of a file could not be recorded: %s", error)

        reader = self._reader()
        fd = os.open(self._hot_files.path(hot), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.ftruncate(fd, version.size)
            ahead = ReadAhead(
                version.size, reader.memory, self._streak, shared=self._hot_files.catalog.shared
            )
            return _Fetch(Download(reader, extents, fd, then=finish), ahead)
        finally:
            os.close(fd)

    def _finish(self, version: Version, download: "Download") -> None:
        assert version.hot is not None
        with self._lock:
            if (fetch := self._fetches.get(version.hot)) and fetch.download is download:
                self._note_checked(version.hot)
                self._versions.use_hot(version.hot, complete=True)
                del self._fetches[version.hot]
