"""Making keys, and listing, adding and removing those that open a volume. None of it needs the lease."""

import os
from contextlib import suppress
from pathlib import Path

from ckptfs.config.key_source import KeySource
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.linux import mounttable
from ckptfs.linux.sparse import sync_path
from ckptfs.progress import Notify
from ckptfs.repository import keys, roles, slots
from ckptfs.repository.encryption import Locked, looks_like_a_key, new_key_text
from ckptfs.repository.slots import Slot, Slots
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, open_repository, primary
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import fetch_settings
from ckptfs_lifecycle.session import attach, store_paths


def generate(path: Path) -> str:
    """Write a new key to a file that only its owner can read, and return the key's id."""
    if mounttable.ckptfs_containing(store_paths.absolute(path)):
        raise UsageError(f"{path} is in a ckptfs mount, which would upload the key. Choose another place.")
    text = new_key_text()
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise UsageError(f"{path} exists, and may be a volume's only key. Choose another name.") from None
    try:
        with open(fd, "w") as file:
            file.write(f"{text}\n")
        sync_path(path)
    except OSError:
        path.unlink()
        raise
    with suppress(PermissionError):  # The directory may be one that can be written to and not read.
        sync_path(path.absolute().parent)
    return KeySource("key", "The new key", text).key.id


class Holders:
    """The keys of a store's volume. A change goes to the primary, and to each replica that answers."""

    def __init__(self, store: Store, tell: Notify) -> None:
        self._store, self._tell = store, tell
        repository = attach.require_volume(store, primary(store), tell)
        if (key := store.keyring.volume_key()) is None:
            raise UsageError(
                f"The volume in {repository.url} is not encrypted, so it has no keys. "
                "To encrypt its files, import them into a new volume with --key-file."
            )
        fetch_settings(store, repository)  # A slot is stored with the volume's server-side encryption too.
        self._key, self._remotes = key, [Slots(repository, key)]
        for spec in store.specs_in_use()[1:]:
            try:
                replica = open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT)
                if roles.identify(replica, tell) == key.volume:
                    self._remotes.append(Slots(replica, key))
            except CkptfsError as error:
                tell(f"{error} That replica gets the primary's keys with its next snapshot.")

    def all(self) -> dict[str, Slot | None]:
        """Return each holder's slot by its id, with None for one of which no copy is intact."""
        copies = [copy for remote in self._remotes for copy in remote.copies.items()]
        return {keys.holder_in(name): None for name, _ in copies} | slots.newest(slot for _, slot in copies)

    def add(self, source: KeySource, name: str | None) -> Slot:
        """Let one more key open the volume. Adding a key again repairs its slot, and may rename it."""
        holder = source.key
        before = self.all().get(holder.id)
        name = name or (before.name if before else source.label)
        if looks_like_a_key(name):
            raise UsageError("The name is a key. Give a name such as alice, which says who holds it.")
        return self._change(holder.id, name, holder.wrap(self._key))

    def remove(self, which: str) -> Slot:
        """Stop a key from opening the volume. It takes another key to do so, which shows that one is left."""
        if (source := self._store.keyring.source) is None:
            raise Locked(f"The volume in {self._remotes[0].repository.url}", self._key.volume)
        slots.unlock(self._remotes[0].repository, self._key.volume, source.key)
        holder, known = self._find(which), self.all()
        if holder == source.key.id:
            raise UsageError(
                f"The key {holder} is the one that this command was given. "
                "Remove it with another holder's key, which shows that the volume will still open."
            )
        removed = self._change(holder, slot.name if (slot := known[holder]) else "", None)
        self._remotes[0] = Slots(self._remotes[0].repository, self._key)
        if not any(slot and not slot.removed for slot in self.all().values()):
            self.add(source, None)  # Two holders have removed each other at the same moment.
        return removed

    def _find(self, which: str) -> str:
        known = self.all()
        named = [holder for holder, slot in known.items() if slot and not slot.removed and slot.name == which]
        if which in known or len(named) == 1:
            return which if which in known else named[0]
        if named:
            raise UsageError(f"Several keys have that name: {', '.join(named)}. Give one of those ids.")
        raise UsageError("The volume has no key with that id or name. `ckptfs key list` shows them.")

    def _change(self, holder: str, name: str, wrapped: bytes | None) -> Slot:
        kept = self._store.keyring.kept_slots(self._key)  # A repair must not prefer one of these.
        before = slots.newest([self.all().get(holder), *kept]).get(holder)
        slot = slots.make(self._key, holder, name, wrapped, before.revision + 1 if before else 1)
        self._remotes[0].write(slot)
        for replica in self._remotes[1:]:
            try:
                replica.write(slot)
            except CkptfsError as error:
                self._tell(f"{error} That replica gets the change with its next snapshot.")
        return slot
