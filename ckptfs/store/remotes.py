"""Opens a store's remotes."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from ckptfs.catalog.state import REMOTES
from ckptfs.errors import UsageError
from ckptfs.remote import RemoteSpec, open_remote
from ckptfs.remote.failover import FailoverRemote
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store

if TYPE_CHECKING:
    from ckptfs.data.read.reader import ChunkReader

RETRY_TIMEOUT = 10.0
SHORT_RETRY_TIMEOUT = 1.0
"""How long to retry a remote when another one could serve instead."""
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


def specs_in_use(store: Store) -> list[RemoteSpec]:
    """Return the primary and the replicas. While a mount runs, its list overrides the settings."""
    asked = {spec.url: spec for spec in store.remote_specs()}
    urls = (store.is_mounted and store.catalog.get(REMOTES)) or asked
    return [asked.get(url) or store.remote_spec(url) for url in urls]


def open_reader(store: Store, retry_timeout: float = RETRY_TIMEOUT) -> "ChunkReader":
    """Open a reader that falls back from the primary to the replicas, and waits only if none can serve it."""
    from ckptfs.data.read.reader import ChunkReader

    settings = store.settings
    return ChunkReader(
        store.catalog.chunks, _sources(store, retry_timeout), settings.threads, settings.memory
    )


def _sources(store: Store, retry_timeout: float) -> list[Repository]:
    first, *replicas = specs_in_use(store)
    if not replicas:
        return [open_repository(store, first, retry_timeout=retry_timeout)]
    remotes = [open_remote(first, retry_timeout=min(retry_timeout, SHORT_RETRY_TIMEOUT))]
    for spec in replicas:
        with suppress(UsageError):  # Such as a profile that this user lacks.
            remotes.append(open_remote(spec, retry_timeout=min(retry_timeout, SHORT_RETRY_TIMEOUT)))
    every = [*remotes, FailoverRemote(remotes, retry_timeout)]
    return [Repository(remote, store.keyring.volume_key) for remote in every]


def pack_streams(store: Store, sizes: Iterable[int]) -> int:
    """Return how many packs of these sizes may be read whole at a time, each with a group of its bases."""
    fit = store.settings.memory // (max(sizes, default=0) + _BASE_BYTES)
    return max(1, min(fit, _SHARED_STREAMS) if store.catalog.shared else fit)
