"""Opening a command's store, or a temporary one that stands in for it. store_paths.py finds it."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ckptfs.catalog.address import AUTO
from ckptfs.catalog.locks import Lock, is_held
from ckptfs.catalog.state import MOUNT, REMOTES, WROTE
from ckptfs.config.paths import named_config
from ckptfs.config.settings import load_settings
from ckptfs.errors import UsageError
from ckptfs.model import ROOT
from ckptfs.progress import Notify
from ckptfs.store.membership import Membership
from ckptfs.store.store import MOUNTED_CONFIG, Store
from ckptfs.text.units import format_size

_FOR_ONE_MOUNT = ("takeover", "foreground", "must_exist")


def open_store(path: Path, flags: Mapping[str, object], *, create: bool = False) -> Store:
    """Open a store. If it is mounted, use the mount's settings, with the command's flags on top.

    The mount's `--config` outlasts it, since what is left to upload needs the same endpoint and encryption.
    """
    store = Store(path, flags, create=create)
    of_mount, is_mounted = store.catalog.get(MOUNT).get("flags", {}), store.is_mounted
    inherited = {
        k: v for k, v in of_mount.items() if k == "config" or (is_mounted and k not in _FOR_ONE_MOUNT)
    }
    if inherited:
        store.flags = inherited | store.flags
        store.settings = load_settings(_config_of(store), store.flags, is_copy=True)
        store.keyring.source = store.settings.key
    asked, known = store.settings.remotes, store.catalog.get(REMOTES)
    if store.is_mounted and asked and asked[0].url != known[0]:
        raise UsageError(f"The store {path} is mounted with the remote {known[0]}. Leave --remote out.")
    return store


def _config_of(store: Store) -> Path:
    """Return the file to read settings from. The mount's `--config` may be gone, or in another container."""
    is_gone = "config" in store.flags and not os.path.exists(store.config_path)
    return store.path / MOUNTED_CONFIG if is_gone else store.config_path


def needs_private_catalog(path: Path, flags: Mapping[str, object]) -> bool:
    """Say whether a store has `--catalog auto` and no mount, so that its catalog may not be running."""
    if not path.is_dir() or (path.stat().st_uid == os.geteuid() and not is_held(path, Lock.MOUNT)):
        known = Membership.read(path) if path.is_dir() else None
        asked = load_settings(path / "config.toml", flags).catalog
        return asked == AUTO or bool(asked is None and known and known.database)
    return False


def with_remembered(path: Path, flags: Mapping[str, object], *, config: bool = True) -> dict[str, object]:
    """Add the remotes and the `--config` that a store last had, which a new private catalog does not know."""
    known, flags = Membership.read(path), dict(flags)
    if config and known and known.config and os.path.exists(known.config) and not named_config(flags):
        flags["config"] = known.config
    if known and known.remotes and not load_settings(path / "config.toml", flags).remotes:
        flags["remote"] = known.remotes
    return flags


def with_config_of(path: Path, flags: Mapping[str, object]) -> dict[str, object]:
    """Return flags with which a scratch store has the settings of the store at `path`."""
    is_own = not named_config(flags) and (path / "config.toml").exists()
    return {**flags, "config": str(path / "config.toml")} if is_own else dict(flags)


def remote_alone(path: Path | None, flags: Mapping[str, object]) -> dict[str, object] | None:
    """Return the flags for a scratch store, if one must stand in for a store that `needs_private_catalog`."""
    if path and not (path / "catalog.db").exists() and needs_private_catalog(path, flags):
        found = with_config_of(path, with_remembered(path, flags))
        if remotes := load_settings(path / "config.toml", found).remotes:
            return found | {"remote": [spec.url for spec in remotes]}
    return None


@contextmanager
def opened(path: Path | None, flags: Mapping[str, object], *, create: bool = False) -> Iterator[Store]:
    """Yield the store at `path`, or with None an empty store that lasts as long as the block."""
    if standing_in := remote_alone(path, flags):
        path, flags = None, standing_in
    if path is not None:
        with open_store(path, flags, create=create) as store:
            store.keyring.check()
            yield store
        return
    with _scratch(flags) as store:
        yield store


