"""A store's hot files, which hold file content on the local disk. disposal.py removes them."""

import errno
import logging
import os
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from ckptfs.catalog.catalog import Catalog
from ckptfs.linux.sparse import copy_bytes, has_data, sync_path
from ckptfs.model import Version, show

log = logging.getLogger(__name__)
_WRITE_ERRORS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def _path(directory: Path, hot: int) -> Path:
    return directory / str(hot)


class HotFiles:
    """The files in hot/, each named by its id, and the catalog that lists them."""

    def __init__(self, store_dir: Path, catalog: Catalog) -> None:
        self.store_dir, self.catalog = store_dir, catalog
        self.dir = store_dir / "hot"
        self.set_aside_dir = store_dir / "set-aside"
        self.path = lru_cache(64)(partial(_path, self.dir))
        """Return a hot file's path. Each call on a file needs it several times, and making one is slow."""
        self._failed: set[int] = set()
        self.dir.mkdir(mode=0o700, exist_ok=True)

    def failure_path(self, hot: int) -> Path:
        """Return the empty marker file that tells every process that the disk failed to write a hot file."""
        return self.store_dir / f"failed-{hot}"

    def has_failed(self, hot: int) -> bool:
        return hot in self._failed or self.failure_path(hot).exists()

    def new(self, size: int = 0, *, complete: bool = True) -> int:
        """Make a hot file of `size` zeros, and return its id. The next mount removes it if it is unused."""
        with self.catalog.write() as tx:
            # A catalog that has lost its last commits would hand out the name of a file that it forgot.
            while os.access(taken := self.path(hot := tx.next_id()), os.F_OK) and has_data(taken):
                pass
            self.catalog.versions.add_hot(hot, complete=complete)
            fd = os.open(self.path(hot), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                if size:
                    os.ftruncate(fd, size)
            finally:
                os.close(fd)
        return hot

    def copy(self, hot: int, size: int) -> int:
        """Copy the first `size` bytes of a hot file into a new, synced one, and return that one's id."""
        copy = self.new()
        try:
            with self.path(hot).open("rb") as source, self.path(copy).open("r+b") as target:
                copy_bytes(source.fileno(), target.fileno(), size)
            self.sync(copy)
        except BaseException:
            self.catalog.versions.drop_hot_if_unused(copy)
            raise
        return copy

    def sync(self, hot: int) -> None:
        """Make a hot file safe on the disk. If that fails once, it fails for good.

        Linux reports a failed write to one fsync only, and then drops the pages that it could not write.
        """
        try:
            sync_path(self.path(hot))
            if self.has_failed(hot):
                raise OSError(errno.EIO, "The disk failed to write it earlier", str(self.path(hot)))
        except OSError as error:
            if error.errno in _WRITE_ERRORS:
                self._record_failure(hot, error)
            raise
        sync_path(self.dir)

    def sync_version(self, version: Version) -> bool:
        """Sync a version's hot file, and record that. Return False if it has changed or cannot be synced."""
        with suppress(OSError):  # The file has gone, or `sync` has recorded that the disk failed.
            if version.hot and self.catalog.versions.find(version.id) == version:
                self.sync(version.hot)
                self.catalog.concurrently(lambda: self.catalog.versions.update(version.id, synced=1))
                return True
        return False

    def _record_failure(self, hot: int, error: OSError) -> None:
        """Mark as damaged the versions in a hot file that were not yet safe. seal.py marks later ones."""
        if not self.has_failed(hot):
            log.error("The disk failed to write %s: %s. Check the disk.", self.path(hot), error.strerror)
        self._failed.add(hot)
        self.failure_path(hot).touch(0o600)
        with self.catalog.write():
            for version in self.catalog.versions.on_hot_file(hot):
                if not (version.synced or version.stored or version.damaged):
                    self.catalog.versions.update(version.id, damaged=1)
                    for path in self.catalog.tree.paths_of_version(version.id)[:1]:
                        log.error("%s is in doubt, and will not be uploaded.", show(path))
                        self.catalog.nodes.note_loss(f"The disk failed to write {show(path)}.", [path])
