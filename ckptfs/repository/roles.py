"""Which volume a remote holds, and whether as a replica.

A remote is a replica while its newest epoch object says so. To promote it is to claim a later epoch,
so the one atomic step that fences a writer also fences whoever copies to a replica.
"""

import json
from contextlib import suppress
from typing import NamedTuple

from ckptfs.errors import Damaged, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import NotFound, Remote
from ckptfs.repository import lease, snapshots
from ckptfs.repository.lineage import epoch_in
from ckptfs.repository.marker import FORMAT, MARKER, Unmarked, read_volume

PROMOTION_GAP = 10_000
"""A promotion skips this many epochs, since the old primary's writer may go on counting."""


class Role(NamedTuple):
    epoch: int
    volume: str
    primary: str


def newest_epoch(remote: Remote) -> int:
    names = (found.key.removeprefix(lease.PREFIX) for found in remote.list(lease.PREFIX))
    return max((int(name) for name in names if name.isdecimal()), default=0)


def replica_role(remote: Remote) -> Role | None:
    if epoch := newest_epoch(remote):
        with suppress(NotFound, ValueError, KeyError, TypeError):
            body = json.loads(remote.get(lease.epoch_key(epoch)))
            return Role(epoch, str(body["volume"]), str(body["replica_of"]))
    return None


def write_role(remote: Remote, role: Role, *, exclusive: bool = True) -> None:
    body = {"format": FORMAT, "volume": role.volume, "replica_of": role.primary}
    remote.put(lease.epoch_key(role.epoch), json.dumps(body).encode(), exclusive=exclusive)


def identify(remote: Remote, tell: Notify) -> str | None:
    """The volume in a remote, or None if it is empty. Its other objects stand in for a bad marker."""
    try:
        return read_volume(remote)
    except (Damaged, Unmarked):
        key = snapshots.newest_key(remote)
        if key and epoch_in(key):
            volume = snapshots.read_snapshot(remote, key).volume
            tell(f"{remote.url}/{MARKER} is damaged or missing. Run `ckptfs verify --repair`.")
            return volume
        if role := replica_role(remote):
            return role.volume
        raise


def another_volume(url: str) -> UsageError:
    return UsageError(
        f"{url} holds another volume, so it cannot be a replica. Give an empty prefix or directory."
    )
