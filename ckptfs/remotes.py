"""A store's way to its remotes, and to the bytes of its versions wherever they are."""

import os
import threading
from functools import cached_property
from typing import TYPE_CHECKING, Self

from ckptfs.errors import Damaged
from ckptfs.model import Version
from ckptfs.remote import Remote, open_remote
from ckptfs.store import Store

if TYPE_CHECKING:
    from ckptfs.reader import ChunkReader

PATIENCE = 10.0


def primary(
    store: Store, *, patience: float = PATIENCE, create: bool = False, cancel: threading.Event | None = None
) -> Remote:
    return open_remote(store.remote_specs()[0], patience=patience, create=create, cancel=cancel)


def open_reader(store: Store, patience: float = PATIENCE) -> "ChunkReader":
    """A reader that falls back from the primary to the replicas."""
    from ckptfs.reader import ChunkReader

    remotes = [open_remote(spec, patience=patience) for spec in store.remote_specs()]
    return ChunkReader(store.catalog.chunks, remotes)


class Contents:
    """Small reads from versions, such as a file's header. It connects only if it has to."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "_reader" in vars(self):
            self._reader.close()

    @cached_property
    def _reader(self) -> "ChunkReader":
        return open_reader(self._store)

    def read(self, version_id: int, offset: int, size: int) -> bytes:
        versions = self._store.catalog.versions
        while True:
            version = versions[version_id]
            size = max(0, min(size, version.size - offset))
            data = self._from_hot(version, offset, size)
            if versions[version_id].hot != version.hot:
                continue  # It was evicted, or a writer took its file over.
            if len(data) == size:
                return data
            if not version.stored:
                raise Damaged("Its only copy was removed or cut short from outside the mount.")
            return self._reader.read(self._store.catalog.chunks.extents(version_id), offset, size)

    def _from_hot(self, version: Version, offset: int, size: int) -> bytes:
        if version.hot is None or not version.complete:
            return b""
        try:
            with self._store.hot_path(version.hot).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except FileNotFoundError:
            return b""
