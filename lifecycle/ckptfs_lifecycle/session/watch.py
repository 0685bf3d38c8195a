"""Look at a volume again and again from one process, whether or not it is mounted here, or exists yet."""

import os
from collections.abc import Mapping
from pathlib import Path

from ckptfs.catalog.load import loader
from ckptfs.errors import UsageError
from ckptfs.model import ROOT
from ckptfs.progress import Notify
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store, is_store
from ckptfs_lifecycle.session import attach, stores
from ckptfs_lifecycle.session.follower import Follower


class Watch:
    """Gives the newest view of a volume: the store at `path` while that is current, else a temporary one.

    So it takes no lock, and changes no store that a mount may be about to use.
    """

    def __init__(self, path: Path | None, flags: Mapping[str, object], tell: Notify) -> None:
        self._path, self._flags, self._tell = path, flags, tell
        self._pid = os.getpid()
        self._own: Store | None = None
        self._primary: Repository | None = None
        self._scratch: Store | None = None
        self._follower: Follower | None = None
        self.absence = ""
        """Why the last look found no volume."""

    @property
    def is_inherited(self) -> bool:
        """Whether another process opened it. After a fork it may be neither used nor closed."""
        return self._pid != os.getpid()

    @property
    def interval(self) -> float:
        """How many seconds to leave between two looks."""
        store = self._own or self._scratch
        assert store is not None
        return store.settings.follow_interval

    def look(self) -> Store | None:
        """Return a store that shows the newest snapshot, or None if there is none yet."""
        if (own := self.own_store()) and self._is_current(own):
            return own
        if self._scratch is None:
            flags, config = stores.same_remotes(own) if own else (dict(self._flags), None)
            flags = stores.remote_alone(None if own else self._path, flags) or flags
            self._scratch = stores.new_scratch(flags | {"prefetch": False}, config)
        if self._follower:
            self._follower.follow()
            self._scratch.refresh_settings()
        elif self._attach(self._scratch):
            self._follower = Follower(self._scratch)
        return self._scratch if self._follower else None

    def require(self) -> Store:
        """Like `look`, but the volume must be there."""
        if (store := self.look()) is None:
            raise UsageError(self.absence)
        return store

    def own_store(self) -> Store | None:
        """Return the store at `path`. Where a remote was given too, it need not exist yet."""
        path, flags = self._path, self._flags
        if (self._own is None or self._own.has_private_catalog) and stores.remote_alone(path, flags):
            if self._own:  # Its sessions would keep the server running.
                self._own.catalog.close()
            self._own = None
            return None
        if self._own is None and path and (is_store(path) or flags.get("catalog") or not flags.get("remote")):
            self._own = stores.open_store(path, flags, create=bool(flags.get("catalog")))
            self._own.keyring.check()
        return self._own

    def _is_current(self, own: Store) -> bool:
        if own.catalog.tree.inode(ROOT) is None:
            return False
        if own.catalog.shared or own.is_mounted:
            return True
        if self._follower or loader.last_snapshot(own.catalog) is None:
            return False
        self._primary = self._primary or attach.require_volume(own, primary(own), self._tell)
        return not attach.newer_snapshot(own, self._primary)

    def _attach(self, scratch: Store) -> bool:
        try:
            repository = attach.open_volume(scratch, self._tell)
        except (attach.NoVolume, NoSuchRoot) as error:
            self.absence = str(error)
            return False
        if not attach.newer_snapshot(scratch, repository):
            self.absence = f"The volume in {repository.url} has no snapshot yet."
            return False
        attach.catch_up(scratch, repository, self._tell)
        return True

    def close(self) -> None:
        if self.is_inherited:
            return
        own, scratch, self._own, self._scratch, self._follower = self._own, self._scratch, None, None, None
        if own:
            own.catalog.close()
        if scratch:
            stores.discard(scratch)
