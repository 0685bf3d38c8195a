"""Remove from the tree the checkpoints that no rule keeps. gc frees them after the grace time."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from ckptfs.catalog.garbage import Garbage
from ckptfs.config.retention import Policy
from ckptfs.errors import Damaged, UsageError
from ckptfs.model import show, within
from ckptfs.repository.generation import State
from ckptfs.store.contents import Contents
from ckptfs.store.peer_wait import again_once_uploaded
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import archive, moving, ranking
from ckptfs_lifecycle.checkpoints.finding import no_such_path
from ckptfs_lifecycle.checkpoints.policy import policy_for
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention import protection, weights_only
from ckptfs_lifecycle.retention.decisions import Decision, Pruned, by_save, delete_unless_pinned
from ckptfs_lifecycle.retention.gc.expiry import expired, versions_freed
from ckptfs_lifecycle.retention.planner import plan_again, plan_archive, plan_shown, runs_under


@again_once_uploaded
def prune(
    store: Store,
    top: bytes,
    policies: Sequence[Policy],
    *,
    quarantined: bool = False,
    drop_archived: bool = False,
    dry_run: bool = False,
    measure: bool = False,
    publisher: Callable[[], Publisher] | None = None,
    cancel: threading.Event | None = None,
) -> Pruned:
    """Apply to each run at or below `top` the first policy that matches it. Rounding needs a `publisher`."""
    result, plans = Pruned(), []
    if policies:  # Even rules that were just given count by the volume's layouts.
        store.require_settings()
    if measure:
        store.catalog.chunks.load_all()
    with surveyed(store), Contents(store, waits=False) as contents:
        everything = ranking.checkpoints(store.catalog.generations.under(top))
        if not everything and store.catalog.tree.resolve(top) is None:
            raise no_such_path(top)
        runs = runs_under(store, top, everything) if policies else {}
        matched = {run: policy for run in runs if (policy := policy_for(os.fsdecode(run), policies))}
        if top and runs and not matched:
            raise UsageError(
                f"No policy in {store.config_path} or in the volume matches {show(top)}. "
                "Add one, or give a rule."
            )
        signs = {run: protection.pointer_candidates(store, run) for run in matched}
        links = protection.links_in(store) if matched else {}
        for run, policy in matched.items():
            try:
                decisions, unsure = plan_shown(store, contents, run, runs[run], policy, links)
                plans.append((run, decisions))
                result.unsure += unsure
            except (UsageError, Damaged) as error:
                result.problems.append(error)
        discarded = [
            delete_unless_pinned(g) for g in everything if quarantined and g.state is State.QUARANTINED
        ]
        failed = matched.keys() - {run for run, _ in plans}
        deleted = [g for g in everything if g.state is State.DELETED]
        archived = plan_archive(
            store, {g.run for g in deleted if within(g.run, top)} - failed, policies, result
        )
        if drop_archived:
            archived = [delete_unless_pinned(g) for g in deleted if g.is_archived]
        result.decisions = archived + [decision for _, plan in plans for decision in plan] + discarded
        if measure:
            result.freed_bytes = _freed_bytes(store, result.decisions)
        if not dry_run:
            _apply_to_archive(store, archived)
            for run, plan in plans:
                for save in by_save([each for each in plan if each.action in ("delete", "thin")]):
                    _apply(store, save, run, signs[run])
            for g in (
                d.generation for d in discarded if d.action == "delete" and not d.generation.info.pruned
            ):
                store.catalog.generations.save(
                    replace(g, state_at=time.time(), info=replace(g.info, pruned=True))
                )
    due = [save for plan in (archived, *(plan for _, plan in plans)) for save in _saves_to_round(plan)]
    if due and (measure or not dry_run):
        from ckptfs_lifecycle.retention.rounding.driver import round_saves  # It imports numpy.

        assert dry_run or publisher
        round_saves(store, due, policies, plan_again, result, None if dry_run else publisher, cancel)
    return result


def _saves_to_round(decisions: list[Decision]) -> list[list[Decision]]:
    return by_save([decision for decision in decisions if decision.action == "round"])


def _apply_to_archive(store: Store, decisions: list[Decision]) -> None:
    with store.catalog.write() if decisions else nullcontext():
        for decision in decisions:
            if decision.action == "delete":
                archive.release(store.catalog, decision.generation)
            elif not (g := decision.generation).info.archived:
                store.catalog.generations.save(replace(g, info=replace(g.info, archived=True)))


def _apply(store: Store, save: list[Decision], run: bytes, pointer_candidates: object) -> None:
    """Delete or thin each save in one transaction, so that no snapshot or crash sees half of it."""
    try:
        with store.catalog.write():
            protection.require_same_pointers(store, run, pointer_candidates)
            for decision in save:
                generation = decision.generation
                if decision.action == "thin":
                    weights_only.thin(store, generation, decision.dropped)
                else:
                    state = State.DELETED if generation.whole else State.QUARANTINED
                    moving.take_out(store, generation, state, pruned=True)
    except moving.Changed:
        for decision in save:
            decision.action, decision.kept_by, decision.dropped = "keep", ("changed meanwhile",), []


def _freed_bytes(store: Store, decisions: list[Decision]) -> int:
    """Estimate what gc will free. Checkpoints deleted earlier are left out: they expire no later."""
    catalog, garbage = store.catalog, Garbage(store.catalog)
    going = [d for d in decisions if d.action in ("delete", "thin")]
    if not going:
        return 0
    weights = {
        version
        for d in going
        for name, version in d.generation.versions().items()
        if d.action == "thin" and name not in d.dropped
    }
    with catalog.read():
        earlier = expired(catalog, time.time(), 0)
        before = garbage.usage(versions_freed(catalog, earlier))
        after = garbage.usage(versions_freed(catalog, earlier + [d.generation for d in going], weights))
    return sum(pack.live_bytes for pack in before) - sum(pack.live_bytes for pack in after)
