"""The lease that the processes of one writer share through the catalog."""

from ckptfs.catalog.state import EPOCH
from ckptfs.repository.lease import Lease
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store


def recorded_lease(store: Store) -> Lease | None:
    """Return the lease for the epoch that the catalog records, or None if none has been claimed.

    The lease may since have been released or taken over. Only `Lease.check` asks the remote.
    """
    epoch = store.catalog.get(EPOCH)
    return Lease(primary(store), store.id, epoch, store.settings.lease_time) if epoch else None
