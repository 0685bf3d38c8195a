"""A read-only mount that follows new snapshots."""

from ckptfs.store import Store


class Follower:
    def __init__(self, store: Store) -> None:
        self._store = store

    def follow(self) -> None:
        """Called by the mover every `follow_interval`."""
