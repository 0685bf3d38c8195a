"""Applying changes in config.toml, and in the volume's settings, to a live mount."""

import logging
import os
from contextlib import suppress
from dataclasses import replace

from ckptfs.config.settings import Settings, load_settings
from ckptfs.errors import Unreachable, UsageError
from ckptfs.repository.repository import Repository
from ckptfs.store.hot_repair import stamp
from ckptfs.store.remotes import primary
from ckptfs.store.store import MOUNTED_CONFIG, Store
from ckptfs.store.volume_settings import fetch_settings

log = logging.getLogger(__name__)


def accept_config(store: Store) -> Settings:
    """Validate config.toml, and keep a copy for the processes that start later."""
    settings = load_settings(store.config_path, store.flags)
    text = store.config_path.read_bytes() if store.config_path.exists() else b""
    kept = store.path / MOUNTED_CONFIG
    if not kept.exists() or kept.read_bytes() != text:
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_bytes(text)
        draft.replace(kept)
    return settings


class ConfigWatcher:
    def __init__(self, store: Store, *, local_only: bool = False) -> None:
        """With `local_only`, follow a `--config` file through the mover's copy, since its disk may hang."""
        self._store = store
        self._copy = store.path / MOUNTED_CONFIG if local_only and "config" in store.flags else None
        self._seen: object = ()
        self.problem: str | None = None
        """Why config.toml is being ignored, if it is."""

    def refresh(self) -> None:
        store = self._store
        try:
            if (now := stamp(self._copy or store.config_path)) == self._seen:
                return
            self._seen = now
            found = (
                load_settings(self._copy, store.flags, is_copy=True) if self._copy else accept_config(store)
            )
            store.settings = replace(found, remotes=store.settings.remotes)  # These need a new mount.
            self.problem = None
        except (UsageError, OSError) as error:
            if self.problem != str(error):
                log.error("Keeping the earlier settings. %s", error)
            self.problem = str(error)
            if isinstance(error, OSError):  # It may pass with no change to the file.
                self._seen = ()


class VolumeWatcher:
    """Looks in the primary for settings that were changed elsewhere. The catalog passes them on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._primary: Repository | None = None
        self._problem: str | None = store.volume_settings.problem

    def look(self) -> None:
        store = self._store
        with suppress(Unreachable, UsageError):  # Renewing the lease meets the same fault, and reports it.
            self._primary = self._primary or primary(store)
            if fetch_settings(store, self._primary):
                log.info("The volume's settings have changed.")
                store.catalog.changes.make_due()
        if (problem := store.volume_settings.problem) and problem != self._problem:
            log.error("%s", problem)
        self._problem = problem
