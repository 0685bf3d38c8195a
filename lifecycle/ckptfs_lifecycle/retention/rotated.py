"""Settles the saves that a job rotated away before they were uploaded, so that they do not pile up.

Such a save was deleted or overwritten by its user, and a later good one has overtaken it. It is uploaded
after all if the run's policy would keep it, and is otherwise dropped without waiting for the grace time.
"""

import logging
import os
import time
from collections.abc import Sequence

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.hot import HotIndex
from ckptfs.catalog.state import WANTED_SAVE
from ckptfs.config.retention import Policy
from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.records import generation_key
from ckptfs.store.store import Store
from ckptfs.text.units import MINUTE
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.policy import Candidate, plan_prune, policy_for
from ckptfs_lifecycle.hot_tier.deleted import classified
from ckptfs_lifecycle.publish.sync import backlog
from ckptfs_lifecycle.retention.gc.expiry import expired

log = logging.getLogger(__name__)
UNDO_SECONDS = MINUTE
"""How long a deletion can be undone even so, unless the disk is crowded."""


def settle(store: Store, *, crowded: bool, now: float | None = None) -> None:
    """Drop or upload the rotated saves. On a `crowded` disk, a successor need not be durable."""
    catalog, now = store.catalog, now or time.time()
    if not HotIndex(catalog).unnamed_pending():
        return
    wanted, unwanted = _sort_out(store, now, crowded=crowded)
    if unwanted:
        with classified(store):
            wanted, unwanted = _sort_out(store, now, crowded=crowded)
            for generation in unwanted:
                catalog.generations.remove(generation.id)
                log.info("Dropped %s. It was rotated away before it was uploaded.", show(generation.path))
        store.collect_garbage()
    if wanted and not backlog(store):  # One at a time, so that the next save does not queue behind many.
        with catalog.write() as tx:
            if tx.get(WANTED_SAVE) not in wanted:
                tx.set(WANTED_SAVE, max(wanted))
                catalog.changes.note_generation(max(wanted))


def _sort_out(store: Store, now: float, *, crowded: bool) -> tuple[list[int], list[Generation]]:
    """Return the ids of the overtaken saves that a policy would keep, and the other overtaken saves.

    What gc would spare, such as a pinned save or a run's last good one, is in neither list.
    """
    catalog, wanted, unwanted = store.catalog, [], []
    with catalog.read():
        candidates = {
            g.id: g
            for g in ranking.in_history(expired(catalog, now, 0 if crowded else UNDO_SECONDS))
            if g.state is State.DELETED
            and not g.info.pruned
            and not catalog.published.has(generation_key(g.id))
            and not ranking.health(catalog, g).stored
        }
        for run in {g.run for g in candidates.values()}:
            policy = policy_for(os.fsdecode(run), store.settings.retention)
            for series in ranking.in_series(ranking.in_history(catalog.generations.in_run(run))):
                leaders = ranking.newest_that(lambda g: _can_overtake(catalog, g, crowded=crowded), series)
                behind = [g for g in series if g.id in candidates and any(_follows(n, g) for n in leaders)]
                kept = _kept(catalog, series, policy, now) if policy and behind else set()
                wanted += [g.id for g in behind if g.id in kept]
                unwanted += [g for g in behind if g.id not in kept]
    return wanted, unwanted


def _can_overtake(catalog: Catalog, generation: Generation, *, crowded: bool) -> bool:
    is_sound = generation.is_final and ranking.is_good(catalog, generation)
    return is_sound and (crowded or ranking.is_durable(catalog, generation))


def _follows(later: Generation, earlier: Generation) -> bool:
    return all(order(later) > order(earlier) for order in (ranking.by_step, ranking.by_time))


def _kept(catalog: Catalog, series: Sequence[Generation], policy: Policy, now: float) -> set[int]:
    """Return those that the policy would keep had the job deleted none, or all if it cannot say."""
    saves = [g for g in series if g.whole and not g.info.pruned]
    candidates = [
        Candidate(
            *(str(g.id), g.info.step, g.saved_at / 1e9, g.info.size, g.info.metrics),
            good=ranking.is_good(catalog, g, series),
        )
        for g in saves
    ]
    try:
        return {int(each.candidate.path) for each in plan_prune(candidates, policy, now) if each.kept_by}
    except UsageError:
        return {g.id for g in saves}
