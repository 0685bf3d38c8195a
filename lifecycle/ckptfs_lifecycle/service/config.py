"""Applying changes in config.toml to a live mount."""

import logging
import os
from dataclasses import replace

from ckptfs.config.settings import load_settings
from ckptfs.errors import UsageError
from ckptfs.store.hot_repair import stamp
from ckptfs.store.store import Store
from ckptfs_lifecycle.service.process import MOUNTED_CONFIG

log = logging.getLogger(__name__)


def accept_config(store: Store) -> None:
    """Validate and apply config.toml, and keep a copy for the processes that start later."""
    settings = load_settings(store.config_path, store.flags)
    text = store.config_path.read_bytes() if store.config_path.exists() else b""
    kept = store.path / MOUNTED_CONFIG
    if not kept.exists() or kept.read_bytes() != text:
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_bytes(text)
        draft.replace(kept)
    store.settings = settings


class ConfigWatcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: object = ()
        self.problem: str | None = None
        """Why config.toml is being ignored, if it is."""

    def refresh(self) -> None:
        now = stamp(self._store.config_path)
        if now == self._seen:
            return
        self._seen, remotes = now, self._store.settings.remotes
        try:
            accept_config(self._store)
            self._store.settings = replace(self._store.settings, remotes=remotes)  # These need a new mount.
            self.problem = None
        except (UsageError, OSError) as error:
            self.problem = str(error)
            log.error("Keeping the earlier settings. %s", error)
