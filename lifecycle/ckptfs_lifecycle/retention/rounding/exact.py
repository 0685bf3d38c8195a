"""Read the exact files of a save, from hot files where they are sound and else from the remotes."""

import threading
from collections import OrderedDict
from functools import partial

from ckptfs.errors import Cancelled
from ckptfs.formats.base import Source
from ckptfs.model import show
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store
from ckptfs.store.version_file import VersionFile
from ckptfs.store.version_stream import VersionStream
from ckptfs_lifecycle.checkpoints.moving import Changed

_OPEN_FILES = 3
"""Each keeps what it has read ahead."""


class ExactFiles:
    """Reads a save's files. It uses no disk space, so it never competes with a save. Thread-safe."""

    def __init__(self, store: Store, cancel: threading.Event | None) -> None:
        self._store, self._cancel, self._reader = store, cancel, open_reader(store)
        self._open = OrderedDict[int, VersionFile]()
        self._lock = threading.Lock()

    def source(self, version: int, path: bytes) -> Source:
        if (found := self._store.catalog.versions.find(version)) is None:  # A dry run keeps nothing from gc.
            raise Changed(f"{show(path)} has just been deleted.")
        return Source(partial(self._read, version, path), found.size)

    def rewind(self) -> None:
        """Begin another pass. A file reads ahead only of what it has not yet seen."""
        with self._lock:
            self._open.clear()

    def close(self) -> None:
        self._reader.close()

    def _read(self, version: int, path: bytes, offset: int, length: int) -> bytes:
        if self._cancel and self._cancel.is_set():
            raise Cancelled("Rounding was cancelled.")
        with self._lock:
            file = self._open.pop(version, None)
            file = file or VersionFile(VersionStream(self._store, self._reader, version, path))
            self._open[version] = file
            if len(self._open) > _OPEN_FILES:
                self._open.popitem(last=False)
            file.seek(offset)
            return file.read(length) or b""
