"""Opens a store's remotes."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ckptfs.remote import RemoteSpec
from ckptfs.repository.repository import Repository
from ckptfs.store.sources import RETRY_TIMEOUT as RETRY_TIMEOUT
from ckptfs.store.sources import SHORT_RETRY_TIMEOUT as SHORT_RETRY_TIMEOUT
from ckptfs.store.store import Store

if TYPE_CHECKING:
    from ckptfs.data.read.reader import ChunkReader

_BASE_BYTES = 24 << 20
_SHARED_STREAMS = 16
"""Each stream may take a connection to a cluster's catalog, which all nodes share."""


def open_repository(
    store: Store,
    spec: RemoteSpec,
    *,
    retry_timeout: float = RETRY_TIMEOUT,
    create: bool = False,
    cancel: threading.Event | None = None,
) -> Repository:
    """Open a remote with the key of the store's volume. Without that, its packs would pass for damaged."""
    key = store.keyring.volume_key
    return Repository.open(spec, key, retry_timeout=retry_timeout, create=create, cancel=cancel)


def primary(
    store: Store,
    *,
    retry_timeout: float = RETRY_TIMEOUT,
    create: bool = False,
    cancel: threading.Event | None = None,
) -> Repository:
    first = store.remote_specs()[0]
    return open_repository(store, first, retry_timeout=retry_timeout, create=create, cancel=cancel)


def open_reader(store: Store, retry_timeout: float = RETRY_TIMEOUT) -> "ChunkReader":
    """Open a reader that falls back from the primary to the replicas, and waits only if none can serve it."""
    from ckptfs.data.read.reader import ChunkReader

    settings = store.settings
    return ChunkReader(store.catalog.chunks, store.sources(retry_timeout), settings.threads, settings.memory)


def pack_streams(store: Store, sizes: Iterable[int]) -> int:
    """Return how many packs of these sizes may be read whole at a time, each with a group of its bases."""
    fit = store.settings.memory // (max(sizes, default=0) + _BASE_BYTES)
    return max(1, min(fit, _SHARED_STREAMS) if store.catalog.shared else fit)
