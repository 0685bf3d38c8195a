"""Making a replica the primary: in good order to move a volume, or by --takeover after a loss."""

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import REMOTES, REPLICAS, VOLUME, WROTE
from ckptfs.errors import CkptfsError, Held, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import AlreadyExists, Remote, RemoteSpec, open_remote
from ckptfs.repository import packs, roles, snapshots
from ckptfs.repository.lease import Lease, claim
from ckptfs.repository.lineage import epoch_in
from ckptfs.repository.roles import Role
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT
from ckptfs.store.store import Store


class IsReplica(Held):
    """The remote is a replica, and nothing says that it should become the primary."""


def not_caught_up(url: str, primary: str) -> UsageError:
    return UsageError(
        f"{url} has not caught up with {primary}, so it cannot take its place. Nothing was changed. "
        f"Run `ckptfs sync --remote {primary} --remote {url}` first; "
        "if that remote is lost, name only the replica, on a new store."
    )


def claim_as_set(store: Store, remote: Remote, tell: Notify, *, wait: bool) -> Lease:
    """Claim a primary's lease, as far as `takeover` and `take_expired` allow."""
    settings = store.settings
    return claim(
        *(remote, store.id, settings.lease_time),
        takeover=settings.takeover,
        wait=tell if wait else None,
        watch=tell if settings.take_expired else None,
    )


def promote(store: Store, remote: Remote, role: Role, tell: Notify, *, wait: bool) -> Lease:
    """Claim a replica's lease. An old primary that answers is fenced, and becomes a replica itself."""
    catalog, settings = store.catalog, store.settings
    before = catalog.get(REMOTES)[0]
    moving = bool(catalog.get(WROTE)) and before != remote.url
    if not (moving or settings.takeover):
        raise IsReplica(f"{remote.url} is a replica of {role.primary}; --takeover would make it the primary.")
    specs = {before: RemoteSpec(before)} if moving else {}
    specs |= {spec.url: spec for spec in store.remote_specs()}
    others = [
        found for spec in specs.values() if spec.url != remote.url and (found := _reach(store, spec, tell))
    ]
    primaries = [other for other in others if not roles.replica_role(other)]
    if not (primaries or settings.takeover):
        raise IsReplica(
            f"{remote.url} is a replica, and {before} is not its primary; --takeover would promote it."
        )
    _require_caught_up(store, remote, role, others)
    leases = [claim_as_set(store, old, tell, wait=wait) for old in primaries]
    newest = _require_caught_up(store, remote, role, primaries)  # Now that nobody else can add to them.
    used = max([role.epoch, epoch_in(newest), *(lease.epoch for lease in leases)])
    # Demote first: a crash in between must leave no primary rather than two.
    for old in leases:
        roles.write_role(old.remote, Role(old.epoch + 1, role.volume, remote.url))
    try:
        roles.write_role(remote, role._replace(epoch=used + roles.PROMOTION_GAP))
    except AlreadyExists:
        raise Held(f"Another writer has just claimed {remote.url}. Stop it, or add --read-only.") from None
    lease = claim(remote, store.id, settings.lease_time, takeover=True)
    with catalog.write() as tx:
        tx.set(REPLICAS, None)
    tell(f"{remote.url} is now the primary, in place of {role.primary}.")
    return lease


def _reach(store: Store, spec: RemoteSpec, tell: Notify) -> Remote | None:
    """A remote, if it answers and holds this volume."""
    try:
        remote = open_remote(spec, retry_timeout=SHORT_RETRY_TIMEOUT)
        return remote if roles.identify(remote, tell) == store.catalog.get(VOLUME) else None
    except CkptfsError as error:
        if store.settings.takeover or (
            spec in store.remote_specs()[1:] and spec.url != store.catalog.get(REMOTES)[0]
        ):
            return None
        raise Unreachable(f"{error} If {spec.url} is lost, add --takeover.") from None


def _require_caught_up(store: Store, remote: Remote, role: Role, others: list[Remote]) -> str:
    """Refuse unless the replica has all that the store and these remotes have. Return its newest snapshot."""
    newest, last = snapshots.newest_key(remote), last_snapshot(store.catalog)
    if newest is None or (last and newest < last.key):
        raise not_caught_up(remote.url, role.primary)
    for other in others:
        if snapshots.newest_key(other, newest):
            raise not_caught_up(remote.url, other.url)
    if last and newest == last.key:  # The catalog may count on packs that no snapshot has yet.
        present = {found.key for found in remote.list(packs.PREFIX)}
        if Repairs(store.catalog).packs_with(bad=False) - present:
            raise not_caught_up(remote.url, role.primary)
    return newest
