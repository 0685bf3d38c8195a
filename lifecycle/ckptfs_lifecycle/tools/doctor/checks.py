"""Run every check in turn. No store, volume or lease is made or changed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptfs.catalog import integrity, sqlite
from ckptfs.catalog.address import require_driver
from ckptfs.catalog.private_programs import find_programs
from ckptfs.catalog.state import FENCED, MOUNT, VOLUME
from ckptfs.config import catalog_address
from ckptfs.config.settings import Settings, load_settings
from ckptfs.errors import CkptfsError
from ckptfs.linux import mounttable
from ckptfs.remote import RemoteSpec
from ckptfs.repository.encryption import VolumeKey
from ckptfs.repository.generation import State
from ckptfs.store.store import Store, is_store
from ckptfs_lifecycle.session import store_paths, stores
from ckptfs_lifecycle.tools.doctor import machine, remotes
from ckptfs_lifecycle.tools.doctor.findings import Finding


class _StoreInfo(NamedTuple):
    settings: Settings
    remotes: tuple[RemoteSpec, ...]
    catalog: Finding
    volume: str | None = None
    largest_checkpoint: int = 0
    volume_key: VolumeKey | None = None


def choose_store(path: str | None, given: str | None, flags: Mapping[str, object]) -> Path:
    """Return the store that a mount with these options has, or would have."""
    urls = flags.get("remote")
    if given:
        return store_paths.absolute(given)
    if path:
        mount = mounttable.ckptfs_containing(place := store_paths.absolute(path))
        return store_paths.store_for_mount(mount.directory if mount else place, None)
    if isinstance(urls, list) and urls:
        return Path(
            store_paths.store_mounted_on(urls[0])
            or store_paths.default_store(Path("/mnt/ckpt")).with_name("new")
        )
    return store_paths.locate(None, None, has_remote=False)[0] or store_paths.default_store()


def examine(path: Path, flags: Mapping[str, object], mount_point: str | None = None) -> Iterator[Finding]:
    """Check the store at `path`, or the place where it is to be."""
    known = _read_store(path, flags)
    if known.settings.fuse:
        place = store_paths.absolute(mount_point) if mount_point else None
        yield from machine.check_fuse(path, known.settings, place)
        yield machine.check_exit_codes()
    else:
        yield Finding("fuse", "skip", "`ckptfs run --no-fuse` does not need it.")
    yield from machine.check_disk(path, known.largest_checkpoint)
    yield known.catalog
    yield from _check_remotes(path, known)
    yield machine.check_gpu(known.settings)


def _read_store(path: Path, flags: Mapping[str, object]) -> _StoreInfo:
    settings = load_settings(path / "config.toml", flags)
    if stores.needs_private_catalog(path, flags) and not (path / "catalog.db").exists():
        settings = load_settings(path / "config.toml", stores.with_remembered(path, flags))
        return _StoreInfo(settings, settings.remotes, _check_hosting(settings))
    if not is_store(path) and settings.catalog:
        return _StoreInfo(settings, settings.remotes, _check_server(settings.catalog))
    if not is_store(path):
        return _StoreInfo(settings, settings.remotes, _check_library())
    try:
        with stores.open_store(path, flags) as store:
            integrity.check_pages(store.catalog)
            sizes = (g.info.size for g in store.catalog.generations.in_state(State.CURRENT))
            volume = store.catalog.get(VOLUME)
            key = None
            with suppress(CkptfsError):  # The remote's finding says what is wrong with the key.
                key = None if settings.key else store.keyring.volume_key()
            return _StoreInfo(
                store.settings,
                store.remote_specs(),
                _check_catalog(store),
                volume,
                max(sizes, default=0),
                key,
            )
    except CkptfsError as error:
        return _StoreInfo(settings, settings.remotes, Finding.of_error("catalog", error))


def _check_library() -> Finding:
    try:
        sqlite.check_library()
    except CkptfsError as error:
        return Finding.of_error("catalog", error)
    return Finding("catalog", "skip", "There is none yet. A mount makes it.")


def _check_hosting(settings: Settings) -> Finding:
    try:
        require_driver()
        programs, address = find_programs(), catalog_address.of_this_node(settings.catalog_address)
    except CkptfsError as error:
        return Finding.of_error("catalog", error)
    found = f"This node could serve it on {address}, with PostgreSQL {programs.version}"
    return Finding("catalog", "ok", f"{found} from {programs.directory}.")


def _check_server(url: str) -> Finding:
    try:
        return Finding("catalog", "ok", f"{integrity.check_server(url)} answers, and may be written to.")
    except CkptfsError as error:
        return Finding.of_error("catalog", error)


def _check_catalog(store: Store) -> Finding:
    if store.is_mounted:
        store.catalog.nodes.check()
    if store.is_mounted and (fenced := store.catalog.get(FENCED)):
        return Finding.of_error("catalog", CkptfsError(fenced))
    mount = f"is mounted on {store.catalog.get(MOUNT)['directory']}" if store.is_mounted else "is not mounted"
    return Finding("catalog", "ok", f"It is sound, and {mount}.")


def _check_remotes(store: Path, known: _StoreInfo) -> Iterator[Finding]:
    specs, volume = known.remotes, known.volume
    if not specs and known.catalog.state == "fail":
        yield Finding("remote", "skip", "The catalog names it, and cannot be read. Pass --remote.")
    elif all(Path(spec.url).is_relative_to(store) for spec in specs):
        found = "There is none outside the store, so checkpoints will not survive the node."
        yield Finding(
            "remote", "warn", found, "Pass --remote with a bucket, or a directory on other storage."
        )
    keys = remotes.Keys(known.settings.key, known.volume_key)
    for index, spec in enumerate(specs):
        if index == 1 and volume is None:
            volume = remotes.volume_in(specs[0])
        yield from remotes.check_remote(
            spec, volume, keys, is_primary=not index, write=not known.settings.read_only
        )
