"""Downloads many versions at once, into files that the caller has opened."""

import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

from ckptfs.data.read.download import Download, write_at
from ckptfs.data.read.spans import GROUP_BYTES
from ckptfs.errors import CkptfsError, Damaged
from ckptfs.model import Version, show
from ckptfs.repository.chunks import Extent
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store

_MAX_FILES = 128  # Of large files, and again of small ones. Each holds a descriptor.
_MAX_BYTES = 1 << 30
_SMALL_BYTES = 1 << 20


class _Small(NamedTuple):
    """A file that waits for its neighbours, since one request can fetch them all."""

    path: bytes
    size: int
    extents: list[Extent]
    fd: int
    then: Callable[[], None]


class Fetcher:
    """Keeps enough downloads going to fill the link. One damaged file does not stop the others."""

    def __init__(self, store: Store, step: Callable[[int], None]) -> None:
        self._store, self._step = store, step
        self._reader = open_reader(store, store.settings.read_timeout)
        self._most_files = min(_MAX_FILES, self._reader.window.most)  # That follows `ulimit -n`.
        self._running: deque[tuple[Download, bytes, int, Callable[[], None]]] = deque()
        self._small: list[_Small] = []
        self.damaged: list[tuple[bytes, Damaged]] = []

    def fetch(self, version: Version, path: bytes, fd: int, then: Callable[[], None]) -> None:
        """Start to fill the empty file `fd`, which the caller may close. Call `then` once it is whole."""
        os.ftruncate(fd, version.size)
        try:
            extents = self._reader.extents(version.id)
        except Damaged as error:
            self.damaged.append((path, error))
            return
        if version.size <= _SMALL_BYTES:
            self._small.append(_Small(path, version.size, extents, os.dup(fd), then))
            if len(self._small) >= self._most_files or sum(each.size for each in self._small) >= GROUP_BYTES:
                self._fetch_small()
            return
        download = Download(self._reader, extents, fd, self._step)
        self._running.append((download, path, version.size, then))
        most_bytes = max(_MAX_BYTES, self._reader.memory)
        while (
            len(self._running) > self._most_files
            or sum(size for _, _, size, _ in list(self._running)[1:]) > most_bytes
        ):
            self._finish_one()

    def _fetch_small(self) -> None:
        extents = [extent for file in self._small for extent in file.extents]
        files = [file for file in self._small for _ in file.extents]
        damage: dict[int, Damaged] = {}
        for position, data in self._reader.fetch_extents(extents, range(len(extents)), local=True):
            if isinstance(data, Damaged):
                damage[files[position].fd] = data
            elif isinstance(data, CkptfsError):
                raise data
            else:
                write_at(files[position].fd, data, extents[position].offset)
        while self._small:
            file = self._small.pop(0)
            os.close(file.fd)
            if file.fd in damage:
                self.damaged.append((file.path, damage[file.fd]))
            else:
                self._step(file.size)
                file.then()

    def _finish_one(self) -> None:
        download, path, _, then = self._running[0]
        try:
            download.wait()
            then()
        except Damaged as error:
            download.cancel()
            self.damaged.append((path, error))
        self._running.popleft()

    def finish(self) -> None:
        self._fetch_small()
        while self._running:
            self._finish_one()

    def raise_if_damaged(self) -> None:
        if self.damaged:
            (path, error), others = self.damaged[0], len(self.damaged) - 1
            raise Damaged(
                f"{show(path)}{f' and {others} more' if others else ''} could not be fetched. {error}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for download, *_rest in self._running:
            download.cancel()
        for file in self._small:
            os.close(file.fd)
        self._reader.close()