@contextmanager
def _scratch(flags: Mapping[str, object], config: Path | None = None) -> Iterator[Store]:
    store = new_scratch(flags, config)
    try:
        yield store
    finally:
        discard(store)


def new_scratch(flags: Mapping[str, object], config: Path | None = None) -> Store:
    """Make an empty store in the temporary directory. The caller must `discard` it."""
    scratch = tempfile.mkdtemp(prefix="ckptfs-")
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, scratch)
        (path := Path(scratch, "store")).mkdir(0o700)
        store = undo.enter_context(Store(path, flags, create=True, config=config, scratch=True))
        store.keyring.check()
        undo.pop_all()
    return store


def discard(scratch: Store) -> None:
    try:
        scratch.catalog.close()
    finally:  # A download that was given up may yet open the catalog, which would make files here.
        scratch.path.rename(scratch.path.with_name("closed"))
        shutil.rmtree(scratch.path.parent)


def same_remotes(store: Store) -> tuple[dict[str, object], Path]:
    """Return the flags and the configuration with which a scratch store reads this store's volume."""
    return {**store.flags, "remote": store.remote_specs(), "key": store.keyring.source}, _config_of(store)


@contextmanager
def reading(path: Path | None, flags: Mapping[str, object], tell: Notify) -> Iterator[Store]:
    """Yield a store to read from. If the remote has newer snapshots, it may be a temporary one.

    The store at `path` is left unchanged if it has files of its own.
    """
    with _opened_to_read(path, flags) as store:
        if not _may_be_stale(store):
            yield store
        elif not (store.catalog.get(WROTE) or any(store.hot_files.dir.iterdir())):
            _catch_up(store, tell)  # It has nothing of its own to lose.
            yield store
        elif _is_current(store, tell):
            yield store
        else:
            waiting = store.catalog.versions.shown_bytes_waiting(own=False)
            own = f" The store has {format_size(waiting)} that was never uploaded." if waiting else ""
            tell(
                f"The store {store.path} is behind the remote, so this shows the remote alone.{own} "
                "Its next mount sets aside whatever only it has."
            )
            with _scratch(*same_remotes(store)) as other:
                _catch_up(other, tell)
                yield other


@contextmanager
def caught_up(path: Path | None, flags: Mapping[str, object], tell: Notify) -> Iterator[Store]:
    """Yield a store that has adopted the remote's newest snapshot, for a command that changes hot files."""
    with _opened_to_read(path, flags) as store:
        if _may_be_stale(store):
            _catch_up(store, tell)
        yield store


@contextmanager
def _opened_to_read(path: Path | None, flags: Mapping[str, object]) -> Iterator[Store]:
    with opened(path, flags, create=bool(flags.get("remote") or flags.get("catalog"))) as store:
        if store.catalog.shared and store.catalog.tree.inode(ROOT) is None:
            raise UsageError("The catalog is empty. Mount it with --remote, or leave --catalog out.")
        yield store


def _may_be_stale(store: Store) -> bool:
    """Say whether the remote may be ahead. A shared catalog is the writer's, so it is never behind."""
    is_new = store.catalog.tree.inode(ROOT) is None
    return not store.catalog.shared and (is_new or (bool(store.settings.remotes) and not store.is_mounted))


def _is_current(store: Store, tell: Notify) -> bool:
    from ckptfs_lifecycle.session import attach

    if store.catalog.tree.inode(ROOT) is None:
        return False
    remote = attach.open_volume(store, tell)
    if attach.newer_snapshot(store, remote):
        return False
    attach.require_not_older(store, remote)
    return True


def _catch_up(store: Store, tell: Notify) -> None:
    from ckptfs_lifecycle.session import attach
    from ckptfs_lifecycle.session.writer import exclusive_use

    with exclusive_use(store, tell) as lock:
        if lock is not None:
            attach.catch_up(store, attach.open_volume(store, tell), tell)
