"""Makes a replica the primary: in an orderly way to move a volume, or by --takeover after a loss."""

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import REMOTES, REPLICAS, VOLUME, WROTE
from ckptfs.errors import CkptfsError, Held, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import AlreadyExists, RemoteSpec
from ckptfs.repository import roles
from ckptfs.repository.keys import PACKS, epoch_in
from ckptfs.repository.lease import Lease, claim
from ckptfs.repository.repository import Repository
from ckptfs.repository.roles import Role
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, open_repository
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import fetch_settings


class IsReplica(Held):
    """The remote is a replica, and nothing says that it should become the primary."""


def not_caught_up(url: str, primary: str) -> UsageError:
    return UsageError(
        f"{url} has not caught up with {primary}, so it cannot take its place. Nothing was changed. "
        f"Run `ckptfs sync --remote {primary} --remote {url}` first; "
        "if that remote is lost, name only the replica, on a new store."
    )


def claim_as_set(store: Store, repository: Repository, tell: Notify, *, wait: bool) -> Lease:
    """Claim a primary's lease, as far as `takeover` and `take_expired` allow."""
    settings = store.settings
    return claim(
        *(repository, store.id, settings.lease_time),
        takeover=settings.takeover,
        wait=tell if wait else None,
        watch=tell if settings.take_expired else None,
    )


def promote(store: Store, repository: Repository, role: Role, tell: Notify, *, wait: bool) -> Lease:
    """Claim a replica's lease. An old primary that answers is fenced, and becomes a replica itself."""
    catalog, settings = store.catalog, store.settings
    before = catalog.get(REMOTES)[0]
    moving = bool(catalog.get(WROTE)) and before != repository.url
    if not (moving or settings.takeover):
        raise IsReplica(
            f"{repository.url} is a replica of {role.primary}; --takeover would make it the primary."
        )
    specs = {before: store.remote_spec(before)} if moving else {}
    specs |= {spec.url: spec for spec in store.remote_specs()}
    others = [
        found
        for spec in specs.values()
        if spec.url != repository.url and (found := _reach(store, spec, tell))
    ]
    primaries = [other for other in others if not roles.replica_role(other)]
    if not (primaries or settings.takeover):
        raise IsReplica(
            f"{repository.url} is a replica, and {before} is not its primary; --takeover would promote it."
        )
    _require_caught_up(store, repository, role, others)
    for other in primaries:  # It may have settings that no snapshot has yet.
        fetch_settings(store, other)
    leases = [claim_as_set(store, old, tell, wait=wait) for old in primaries]
    newest = _require_caught_up(store, repository, role, primaries)  # Now that nobody else can add to them.
    used = max([role.epoch, epoch_in(newest), *(lease.epoch for lease in leases)])
    # Demote first: a crash in between must leave no primary rather than two.
    for old in leases:
        roles.write_role(old.repository, Role(old.epoch + 1, role.volume, repository.url))
    try:
        roles.write_role(repository, role._replace(epoch=used + roles.PROMOTION_GAP))
    except AlreadyExists:
        raise Held(
            f"Another writer has just claimed {repository.url}. Stop it, or add --read-only."
        ) from None
    lease = claim(repository, store.id, settings.lease_time, takeover=True)
    with catalog.write() as tx:
        tx.set(REPLICAS, None)
    tell(f"{repository.url} is now the primary, in place of {role.primary}.")
    return lease


def _reach(store: Store, spec: RemoteSpec, tell: Notify) -> Repository | None:
    """Open a repository, if it answers and holds this volume."""
    try:
        repository = open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT)
        return repository if roles.identify(repository, tell) == store.catalog.get(VOLUME) else None
    except CkptfsError as error:
        if store.settings.takeover or (
            spec in store.remote_specs()[1:] and spec.url != store.catalog.get(REMOTES)[0]
        ):
            return None
        raise Unreachable(f"{error} If {spec.url} is lost, add --takeover.") from None


def _require_caught_up(store: Store, repository: Repository, role: Role, others: list[Repository]) -> str:
    """Refuse unless the replica has all that the store and these remotes have. Return its newest snapshot."""
    newest, last = repository.newest_snapshot(), last_snapshot(store.catalog)
    if newest is None or (last and newest < last.key):
        raise not_caught_up(repository.url, role.primary)
    for other in others:
        if other.newest_snapshot(newest):
            raise not_caught_up(repository.url, other.url)
    if last and newest == last.key:  # The catalog may count on packs that no snapshot has yet.
        present = {found.key for found in repository.objects(PACKS)}
        if Repairs(store.catalog).packs_with(bad=False) - present:
            raise not_caught_up(repository.url, role.primary)
    return newest
