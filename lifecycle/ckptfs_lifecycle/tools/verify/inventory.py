"""Checks one remote's marker and metadata, and lists the packs that it has and that it should have."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar

from ckptfs.errors import Damaged
from ckptfs.remote import NotFound
from ckptfs.repository import packs, records
from ckptfs.repository.keys import MARKER, PACKS, both_copies, settings_key
from ckptfs.repository.repository import Repository
from ckptfs_lifecycle.tools.verify.findings import Problem

T = TypeVar("T")

_RECHECK_SECONDS = 0.3


class Inventory(NamedTuple):
    snapshot: str | None
    wanted: dict[str, int] | None
    """Each pack's size; None if the snapshot cannot be read."""
    present: dict[str, int]
    problems: list[Problem]
    objects: int


def check(repository: Repository, volume: str, at_least: str | None) -> Inventory:
    """Check a remote by its newest snapshot, or by a newer one, `at_least`, that it is known to have had.

    A snapshot's two copies do not arrive together, and gc deletes old ones. So a fault counts only if it is
    seen twice in the same snapshot.
    """
    before = None
    while True:
        found = _check_once(repository, volume, at_least)
        if not found.problems or (before and before.snapshot == found.snapshot):
            return found
        before = found
        time.sleep(_RECHECK_SECONDS)


def _check_once(repository: Repository, volume: str, at_least: str | None) -> Inventory:
    key = max(repository.newest_snapshot() or "", at_least or "") or None
    problems, count = _check_marker(repository, volume), 0
    wanted: dict[str, int] | None = None
    if key:
        faults, snapshot = _check_both(repository, key, repository.read_snapshot)
        parts = snapshot.part_keys() if snapshot else []
        problems, count = problems + faults, 2 + 2 * len(parts)
        wanted = {} if snapshot else None
        with ThreadPoolExecutor(4) as pool:
            for faults, sizes in pool.map(lambda part: _pack_sizes(repository, part), parts):
                problems += faults
                wanted = None if wanted is None or sizes is None else wanted | sizes
    for number in repository.settings_numbers()[-1:]:
        problems += _check_both(repository, settings_key(number), repository.read_settings)[0]
        count += 2
    present = {found.key: found.size for found in repository.objects(PACKS)}
    live = None if wanted is None else {name: size for name, size in wanted.items() if size}
    return Inventory(key, live, present, problems, count + 1)


def _check_marker(repository: Repository, volume: str) -> list[Problem]:
    fault = "is missing"
    with suppress(NotFound):
        if repository.is_marker_intact(volume):
            return []
        fault = "is damaged"
    return [Problem("marker", repository.url, MARKER, fault)]


def _check_both(repository: Repository, key: str, read: Callable[..., T]) -> tuple[list[Problem], T | None]:
    problems, value = [], None
    for name in both_copies(key):
        try:
            value = read(name, or_copy=False)
        except Damaged as error:
            fault = "is missing" if isinstance(error, NotFound) else "is damaged"
            problems.append(Problem("metadata", repository.url, name, fault))
    return problems, value


def _pack_sizes(repository: Repository, part: str) -> tuple[list[Problem], dict[str, int] | None]:
    """Check a part of a segment or of the index, and return the size of each pack in it.

    A pack that it deletes has size 0.
    """
    problems, found = _check_both(repository, part, repository.read_part)
    if found is None:
        return problems, None
    named = ((key[1:].decode(), value) for key, value in found if key[:1] == records.PACK)
    return problems, {name: packs.decode_record(name, value).size if value else 0 for name, value in named}
