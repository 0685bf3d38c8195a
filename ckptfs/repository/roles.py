"""Finds which volume a remote holds, and whether it is the primary or a replica.

A remote is a replica while its newest epoch object says so. To promote it is to claim a later epoch, so the
one atomic step that fences a writer also fences whoever copies to a replica.
"""

from contextlib import suppress
from typing import NamedTuple

from ckptfs.errors import Damaged, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import NotFound
from ckptfs.repository import schema
from ckptfs.repository.encryption import Locked
from ckptfs.repository.keys import MARKER, epoch_in
from ckptfs.repository.marker import Marker, Unmarked
from ckptfs.repository.repository import Repository

PROMOTION_GAP = 10_000
"""A promotion skips this many epochs, since the old primary's writer may go on counting."""


class Role(NamedTuple):
    epoch: int
    volume: str
    primary: str


def newest_epoch(repository: Repository) -> int:
    return max(repository.epochs(), default=0)


def replica_role(repository: Repository) -> Role | None:
    if epoch := newest_epoch(repository):
        with suppress(NotFound, ValueError):
            body = repository.read_epoch(epoch, schema.ReplicaRole)
            return Role(epoch, body.volume, body.replica_of)
    return None


def write_role(repository: Repository, role: Role, *, exclusive: bool = True) -> None:
    body = schema.ReplicaRole(format=schema.EPOCH_FORMAT, volume=role.volume, replica_of=role.primary)
    repository.write_epoch(role.epoch, body, exclusive=exclusive)


def identify(repository: Repository, tell: Notify) -> str | None:
    """Return the id of the volume, or None if the remote is empty."""
    found = describe(repository, tell)
    return found.volume if found else None


def describe(repository: Repository, tell: Notify) -> Marker | None:
    """Return the volume's marker, or None if the remote is empty. It needs no key.

    If the marker is damaged or missing, one is made up from the newest snapshot or from a replica's epoch.
    """
    try:
        return repository.read_marker()
    except (Damaged, Unmarked):
        key = repository.newest_snapshot()
        key = key if key and epoch_in(key) else None
        if (found := _infer_marker(repository.without_key(), key)) is None:
            raise
        if key:
            tell(f"{repository.url}/{MARKER} is damaged or missing. Run `ckptfs verify --repair`.")
        return found


def _infer_marker(repository: Repository, snapshot: str | None) -> Marker | None:
    try:
        witness = repository.read_snapshot(snapshot) if snapshot else replica_role(repository)
    except Locked as sealed:
        return Marker.new(sealed.volume, encrypted=True)
    return Marker(witness.volume) if witness else None


def another_volume(url: str) -> UsageError:
    return UsageError(
        f"{url} holds another volume, so it cannot be a replica. Give an empty prefix or directory."
    )
