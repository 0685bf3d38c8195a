"""Decides what gc may delete and what is worth rewriting. It uses no clock, catalog or remote."""

import math
from collections.abc import Collection, Iterable, Sequence

from ckptfs.catalog.garbage import PackUse
from ckptfs.remote import ObjectInfo
from ckptfs.repository import keys, packs
from ckptfs.repository.encryption import TAG_BYTES
from ckptfs.repository.snapshots import Snapshot
from ckptfs.text.units import HOUR

READER_SECONDS = HOUR
_INDEX_BYTES = 96 + TAG_BYTES  # The most that one chunk adds to a pack, besides its payload.
_FRAME_BYTES = len(packs.HEADER) + packs.FOOTER_BYTES + 5 + TAG_BYTES


def unused(pack: PackUse) -> int:
    """Return the bytes that a rewrite would save, which is zero for a pack that was just written."""
    return max(0, pack.size - pack.live_bytes - pack.live * _INDEX_BYTES - _FRAME_BYTES)


def choose_repacks(usage: Iterable[PackUse], max_unused: float, horizon: int) -> list[PackUse]:
    """Choose the emptiest packs, until at most `max_unused` percent of the bytes in packs are unused."""
    live = [pack for pack in usage if pack.live and pack.id < horizon]
    total, waste = sum(pack.size for pack in live), sum(map(unused, live))
    chosen = []
    for pack in sorted(live, key=lambda pack: unused(pack) / pack.size, reverse=True):
        if waste * 100 > total * max_unused and unused(pack) and not pack.bad:
            chosen.append(pack)
            total, waste = total - unused(pack), waste - unused(pack)
    return sorted(chosen)


def due_after_move(now: float, grace: float) -> float:
    """Return when a pack may be deleted whose chunks have moved. Readers on other nodes may still use it."""
    return now + min(grace, READER_SECONDS) if grace else 0


def wants_compacting(snapshot: Snapshot, live_bytes: int, max_unused: float) -> bool:
    total = sum(segment.size for segment in snapshot.segments)
    return (total - live_bytes) * 100 > total * max_unused


def old_metadata(objects: Iterable[ObjectInfo], snapshot: Snapshot, epoch: int) -> list[ObjectInfo]:
    """Return the snapshots and segments that `snapshot` has replaced."""
    needed = set(snapshot.metadata_keys())
    return [
        each
        for each in objects
        if each.key not in needed and keys.exact_epoch(each.key, keys.SNAPSHOTS, keys.SEGMENTS) <= epoch
    ]


def old_epochs(objects: Iterable[ObjectInfo], epoch: int) -> list[ObjectInfo]:
    return [each for each in objects if keys.exact_epoch(each.key, keys.EPOCHS) < epoch]


def stray_packs(objects: Iterable[ObjectInfo], known: Collection[str], epoch: int) -> list[ObjectInfo]:
    """Return the packs that a writer left when it died.

    Read `known` after the listing, because a pack's row is written before its object.
    """
    return [
        each for each in objects if each.key not in known and keys.exact_epoch(each.key, keys.PACKS) <= epoch
    ]


def temporaries(objects: Iterable[ObjectInfo]) -> list[ObjectInfo]:
    return [each for each in objects if keys.is_temporary(each.key)]


def older(objects: Iterable[ObjectInfo], now: float, age: float) -> list[ObjectInfo]:
    """Return the objects that are at least `age` old.

    With zero that is all, whatever the remote's clock says.
    """
    return [each for each in objects if not age or each.modified <= now - age]


def missing_packs(usage: Iterable[PackUse], objects: Sequence[ObjectInfo]) -> list[str]:
    """Return the needed packs that are missing or cut short."""
    sizes = {each.key: each.size for each in objects}
    return [pack.name for pack in usage if pack.live and sizes.get(pack.name) != pack.size]


def snapshots_after(objects: Iterable[ObjectInfo], key: str) -> list[ObjectInfo]:
    return [
        each for each in objects if each.key > key and keys.exact_epoch(each.key, keys.SNAPSHOTS) < math.inf
    ]
