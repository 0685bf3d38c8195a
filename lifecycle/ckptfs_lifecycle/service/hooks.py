"""The decisions about checkpoints, space and durability that the file system leaves to this layer."""

import logging
import os
import time

from ckptfs.catalog.state import FENCED
from ckptfs.errors import Damaged, Fenced
from ckptfs.model import Inode, split
from ckptfs.repository.generation import State
from ckptfs.store import seal
from ckptfs.store.contents import Contents
from ckptfs.store.deadlines import for_drain
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.finding import Finder, is_captured
from ckptfs_lifecycle.checkpoints.guard import freeze_before_losing
from ckptfs_lifecycle.checkpoints.pointing import pointers_in
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.heal.healer import set_aside_damaged
from ckptfs_lifecycle.hot_tier.tier import HotTier
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.service.config import ConfigWatcher

log = logging.getLogger(__name__)
_LAYOUTS_SECONDS = 1.0
"""How often, at most, the catalog is asked whether the volume's layouts have changed."""


class MountHooks:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._config = ConfigWatcher(store, local_only=True)
        self._hot_tier = HotTier(store)
        self._layouts_at = time.monotonic()

    @property
    def _layouts(self) -> Layouts:
        if time.monotonic() - self._layouts_at > _LAYOUTS_SECONDS:
            self._layouts_at = time.monotonic()
            self._store.refresh_settings()
        return Layouts(self._store.settings.layouts)

    def admit(self) -> None:
        if fenced := self._catalog.get(FENCED):
            raise Fenced(fenced)
        self._hot_tier.admit()

    def before_losing(self, inode: Inode, path: bytes | None = None, to: bytes | None = None) -> None:
        freeze_before_losing(self._store, self._layouts, inode, path, to)

    def make_room(self, size: int) -> None:
        self._hot_tier.make_room(size)

    def damaged(self, version: int) -> None:
        self._catalog.versions.update(version, damaged=1)
        if not self._store.settings.read_only:
            set_aside_damaged(self._store, version, log.warning)

    @property
    def waits_for_remote(self) -> bool:
        self._config.refresh()
        return self._store.settings.durability == "remote"

    def completed(self, inode: int) -> None:
        """Wait until everything is durable, if this file completed a checkpoint or points to one."""
        store, catalog = self._store, self._catalog
        with catalog.write():
            found, paths = catalog.tree.inode(inode), catalog.tree.paths(inode)
            if found is None or not paths or (found.work and not found.closed_at):
                return  # Its close() is still to come.
            run, name = split(paths[0])
            checkpoint = Finder(store, self._layouts).locate(paths[0], found)
            if not (checkpoint or found.target or Layouts.is_pointer_name(os.fsdecode(name))):
                return
            if found.work and not is_captured(store, found):
                seal.capture(store.hot_files, found)
        if checkpoint:
            survey(store)
            history = catalog.generations.at(os.fsencode(checkpoint.path))
            due = any(
                g.state is State.CURRENT or (g.visible and code_of(g.info.fault) is FaultCode.UPLOADING)
                for g in history
            )
        else:
            with Contents(store) as contents:
                due = any(os.fsencode(p.name) == name and p.target for p in pointers_in(store, contents, run))
        try:
            if due:
                sync.wait_for_mover(store, for_drain(store), own_runs=True)
        except Damaged:  # A node has died. That is no error here if this checkpoint is durable all the same.
            if not checkpoint or not any(
                g.state is State.CURRENT and ranking.is_durable(catalog, g)
                for g in catalog.generations.at(os.fsencode(checkpoint.path))
            ):
                raise
