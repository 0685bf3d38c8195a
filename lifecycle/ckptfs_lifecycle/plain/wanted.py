"""Decide which checkpoints a job is given in its directory."""

from collections import defaultdict

from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.pointing import LenientContents
from ckptfs_lifecycle.retention import protection


def for_resuming(store: Store, shown: list[Generation]) -> set[bytes]:
    """Return the paths of those that a job may ask for.

    They are the newest of each series, what retention protects because something names it, and whatever
    belongs to the same save or step as one of those.
    """
    runs, wanted = defaultdict[bytes, list[Generation]](list), set[bytes]()
    for g in shown:
        runs[g.run] += [] if ranking.is_thinned(g) or g.info.staging else [g]
    links = protection.links_in(store)
    with LenientContents(store) as contents:
        for run, own in runs.items():
            reasons = protection.protections(store, contents, run, own, links)
            heads = [g for series in ranking.in_series(own) for g in ranking.newest(series)]
            heads += (g for g in own if set(reasons[g.path]) - {"pinned", "newest durable"})
            saves, steps = {g.evidence.save for g in heads} - {0}, {g.info.step for g in heads} - {None}
            wanted |= {g.path for g in heads}
            wanted |= {g.path for g in own if g.evidence.save in saves or g.info.step in steps}
    return wanted
