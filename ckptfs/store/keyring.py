"""The key of a store's volume, for every `Repository` that this process opens on it.

The catalog says only whether the volume is encrypted. The key itself is never on a disk unwrapped. It comes
from the live mount, or else from the user's key and that key's slot. The store keeps a copy of the slot, so
that it can mount during an outage.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.state import ENCRYPTED, VOLUME
from ckptfs.config.key_source import KeySource
from ckptfs.errors import CkptfsError, Damaged, Unreachable, UsageError
from ckptfs.linux.sparse import sync_path
from ckptfs.remote import RemoteSpec
from ckptfs.repository import keys, roles, slots
from ckptfs.repository.encryption import HolderKey, Locked, VolumeKey
from ckptfs.repository.marker import Marker
from ckptfs.repository.repository import Repository
from ckptfs.store import key_socket

_RETRY_TIMEOUT = 10.0


class Keyring:
    def __init__(
        self,
        store: Path,
        catalog: Catalog,
        source: KeySource | None,
        remotes: Callable[[], Sequence[RemoteSpec]],
    ) -> None:
        self._path, self._catalog, self.source, self._remotes = store, catalog, source, remotes
        self._key: VolumeKey | None = None
        self._is_settled = False
        self._holder: HolderKey | None = None
        """The user's key, if it was the store's copy of its slot that accepted it."""

    def check(self) -> None:
        """Refuse a missing or wrong key now, before anything could take the failure for something else."""
        if self._catalog.get(VOLUME):
            self.volume_key()
        elif self.source:
            _ = self.source.key

    def volume_key(self) -> VolumeKey | None:
        """Return the volume's key, or None for a plain volume. Raise KeyRefused if it cannot be had."""
        if not self._is_settled:
            # Another process or node may have attached the catalog since the last look.
            with self._catalog.read() as tx:
                volume, encrypted = tx.get(VOLUME), tx.get(ENCRYPTED)
            if volume is None and self.source:
                raise UsageError(f"The store {self._path} has no volume yet. Mount it with --remote.")
            if volume is None:
                return None
            what = f"The volume in {self._remotes()[0].url}"
            if self.source and not encrypted:
                raise slots.not_encrypted(what, self.source.origin)
            self._key, self._is_settled = self._find(volume, what) if encrypted else None, True
        return self._key

    def create_volume(self, repository: Repository) -> None:
        if self.source:
            slots.create_volume(repository, self.source.key, self.source.label)
        else:
            repository.create_volume()

    def admit(self, repository: Repository, marker: Marker) -> None:
        """Check the user's key against a remote that holds the store's volume, or is to give it one."""
        what = f"The volume in {repository.url}"
        if self._catalog.get(VOLUME):
            self.volume_key()
            self.refuse_removed_key(repository)
        elif marker.encrypted and self.source:
            self._key, self._is_settled = self._unlock(repository, marker.volume, self.source.key), True
        elif marker.encrypted:
            raise Locked(what, marker.volume)
        elif self.source:
            raise slots.not_encrypted(what, self.source.origin)

    def refuse_removed_key(self, repository: Repository) -> None:
        if self._key and self._holder:
            name = keys.slot_key(self._key.volume, self._holder.id)
            slot = slots.decode(self._key, self._holder.id, repository.read_slot(name) or b"")
            if slot and slot.removed:
                with suppress(OSError):
                    (self._path / name).unlink()
                raise slots.was_removed(self._holder, repository.url)

    def inherit(self, secret: bytes | None) -> None:
        """Use the key that the mounting command found, whatever has since become of the user's key."""
        self.source = None
        if secret:
            self._key, self._is_settled = VolumeKey(self._catalog.volume_id(), secret), True

    def kept_slots(self, key: VolumeKey) -> list[slots.Slot | None]:
        """Return the store's copies of slots, from which a remote that has lost them can be repaired."""
        paths = self._path.glob(keys.slot_key(key.volume, "?" * 16))
        return [slots.decode(key, keys.holder_in(path.name), _read(path)) for path in paths]

    def _find(self, volume: str, what: str) -> VolumeKey:
        may_borrow = self.source is None or self.source.yields_to_mount
        if may_borrow and (secret := key_socket.borrow(self._path)):
            return VolumeKey(volume, secret)
        if self.source is None:
            raise Locked(what, volume)
        holder = self.source.key
        kept = _read(self._path / keys.slot_key(volume, holder.id))
        if key := slots.unwrap(volume, holder, kept, what):
            self._holder = holder
            return key
        errors: list[CkptfsError] = []
        for spec in self._remotes():
            try:
                repository = Repository.open(spec, retry_timeout=_RETRY_TIMEOUT)
                if roles.identify(repository, lambda _: None) == volume:
                    return self._unlock(repository, volume, holder)
                fault = f"The store {self._path} belongs to a volume that {spec.url} does not hold."
                errors.append(UsageError(f"{fault} Check --remote, or use a new store."))
            except (Damaged, Unreachable) as error:
                errors.append(error)
        raise errors[0]

    def _unlock(self, repository: Repository, volume: str, holder: HolderKey) -> VolumeKey:
        key, slot = slots.unlock(repository, volume, holder)
        with suppress(OSError):  # A copy that is lost or torn is fetched again.
            (path := self._path / keys.slot_key(volume, holder.id)).parent.mkdir(exist_ok=True)
            path.write_bytes(slot)
            sync_path(path)
        return key


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
