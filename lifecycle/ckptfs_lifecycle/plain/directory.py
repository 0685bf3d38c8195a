"""Looking at the plain directory. Paths are from its root, and no link in it is followed."""

import os
import stat
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ckptfs.data.read.check import bad_ranges
from ckptfs.errors import UsageError
from ckptfs.linux import claims
from ckptfs.linux.leases import has_writer
from ckptfs.model import join, lineage, show, split
from ckptfs.store.store import Store, is_on_shared_disk
from ckptfs_lifecycle.layouts import Found, Layouts

DRAFT = b".ckptfs-fetching"
"""Where files are until they have been fetched whole."""
IGNORED = (DRAFT, b"lost+found")
"""Names in the root. The directory may be a whole file system."""
TICK_SECONDS = 0.02
"""A file that is younger could be written again and keep its stamp."""
_BLOCK = 1 << 20

Locate = Callable[[bytes, bool], Found | None]
"""Given a path and whether it is a directory, it returns the checkpoint that is or contains it."""


class Stamp(NamedTuple):
    """What shows that a name has changed."""

    inode: int
    mode: int
    size: int
    mtime: int
    ctime: int
    uid: int
    gid: int

    @classmethod
    def of(cls, found: os.stat_result) -> "Stamp":
        times = found.st_mtime_ns, found.st_ctime_ns
        return cls(found.st_ino, found.st_mode, found.st_size, *times, found.st_uid, found.st_gid)

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


def hold_directory(path: Path, store: Path) -> int:
    """Open a directory and claim it for a store. While it is open, no other directory gets its inode.

    Two stores would each fetch into it and prune it, and take the other's changes for the job's.
    """
    number = 1
    with suppress(OSError):
        found = store.stat()
        number += 1 + zlib.crc32(b"%d %d" % (found.st_dev, found.st_ino))
    claims.claim(fd := os.open(path, os.O_RDONLY | os.O_DIRECTORY), number)
    if claims.has_rival(fd, number):
        os.close(fd)
        raise UsageError(
            f"{path} is already watched by a `ckptfs run --no-fuse` with another store. "
            "Pass the same --store to share it, choose another directory, or wait until that run has ended."
        )
    return fd


class Directory:
    def __init__(self, path: Path) -> None:
        self.path, self._root = path, bytes(path)
        self._has_leases = not is_on_shared_disk(path)
        self.unreadable: dict[bytes, str] = {}
        """What could not be looked at, and why."""

    def __truediv__(self, path: bytes) -> bytes:
        return join(self._root, path)

    def stamp(self, path: bytes) -> Stamp | None:
        """Return None if nothing is there that can be copied: a file, a directory or a symbolic link."""
        try:
            found = Stamp.of(os.lstat(self / path))
        except OSError as error:
            self._note(path, error)
            return None
        return found if found.is_file or found.is_dir or stat.S_ISLNK(found.mode) else None

    def names(self, directory: bytes) -> list[bytes]:
        try:
            return [name for name in os.listdir(self / directory) if directory or name not in IGNORED]
        except OSError as error:
            self._note(directory, error)
            return []

    def _note(self, path: bytes, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            self.unreadable[path] = f"{show(path):.200} cannot be read: {error.strerror}."

    def is_hidden(self, path: bytes) -> bool:
        """Say whether a path may only seem to be gone."""
        return any(above in self.unreadable for above in (b"", *lineage(path)))

    def walk(
        self, top: bytes = b"", entering: Callable[[bytes], object] = lambda _: None
    ) -> Iterator[tuple[bytes, Stamp]]:
        """Yield all at or below `top`, each directory before its contents. `entering` precedes a listing."""
        paths = [top]
        for path in paths:
            if found := self.stamp(path):
                if found.is_dir:
                    entering(path)
                    paths += (join(path, name) for name in self.names(path))
                yield path, found

    def locator(self, layouts: Layouts, also: Callable[[bytes], Iterable[bytes]] = lambda _: ()) -> Locate:
        """Return a function that remembers what it has listed, and so is good for one look.

        `also` gives more paths in a directory, by which a checkpoint is still known while it is deleted.
        """

        @cache
        def names(directory: bytes) -> list[bytes]:
            return sorted({*self.names(directory), *(split(path)[1] for path in also(directory))})

        def has(directory: str, prefix: str) -> bool:
            listed, start = names(os.fsencode(directory)), os.fsencode(prefix)
            return (at := bisect_left(listed, start)) < len(listed) and listed[at].startswith(start)

        return lambda path, is_dir: layouts.locate(os.fsdecode(path), is_dir, has)

    @contextmanager
    def opened(self, path: bytes) -> Iterator[int]:
        fd = os.open(self / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            yield fd
        finally:
            os.close(fd)

    def has_writer(self, path: bytes) -> bool | None:
        """Say whether a process has the file open for writing, or None if the file system cannot tell."""
        return has_writer(self / path) if self._has_leases else None

    def holds(self, path: bytes, store: Store, number: int | None) -> bool:
        """Say whether a file has the bytes of a version. In doubt, it has not."""
        version = store.catalog.versions.find(number)
        with suppress(OSError), self.opened(path) as fd:
            if version is None or version.size != os.fstat(fd).st_size:
                return False
            if version.stored:
                return not bad_ranges(fd, version.size, store.catalog.chunks.extents(version.id))
            if version.hot and not version.damaged:
                with store.hot_files.path(version.hot).open("rb") as hot:
                    return all(
                        os.read(fd, _BLOCK) == hot.read(_BLOCK) for _ in range(0, version.size, _BLOCK)
                    )
        return False
