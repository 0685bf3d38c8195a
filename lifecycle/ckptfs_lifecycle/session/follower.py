"""Keeping a read-only mount up to date with new snapshots. With `prefetch` it is a warm standby."""

import logging
import threading
import time
from functools import cache, partial

from ckptfs.catalog.load import loader
from ckptfs.catalog.state import ATTEMPTED, ERROR
from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.model import join
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository.repository import Repository
from ckptfs.store.confirm import confirm_packs, load_for_damage
from ckptfs.store.remotes import open_repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.hot_tier.eviction import newest_good
from ckptfs_lifecycle.hot_tier.tier import HotTier
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.adopt import adopt

log = logging.getLogger(__name__)
_RETRY_SECONDS = 60


class Follower:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._open = cache(partial(open_repository, store))
        self._is_confirmed = True
        self._standby = Standby(store)
        self._prefetching: threading.Thread | None = None

    def follow(self) -> None:
        """Load the newest snapshot if there is a new one. The mover calls this every `follow_interval`."""
        repository, key = self._find_newer()
        if key:
            self._is_confirmed = False
            snapshot, found, shared = loader.fetch_changes(self._catalog, repository, key)
            adopt(self._store, repository, snapshot, found, log.warning, shared)
        if not self._is_confirmed:
            confirm_packs(self._store, repository)
            load_for_damage(self._store)
            self._store.collect_garbage()
            self._is_confirmed = True
        if self._catalog.get(ERROR):
            self._catalog.set(ERROR, None)
        if self._store.settings.prefetch and not (self._prefetching and self._prefetching.is_alive()):
            self._prefetching = threading.Thread(target=self._standby.warm, name="standby", daemon=True)
            self._prefetching.start()

    def _find_newer(self) -> tuple[Repository, str | None]:
        """Return the first remote that answers, and the key of its newest snapshot if that is new."""
        errors = []
        for spec in self._store.remote_specs():
            try:
                repository = self._open(spec)
                return repository, attach.newer_snapshot(self._store, repository)
            except (Unreachable, NoSuchRoot) as error:
                errors.append(error)
        raise errors[0]


class Standby:
    """Keeps each run's newest good checkpoint in the hot tier, for as many runs as fit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tier = HotTier(store)
        self._chosen_for: object = None
        self._checkpoints: list[dict[int, bytes]] = []
        self._resume_at = 0.0

    def warm(self) -> None:
        catalog = self._store.catalog
        if (snapshot := catalog.get(ATTEMPTED)) != self._chosen_for:
            self._chosen_for, self._resume_at = snapshot, 0
            self._checkpoints = [
                {version: join(g.path, name) for name, version in g.versions().items()}
                for g in newest_good(catalog)
            ]
        if time.monotonic() < self._resume_at:
            return
        keep: set[int] = set()
        for files in self._checkpoints:
            try:
                if self._fetch(files, keep | files.keys()):
                    keep |= files.keys()
                    continue
            except (CkptfsError, OSError) as error:
                log.warning("Prefetching stopped: %s", error)
            self._resume_at = time.monotonic() + _RETRY_SECONDS

    def _fetch(self, files: dict[int, bytes], keep: set[int]) -> bool:
        """Fetch a checkpoint, and return whether there was room. The versions in `keep` are not evicted."""
        store, find = self._store, self._store.catalog.versions.find
        with store.catalog.read():
            cold = prefetcher.cold({found: name for number, name in files.items() if (found := find(number))})
        if not cold:
            return True
        if prefetcher.footprint(store.catalog, filter(None, map(find, keep))) > self._tier.capacity():
            return False
        if not self._tier.make_room(prefetcher.footprint(store.catalog, cold), keep):
            return False
        prefetcher.fetch(store, cold)
        return True
