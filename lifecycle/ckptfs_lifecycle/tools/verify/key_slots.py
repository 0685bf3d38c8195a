"""Checks and repairs the key slots of an encrypted volume. Every remote should have every holder's."""

from collections.abc import Iterable

from ckptfs.repository import slots
from ckptfs.repository.repository import Repository
from ckptfs.repository.slots import Slot, Slots
from ckptfs.store.store import Store
from ckptfs_lifecycle.tools.verify.findings import Findings, Problem
from ckptfs_lifecycle.tools.verify.remotes import Remotes


def check_slots(store: Store, remotes: Remotes, found: Findings) -> None:
    if (key := store.keyring.volume_key()) is None:
        return
    held = []
    for repository in remotes.inventories:
        with remotes.asking(repository.url):
            held.append(Slots(repository, key))
    wanted = _wanted(held, store.keyring.kept_slots(key))
    for each in held:
        found.counts["objects"] += len(each.copies)
        found.problems += [
            Problem("key", each.repository.url, *fault) for fault in each.faults(wanted).items()
        ]


def repair_slots(store: Store, repositories: Iterable[Repository]) -> None:
    if key := store.keyring.volume_key():
        held = [Slots(repository, key) for repository in repositories]
        wanted = _wanted(held, store.keyring.kept_slots(key))
        for each in held:
            each.write(*wanted)


def _wanted(held: list[Slots], kept: list[Slot | None]) -> list[Slot]:
    return list(slots.newest([*kept, *(slot for each in held for slot in each.copies.values())]).values())
