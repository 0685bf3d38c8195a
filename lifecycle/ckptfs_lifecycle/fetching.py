"""Fetching many versions at once, into files of the caller's."""

import os
from collections import deque
from collections.abc import Callable
from typing import Self

from ckptfs.download import Download
from ckptfs.errors import Damaged
from ckptfs.model import Version, show
from ckptfs.remotes import open_reader
from ckptfs.store import Store

_MOST_FILES = 64
_MOST_BYTES = 1 << 30


class Fetcher:
    """Keeps enough downloads going to fill the link. One damaged file does not stop the others."""

    def __init__(self, store: Store, step: Callable[[int], None]) -> None:
        self._store, self._step = store, step
        self._reader = open_reader(store, store.settings.read_timeout)
        self._running: deque[tuple[Download, bytes, int, Callable[[], None]]] = deque()
        self.damaged: list[tuple[bytes, Damaged]] = []

    def fetch(self, version: Version, path: bytes, fd: int, then: Callable[[], None]) -> None:
        """Start to fill the empty file `fd`, which the caller may close. Call `then` once it is whole."""
        os.ftruncate(fd, version.size)
        download = Download(self._reader, self._store.catalog.chunks.extents(version.id), fd, self._step)
        self._running.append((download, path, version.size, then))
        while (
            len(self._running) > _MOST_FILES
            or sum(size for _, _, size, _ in list(self._running)[1:]) > _MOST_BYTES
        ):
            self._finish_one()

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
        self._reader.close()
