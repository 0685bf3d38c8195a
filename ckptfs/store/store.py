"""A store: one node's directory, with the catalog, the hot files, config.toml and the log."""

import os
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Self

from ckptfs.catalog import volume_settings
from ckptfs.catalog.address import AUTO
from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.locks import Lock, is_held, store_lock
from ckptfs.catalog.state import REMOTES, STORE_ID
from ckptfs.config.paths import named_config
from ckptfs.config.settings import Settings, load_settings
from ckptfs.config.volume import VolumeSettings, from_stored, with_volume
from ckptfs.errors import Damaged, UsageError
from ckptfs.linux import mounttable
from ckptfs.linux.sparse import sync_path
from ckptfs.remote.spec import RemoteSpec
from ckptfs.repository.repository import Repository
from ckptfs.store import disposal, membership
from ckptfs.store.hot_files import HotFiles
from ckptfs.store.keyring import Keyring
from ckptfs.store.membership import Membership
from ckptfs.store.sources import RETRY_TIMEOUT, open_sources

_SHARED_FILE_SYSTEMS = {
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "lustre",
    "gpfs",
    "ceph",
    "beegfs",
    "wekafs",
    "9p",
    "afs",
}
_OWN_NAMES = ("catalog.", "config.toml", "lost+found")
MOUNTED_CONFIG = "config.mounted"
"""The configuration as the mount last found it valid, so that a mistake in it cannot stop a restart."""


def is_store(path: Path) -> bool:
    return (path / "catalog.db").exists() or (path / membership.FILE).exists()


def is_on_shared_disk(path: Path) -> bool:
    mount = mounttable.containing(path)
    return bool(mount and (mount.type in _SHARED_FILE_SYSTEMS or mount.type.split(".")[0] == "fuse"))


def check_place(path: Path) -> None:
    """Refuse a directory in which a store would not be safe."""
    if is_on_shared_disk(path) and (mount := mounttable.containing(path)):
        raise UsageError(
            f"The store {path} is on {mount.type}, where its catalog would not be safe. "
            "Pass --store with a directory on a local disk."
        )
    if path.exists() and not is_store(path):
        foreign = not path.is_dir() or any(not name.startswith(_OWN_NAMES) for name in os.listdir(path))
        if foreign and not is_store(path):  # Another command may have just made it one.
            raise UsageError(
                f"{path} holds other files and is not a store. Pass --store with an empty directory."
            )
    elif path.exists() and path.stat().st_uid != os.geteuid():
        raise UsageError(f"The store {path} belongs to another user. Run ckptfs as its owner.")


def check_cluster_settings(path: Path, settings: Settings, remotes: Sequence[RemoteSpec]) -> None:
    """Refuse what the store at `path` cannot have as a node of a cluster."""
    if settings.read_only:
        raise UsageError("A read-only mount follows the remote by itself. Give it a store with no --catalog.")
    if not remotes or any(Path(spec.url).is_relative_to(path) for spec in remotes):
        raise UsageError("A cluster needs a remote that every node can reach. Pass --remote.")


def has_own_catalog(path: Path) -> UsageError:
    return UsageError(
        f"The store {path} has a catalog of its own. To join a cluster, "
        "unmount it and pass --store with an empty directory."
    )


def has_another_catalog(path: Path) -> UsageError:
    return UsageError(
        f"The store {path} belongs to another catalog. Check --catalog and CKPTFS_CATALOG. "
        "To move it to this one, mount it."
    )


