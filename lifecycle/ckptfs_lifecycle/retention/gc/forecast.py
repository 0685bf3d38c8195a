"""Predicts what a gc would do, without doing it."""

import time

from ckptfs.catalog.garbage import Garbage
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import COLLECTED, EPOCH
from ckptfs.model import show
from ckptfs.repository.keys import epoch_in
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.ranking import checkpoints
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.retention.gc import expiry, plan
from ckptfs_lifecycle.retention.gc.collector import Collected


def is_worthwhile(store: Store) -> bool:
    """Say whether a gc could free anything. This asks the catalog alone, and scans no chunks."""
    catalog, now = store.catalog, time.time()
    snapshot, last = last_snapshot(catalog), catalog.get(COLLECTED)
    if snapshot is None:
        return False
    settings = [snapshot.key, store.settings.grace, store.settings.max_unused]
    if last is None or last["as"] != settings or (last["again"] is not None and last["again"] <= now):
        return True
    return bool(expiry.abandoned(catalog, now) or expiry.expired(catalog, now, store.settings.grace))


def estimate(store: Store, repository: Repository) -> Collected:
    """Estimate what `collect` would do. This needs no lease, and changes nothing."""
    survey(store)
    store.catalog.chunks.load_all()
    catalog, settings, now = store.catalog, store.settings, time.time()
    gone = expiry.expired(catalog, now, settings.grace)
    usage = Garbage(catalog).usage(expiry.versions_freed(catalog, gone))
    objects, snapshot = list(repository.objects()), last_snapshot(catalog)
    dead = {p.name for p in usage if not p.live and (p.state != "forgotten" or p.state_at <= now)}
    doomed = [each for each in objects if each.key in dead]
    if snapshot:
        epoch = catalog.get(EPOCH) or epoch_in(snapshot.key)
        strays = plan.stray_packs(objects, Garbage(catalog).pack_names(), epoch)
        doomed += plan.older(strays + plan.temporaries(objects), now, settings.grace)
        doomed += plan.old_metadata(objects, snapshot, epoch) + plan.old_epochs(objects, epoch)
    repacks = plan.choose_repacks(usage, settings.max_unused, catalog.last_id() + 1)
    old, saved = sum(pack.size for pack in repacks), sum(map(plan.unused, repacks))
    return Collected(
        [show(g.path) for g in checkpoints(gone)],
        len(doomed) + (0 if settings.grace else len(repacks)),
        sum(each.size for each in doomed) + (0 if settings.grace else old),
        old - saved,
        old if settings.grace else 0,
        sum(plan.unused(pack) for pack in usage if pack.live) - saved,
    )
