"""What one remote should hold by its own newest snapshot, and the state of its metadata."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ckptfs.errors import Damaged
from ckptfs.remote import NotFound, Remote
from ckptfs.repository import packs, records, snapshots
from ckptfs.repository.marker import MARKER, marker_bytes
from ckptfs.repository.snapshots import COPY, Snapshot
from ckptfs_lifecycle.tools.verify.findings import Problem

_SECOND_LOOK_SECONDS = 0.3


class Holdings(NamedTuple):
    snapshot: str | None
    wanted: dict[str, int] | None
    """Each pack's size; None if the snapshot cannot be read."""
    present: dict[str, int]
    problems: list[Problem]
    objects: int


def look(remote: Remote, volume: str, at_least: str | None) -> Holdings:
    """`at_least` is a snapshot that the remote is known to have had.

    A snapshot's two copies do not arrive together, and gc takes old ones away. So a fault counts
    only if it is seen twice in the same snapshot.
    """
    before = None
    while True:
        found = _look(remote, volume, at_least)
        if not found.problems or (before and before.snapshot == found.snapshot):
            return found
        before = found
        time.sleep(_SECOND_LOOK_SECONDS)


def _look(remote: Remote, volume: str, at_least: str | None) -> Holdings:
    key = max(snapshots.newest_key(remote) or "", at_least or "") or None
    problems, count = _check_marker(remote, volume), 0
    wanted: dict[str, int] | None = None
    if key:
        faults, fields = _check_both(remote, key)
        parts = (
            [part for each in Snapshot.from_list(fields).segments for part in each.parts] if fields else []
        )
        problems, count = problems + faults, 2 + 2 * len(parts)
        wanted = {} if fields else None
        with ThreadPoolExecutor(4) as pool:
            for faults, sizes in pool.map(lambda part: _pack_sizes(remote, part), parts):
                problems += faults
                wanted = None if wanted is None or sizes is None else wanted | sizes
    present = {found.key: found.size for found in remote.list(packs.PREFIX)}
    live = None if wanted is None else {name: size for name, size in wanted.items() if size}
    return Holdings(key, live, present, problems, count + 1)


def _check_marker(remote: Remote, volume: str) -> list[Problem]:
    fault = "is missing"
    with suppress(NotFound):
        if remote.get(MARKER) == marker_bytes(volume):
            return []
        fault = "is damaged"
    return [Problem("marker", remote.url, MARKER, fault)]


def _check_both(remote: Remote, key: str) -> tuple[list[Problem], list[list[bytes]] | None]:
    problems, value = [], None
    for name in (key, key + COPY):
        try:
            value = snapshots.read_object(remote, name)
        except Damaged as error:
            fault = "is missing" if isinstance(error, NotFound) else "is damaged"
            problems.append(Problem("metadata", remote.url, name, fault))
    return problems, value


def _pack_sizes(remote: Remote, part: str) -> tuple[list[Problem], dict[str, int] | None]:
    """A pack that the part deletes has the size 0."""
    problems, found = _check_both(remote, part)
    if found is None:
        return problems, None
    named = ((key[1:].decode(), value) for key, value in found if key[:1] == records.PACK)
    return problems, {name: packs.decode_record(name, value).size if value else 0 for name, value in named}
