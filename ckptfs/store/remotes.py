"""A store's way to its remotes."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptfs.catalog.state import REMOTES
from ckptfs.errors import CkptfsError, Damaged, Unreachable, UsageError
from ckptfs.remote import Buffer, ObjectInfo, Remote, RemoteSpec, open_remote
from ckptfs.remote.base import NoSuchRoot
from ckptfs.store.store import Store

if TYPE_CHECKING:
    from ckptfs.data.read.reader import ChunkReader

RETRY_TIMEOUT = 10.0
SHORT_RETRY_TIMEOUT = 1.0
"""The patience with a remote that there is an alternative to."""


def primary(
    store: Store,
    *,
    retry_timeout: float = RETRY_TIMEOUT,
    create: bool = False,
    cancel: threading.Event | None = None,
) -> Remote:
    return open_remote(store.remote_specs()[0], retry_timeout=retry_timeout, create=create, cancel=cancel)


def specs_in_use(store: Store) -> list[RemoteSpec]:
    """The primary and the replicas. Beside a mount they are the mount's, whatever was asked for since."""
    asked = {spec.url: spec for spec in store.remote_specs()}
    urls = (store.is_mounted and store.catalog.get(REMOTES)) or asked
    return [asked.get(url) or RemoteSpec(url) for url in urls]


def open_reader(store: Store, retry_timeout: float = RETRY_TIMEOUT) -> "ChunkReader":
    """A reader that falls back from the primary to the replicas, and waits only if none can serve it."""
    from ckptfs.data.read.reader import ChunkReader

    first, *replicas = specs_in_use(store)
    if not replicas:
        return ChunkReader(store.catalog.chunks, [open_remote(first, retry_timeout=retry_timeout)])
    remotes = [open_remote(first, retry_timeout=min(retry_timeout, SHORT_RETRY_TIMEOUT))]
    for spec in replicas:
        with suppress(UsageError):  # Such as a profile that this user lacks.
            remotes.append(open_remote(spec, retry_timeout=min(retry_timeout, SHORT_RETRY_TIMEOUT)))
    return ChunkReader(store.catalog.chunks, [*remotes, _FailoverRemote(remotes, retry_timeout)])


class _FailoverRemote:
    """A reader's last resort: it asks the remotes in turn until one is back."""

    def __init__(self, remotes: Sequence[Remote], retry_timeout: float) -> None:
        self._remotes, self._retry_timeout = remotes, retry_timeout
        self.url, self._first = remotes[0].url, remotes[0]

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        deadline = time.monotonic() + self._retry_timeout
        while True:
            errors: list[CkptfsError] = []
            for remote in self._remotes:
                try:
                    return remote.get(key, offset, length)
                except CkptfsError as error:
                    errors.append(error)
            passing = any(isinstance(e, Unreachable) and not isinstance(e, NoSuchRoot) for e in errors)
            if not passing or time.monotonic() >= deadline:
                raise min(errors, key=lambda error: isinstance(error, Damaged))

    def put(self, key: str, data: Buffer, *, exclusive: bool = False) -> None:
        self._first.put(key, data, exclusive=exclusive)

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        return self._first.list(prefix, start_after)

    def delete(self, key: str) -> None:
        self._first.delete(key)
