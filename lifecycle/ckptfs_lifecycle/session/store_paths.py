"""Finding the store that a path, a mount point or a remote refers to. stores.py opens it."""

import os
from contextlib import suppress
from pathlib import Path

from ckptfs.catalog.state import REMOTES
from ckptfs.config.paths import check_path
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.linux import mounttable
from ckptfs.store import plain
from ckptfs.store.store import Store, is_store


def absolute(path: str | Path) -> Path:
    """Resolve a path's links, except inside a ckptfs mount, which may be dead and whose links are data."""
    path = Path(os.path.abspath(Path(path).expanduser()))
    resolved = Path("/")
    for index, part in enumerate(path.parts[1:], 2):
        if mounttable.ckptfs_at(resolved / part) or mounttable.ckptfs_containing(resolved):
            return resolved.joinpath(part, *path.parts[index:])
        resolved = Path(os.path.realpath(resolved / part))
    return resolved


def default_store(directory: Path | None = None) -> Path:
    """Return the default store of a mount point. Without one, return the only default store that exists."""
    from hashlib import sha256

    check_path("XDG_DATA_HOME", os.environ.get("XDG_DATA_HOME", ""))
    stores = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "ckptfs"
    if directory:
        return absolute(stores / f"{directory.name[:100]}-{sha256(bytes(directory)).hexdigest()[:8]}")
    known = sorted(filter(is_store, stores.glob("*")))
    if len(known) > 1:
        raise UsageError(f"There are several stores in {stores}. Pass --store, or a path inside a mount.")
    return absolute(known[0] if known else stores / "default")


def store_for_mount(directory: Path, given: str | None) -> Path:
    mounted = mounttable.ckptfs_at(directory)
    if given:
        return absolute(given)
    return Path(mounted.source) if mounted else default_store(directory)


def _mounted_stores() -> list[Path]:
    sources = {mount.source for mount in mounttable.ckptfs_mounts()}
    return [Path(source) for source in sorted(sources) if os.access(source, os.W_OK)]


def store_mounted_on(url: str) -> str | None:
    """Return the store of this user's mount of a remote, if there is one."""
    for path in _mounted_stores():
        with suppress(CkptfsError, OSError), Store(path) as store:
            if store.is_mounted and store.catalog.get(REMOTES)[0] == url:
                return str(path)
    return None


def store_serving(directory: Path) -> Path | None:
    """Return the store of a mount point, or of the directory of a `run --no-fuse`."""
    if found := mounttable.ckptfs_at(directory):
        return Path(found.source)
    given = os.environ.get("CKPTFS_STORE")
    known = [*([absolute(given)] if given else []), default_store(directory)]
    return next((store for store in known if plain.directory_of(store) == directory), None)


def _plain_at(place: Path, given: Path | None) -> tuple[Path, Path] | None:
    """Return the store that has served `place` without FUSE, and the directory that it served."""
    for store in [given] if given else map(default_store, (place, *place.parents)):
        if (directory := plain.directory_of(store)) and place.is_relative_to(directory):
            return store, directory
    return None


def _unmounted_at(place: Path) -> tuple[Path, Path] | None:
    """Return the default store of the mount point that `place` is in, and that mount point.

    Any other place on this machine is refused, or a `sync` would succeed for some other store.
    """
    for directory in (place, *place.parents):
        if is_store(store := default_store(directory)):
            return store, directory
    if place.name and os.path.exists(Path(*place.parts[:3])):  # /run/step-1 is a path in the volume.
        raise UsageError(
            f"{place} is not in a ckptfs mount. Mount it, or pass --store or --remote "
            "and give any path from the volume's root."
        )
    return None


def other_store_at(path: str, store: str) -> Path | None:
    """Return the store of the mount that contains `path`, unless it is `store` or is not visible here."""
    if (mount := mounttable.ckptfs_containing(absolute(path))) and os.path.exists(mount.source):
        ours = absolute(store)
        return None if os.path.exists(ours) and ours.samefile(mount.source) else Path(mount.source)
    return None


def locate(path: str | None, given: str | None, *, has_remote: bool) -> tuple[Path | None, bytes]:
    """Return the store that a command refers to, if any, and `path` relative to the volume's root."""
    store = absolute(given) if given else None
    place = absolute(path or ".")
    is_absolute = os.path.isabs(path or "")
    may_be_local = is_absolute or store or not has_remote

    def below(top: Path) -> bytes:
        return os.fsencode("/".join(place.relative_to(top).parts) if path else "")

    mount = mounttable.ckptfs_containing(place) if may_be_local else None
    if mount and store in (None, Path(mount.source)):
        return Path(mount.source), below(mount.directory)
    if may_be_local and (served := _plain_at(place, store)):
        return served[0], below(served[1])
    if store is None and not has_remote:
        if is_absolute and (unmounted := _unmounted_at(place)):
            return unmounted[0], below(unmounted[1])
        live = _mounted_stores()
        store = live[0] if len(live) == 1 else default_store()
    parts = os.path.normpath(path or ".").split("/")
    if ".." in parts:
        raise UsageError(
            f"{path} leads out of the volume. Give a path from its root, or one inside the mount."
        )
    return store, os.fsencode("/".join(part for part in parts if part not in ("", ".")))
