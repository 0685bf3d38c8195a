"""Key slots: the volume's key, wrapped once for each holder.

Each slot is an object of its own, written twice, so that holders come and go without the lease. A holder is
removed by emptying its slot and not by deleting it. That reaches the replicas as any change does, and a slot
that is absent is known to be lost.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec import msgpack

from ckptfs.errors import Damaged, KeyRefused
from ckptfs.remote import Denied
from ckptfs.repository import keys, schema
from ckptfs.repository.encryption import HolderKey, VolumeKey
from ckptfs.repository.marker import Marker
from ckptfs.repository.repository import Repository


class Slot(NamedTuple):
    holder: str
    """The id of the holder's key."""
    name: str
    changed_at: float
    revision: int
    """Counts the changes to this slot. Where copies differ, the highest is right."""
    removed: bool
    data: bytes


def make(key: VolumeKey, holder: str, name: str, wrapped: bytes | None, revision: int) -> Slot:
    about = schema.SlotDetails(wrapped, name.encode(errors="replace").decode(), time.time(), revision)
    sealed = key.seal(keys.slot_key(key.volume, holder), msgpack.encode(about))
    data = msgpack.encode(schema.Slot(wrapped, sealed))
    return Slot(holder, about.name, about.changed_at, revision, wrapped is None, data)


def decode(key: VolumeKey, holder: str, data: bytes) -> Slot | None:
    """Return None unless the slot is intact, and was made for this holder with this volume's key."""
    with suppress(ValueError):
        stored = msgpack.decode(data, type=schema.Slot)
        unsealed = key.unseal(keys.slot_key(key.volume, holder), stored.details)
        about = msgpack.decode(unsealed or b"", type=schema.SlotDetails)
        if about.wrapped == stored.wrapped:
            return Slot(holder, about.name, about.changed_at, about.revision, not about.wrapped, bytes(data))
    return None


def unwrap(volume: str, holder: HolderKey, data: bytes, where: str) -> VolumeKey | None:
    """Return the volume's key from one copy of a holder's slot, or None if the copy is damaged."""
    try:
        wrapped = msgpack.decode(data, type=schema.Slot).wrapped
    except ValueError:
        return None
    if wrapped is None:
        raise was_removed(holder, where)
    return holder.unwrap(volume, wrapped)


def was_removed(holder: HolderKey, where: str) -> KeyRefused:
    return KeyRefused(f"The key {holder.id} was removed from {where}. Give another holder's key.")


def not_encrypted(what: str, origin: str) -> KeyRefused:
    return KeyRefused(
        f"{what} is not encrypted, and {origin} gives a key. Leave the key out, or choose an empty remote: "
        "a volume is encrypted only if it is created with a key."
    )


def unlock(repository: Repository, volume: str, holder: HolderKey) -> tuple[VolumeKey, bytes]:
    """Return the volume's key, and the bytes of the slot that gave it."""
    name, url, exists = keys.slot_key(volume, holder.id), repository.url, False
    for copy in keys.both_copies(name):
        if (data := repository.read_slot(copy)) is not None:
            if key := unwrap(volume, holder, data, url):
                return key, data
            exists = True
    advice = "Run `ckptfs verify --repair` on a store that has used the volume, or name a replica."
    if exists:
        raise Damaged(f"{url}/{name} is damaged, and so is its copy. {advice}")
    if not repository.slot_objects(volume):
        raise Damaged(f"{url} is encrypted, and all that was under {keys.SLOTS} is missing. {advice}")
    raise KeyRefused(
        f"The key {holder.id} does not open {url}. Give one of that volume's keys, "
        "or have a holder add this one with `ckptfs key add`."
    )


def create_volume(repository: Repository, holder: HolderKey, name: str) -> None:
    """Make an empty remote an encrypted volume. The marker goes last, so no volume is ever without a key."""
    key = VolumeKey.for_new_volume()
    Slots(repository, key).write(make(key, holder.id, name, holder.wrap(key), 1))
    if repository.create_volume(Marker.new(key.volume, encrypted=True)) != key.volume:
        for copy in keys.both_copies(keys.slot_key(key.volume, holder.id)):  # Another node came first.
            with suppress(Denied):
                repository.delete(copy)


def newest(slots: Iterable[Slot | None]) -> dict[str, Slot]:
    """Choose each holder's slot among copies that may differ."""
    ordered = sorted(filter(None, slots), key=lambda slot: (slot.revision, slot.removed, slot.changed_at))
    return {slot.holder: slot for slot in ordered}


class Slots:
    """The slots in one remote, as they were when this was made."""

    def __init__(self, repository: Repository, key: VolumeKey) -> None:
        self.repository, self._volume = repository, key.volume
        self.copies: dict[str, Slot | None] = {
            each.key: decode(key, keys.holder_in(each.key), repository.read_slot(each.key) or b"")
            for each in repository.slot_objects(key.volume)
        }
        """By the object's key. One that is damaged is None."""

    def faults(self, wanted: Iterable[Slot]) -> dict[str, str]:
        """Say what is wrong with each object that is not as it should be."""
        found = {name: "is damaged" for name, slot in self.copies.items() if slot is None}
        for slot in wanted:
            for name in self._lacking(slot):
                found.setdefault(name, "is out of date" if name in self.copies else "is missing")
        return found

    def write(self, *wanted: Slot) -> None:
        for slot in wanted:
            for name in self._lacking(slot):
                self.repository.write_verbatim(name, slot.data)
                self.copies[name] = slot

    def _lacking(self, slot: Slot) -> list[str]:
        names = keys.both_copies(keys.slot_key(self._volume, slot.holder))
        return [name for name in names if self.copies.get(name) != slot]
