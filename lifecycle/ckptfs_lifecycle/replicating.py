"""Keeping the other remotes like the primary."""

from typing import Any

from ckptfs.remote import RemoteSpec
from ckptfs.store import Store


class Replicator:
    def __init__(self, store: Store, spec: RemoteSpec) -> None:
        self._store, self._spec = store, spec

    def catch_up(self) -> None:
        """Called by the mover four times a second, on a thread for this replica alone."""


def lags(store: Store) -> list[dict[str, Any]]:
    """For each replica: its `url`, its `lag` in seconds (None before its first snapshot), and its `error`."""
    return []
