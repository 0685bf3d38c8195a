"""The volume that a command line names, and the ways in which a command opens it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckptfs.catalog.state import SNAPSHOT
from ckptfs.errors import Unreachable, UsageError
from ckptfs.store.store import Store
from ckptfs_cli.output import tell
from ckptfs_lifecycle.session import auto_catalog, store_paths, stores


@dataclass
class Target:
    """The store, remote and settings that the command line selects."""

    store: str | None
    flags: dict[str, object]
    default_remote: str | None = None
    """The remote in CKPTFS_REMOTE or `--config`. If this node has it mounted, commands use that store."""
    store_is_default: bool = False
    """The store is from CKPTFS_STORE, so the mount that contains a given path takes precedence."""

    def store_for(self, path: str | None) -> str | None:
        """Return the store that was given, unless `path` is in the mount of another."""
        if path and self.store and (other := store_paths.other_store_at(path, self.store)):
            if self.store_is_default:
                return str(other)
            if os.path.isabs(path):
                raise UsageError(f"{path} is in the mount of the store {other}. Leave --store out.")
        return self.store

    @property
    def _has_remote(self) -> bool:
        return bool(self.flags.get("remote"))

    def locate(self, path: str | None) -> tuple[Path | None, bytes]:
        """Return the store, or None for a remote alone, and `path` from the volume's root."""
        found = store_paths.locate(path, self.store_for(path), has_remote=self._has_remote)
        if (
            found[0] is None
            and self.default_remote
            and (store := store_paths.store_mounted_on(self.default_remote))
        ):
            return store_paths.locate(path, store, has_remote=True)
        return found

    @contextmanager
    def reading(self, path: str | None = None) -> Iterator[tuple[Store, bytes]]:
        """Yield a store that shows the newest snapshot, and `path` in it. It may be a temporary store."""
        store_path, inside = self.locate(path)
        with stores.reading(store_path, self.flags, tell) as store:
            yield store, inside

    @contextmanager
    def caught_up(self, path: str | None = None) -> Iterator[tuple[Store, bytes]]:
        """Like `reading`, but update the store itself, for a command that changes its hot files."""
        store_path, inside = self.locate(path)
        if store_path and stores.remote_alone(store_path, self.flags):
            from ckptfs_lifecycle.session.writer import writer

            with self.with_own_files(path) as (store, inside), writer(store, tell):
                yield store, inside
            return
        with stores.caught_up(store_path, self.flags, tell) as store:
            yield store, inside

    @contextmanager
    def reading_or_cached(self, path: str | None = None) -> Iterator[tuple[Store, bytes]]:
        """Like `reading`, but in an outage fall back on the store's own catalog."""
        with ExitStack() as stack:
            try:
                found = stack.enter_context(self.reading(path))
            except Unreachable as error:
                found = stack.enter_context(self.opened(path))
                if found[0].catalog.get(SNAPSHOT) is None:
                    raise
                tell(f"{error} Going by what the store knows.")
            yield found

    @contextmanager
    def opened(self, path: str | None = None, *, create: bool = False) -> Iterator[tuple[Store, bytes]]:
        """Yield the store as it is, and `path` in it. The caller brings it up to date, as `writer` does."""
        store_path, inside = self.locate(path)
        with stores.opened(store_path, self.flags, create=create or self._has_remote) as store:
            yield store, inside

    @contextmanager
    def with_own_files(self, path: str | None, *, create: bool = False) -> Iterator[tuple[Store, bytes]]:
        """Like `opened`, for a writer that needs the store itself. A private catalog is started for it."""
        store_path, inside = self.locate(path)
        with auto_catalog.with_own_files(store_path, self.flags, tell, create=create) as store:
            yield store, inside