class Store:
    def __init__(
        self,
        path: Path,
        flags: Mapping[str, object] | None = None,
        *,
        create: bool = False,
        config: Path | None = None,
        scratch: bool = False,
        mounting: bool = False,
    ) -> None:
        """Open the store at `path`. Only a store that is `mounting` may switch to another catalog."""
        self.path = path
        self.flags = {name: value for name, value in (flags or {}).items() if name != "catalog"}
        """The flags, but for the catalog's URL with its password. Those of the key are not to be shown."""
        if named := named_config(self.flags):
            self.flags["config"] = str(named)
        self.log_path = path / "ckptfs.log"
        self.volume_settings, self._known = VolumeSettings(), volume_settings.Known()
        self._merging = threading.RLock()
        self.settings = load_settings(config or self.config_path, flags or {}, is_copy=bool(config))
        check_place(path)
        if create:
            path.mkdir(parents=True, exist_ok=True)
            path.chmod(0o700)
        elif not is_store(path):
            raise UsageError(
                f"There is no store at {path}. Pass --store, --remote, or a path inside a mount."
            )
        self._membership = None if scratch else self._find_membership(served=config is not None)
        if self._membership:
            patient = config is not None or self.is_mounted
            self.catalog = Catalog(path, self._membership.connect(path, self.settings, patient=patient))
        else:
            self.catalog = Catalog(path)
        if not self.catalog.get(STORE_ID):
            with self.catalog.write() as tx:
                tx.set(STORE_ID, tx.get(STORE_ID) or uuid.uuid4().hex)
            self.catalog.sync()
            sync_path(path)
        self.id: str = self.catalog.get(STORE_ID)
        """The id by which the remote's lease knows this writer. The nodes of a cluster have the same."""
        if self._membership and self.knows_hot_files:
            self.adopt_catalog()
        elif self._membership and not mounting:
            self.catalog.close()
            raise has_another_catalog(path)
        self.hot_files = HotFiles(path, self.catalog)
        self.keyring = Keyring(path, self.catalog, self.settings.key, self.remote_specs)
        self.catalog.chunks.open_sources = self.sources
        self.refresh_settings()

    @property
    def settings(self) -> Settings:
        """The settings in effect. Whatever is assigned gets the volume's below it."""
        return self._settings

    @settings.setter
    def settings(self, own: Settings) -> None:
        with self._merging:
            self._settings = with_volume(own, self.volume_settings)

    def refresh_settings(self) -> None:
        """Follow the catalog's copy of the volume's settings."""
        known = volume_settings.known(self.catalog)
        with self._merging:
            if known > self._known:
                self._known = known
                self.use_volume_settings(from_stored(known.text, known.cause))

    def use_volume_settings(self, new: VolumeSettings) -> None:
        with self._merging:
            self._settings, self.volume_settings = with_volume(self._settings, new), new

    def require_settings(self) -> None:
        """Raise Damaged while the volume's settings are in doubt."""
        if problem := self.volume_settings.problem:
            raise Damaged(problem)

    @property
    def config_path(self) -> Path:
        return named_config(self.flags, {}) or self.path / "config.toml"

    def _find_membership(self, *, served: bool) -> Membership | None:
        """Return the shared catalog to use, if any. A mounted store keeps its own, whatever is asked for."""
        known, url = Membership.read(self.path), self.settings.catalog
        if url is None or served or (is_store(self.path) and self.is_mounted):
            return known
        if (self.path / "catalog.db").exists():
            raise has_own_catalog(self.path)
        if url == AUTO:
            if known and known.database:
                return known
            raise UsageError(f"The store {self.path} has no private catalog yet. Mount it first.")
        if known:
            return Membership(url, known.name, known.catalog)
        with self.lock(Lock.CATALOG), (self.path / "catalog.name").open("a+") as file:
            if not file.tell():  # Two commands that make one store must agree on its name.
                file.write(uuid.uuid4().hex)
            file.seek(0)
            return Membership(url, file.read())

    @property
    def has_private_catalog(self) -> bool:
        return bool(self._membership and self._membership.database)

    @property
    def knows_hot_files(self) -> bool:
        """False if the hot files were made under another catalog, such as a database that has been lost."""
        return self._membership is None or self._membership.catalog in (None, self.id)

    def adopt_catalog(self) -> None:
        """Record that the hot files now belong to the catalog in use."""
        assert self._membership is not None
        self._membership = self._membership._replace(catalog=self.id)
        if self._membership != Membership.read(self.path):
            with self.lock(Lock.CATALOG):
                self._membership.write(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.catalog.close()

    def lock(
        self, lock: Lock, *, part: str = "", shared: bool = False, wait: bool = True
    ) -> AbstractContextManager[int]:
        """Hold a lock of this node alone. `catalog.lock` holds one on the whole volume."""
        return store_lock(self.path, lock, part=part, shared=shared, wait=wait)

    @property
    def is_mounted(self) -> bool:
        return is_held(self.path, Lock.MOUNT)

    def remote_specs(self) -> tuple[RemoteSpec, ...]:
        """Return the remotes that were asked for, else those last used, else a directory in the store."""
        if self.settings.remotes:
            return tuple(map(self.remote_spec, self.settings.remotes))
        return tuple(map(self.remote_spec, self.catalog.get(REMOTES) or [str(self.path / "remote")]))

    def remote_spec(self, remote: RemoteSpec | str) -> RemoteSpec:
        """Return a spec whose uploads follow the volume's encryption and storage class."""
        spec = RemoteSpec(remote) if isinstance(remote, str) else remote
        return replace(spec, of_volume=lambda: self.volume_settings.storage)

    def specs_in_use(self) -> list[RemoteSpec]:
        """Return the primary and the replicas. While a mount runs, its list overrides the settings."""
        asked = {spec.url: spec for spec in self.remote_specs()}
        urls = (self.is_mounted and self.catalog.get(REMOTES)) or asked
        return [asked.get(url) or self.remote_spec(url) for url in urls]

    def sources(self, retry_timeout: float = RETRY_TIMEOUT) -> list[Repository]:
        return open_sources(self.specs_in_use(), self.keyring.volume_key, retry_timeout)

    def collect_garbage(self, *, wait: bool = True) -> None:
        disposal.collect_garbage(self.hot_files, wait=wait)
