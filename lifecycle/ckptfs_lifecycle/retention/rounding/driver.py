"""Round the saves that a prune has chosen, and swap each in if it is still due."""

import os
import threading
from collections.abc import Callable, Sequence

from ckptfs.config.retention import Policy
from ckptfs.errors import Cancelled, CkptfsError, Held, Unreachable
from ckptfs.model import show
from ckptfs.repository.generation import Generation
from ckptfs.store.contents import Contents
from ckptfs.store.peer_wait import again_once_uploaded
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving
from ckptfs_lifecycle.checkpoints.policy import policy_for
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention import protection
from ckptfs_lifecycle.retention.decisions import Decision, Pruned
from ckptfs_lifecycle.retention.rounding.due import rule_of
from ckptfs_lifecycle.retention.rounding.rounder import rounder_of
from ckptfs_lifecycle.retention.rounding.saving import Saving

PlanAgain = Callable[[Store, Contents, Policy, Generation], list[Decision]]


def round_saves(
    store: Store,
    due: list[list[Decision]],
    policies: Sequence[Policy],
    plan_again: PlanAgain,
    result: Pruned,
    publisher: Callable[[], Publisher] | None,
    cancel: threading.Event | None,
) -> None:
    """Round each save in turn, or without a `publisher` only measure it. Saves and snapshots go on."""
    saving, rounded = Saving(store.catalog), set[int]()
    for save in due:
        generations = [decision.generation for decision in save]
        policy = policy_for(os.fsdecode(generations[0].run), policies)
        assert policy is not None
        try:
            with rounder_of(store, generations, rule_of(policy), cancel, dry_run=not publisher) as rounder:
                if publisher:
                    rounder.upload(publisher, cancel)
                    _swap_if_still_due(store, policy, generations, plan_again, rounder.swap)
                rounded |= {file.generation.id for file in rounder.files}
                saving.add(rounder.files if result.freed_bytes is not None else ())
        except moving.Changed:
            for decision in save:
                decision.kept_by += ("changed meanwhile",)
        except Cancelled:
            break
        except Held:
            raise
        except Unreachable as error:
            result.problems.append(error)
            break
        except CkptfsError as error:
            result.problems.append(CkptfsError(f"{show(generations[0].path)} was not rounded. {error}"))
    for decision in (d for save in due for d in save if d.generation.id not in rounded):
        decision.action = "keep"
    if result.freed_bytes is not None:
        result.freed_bytes += saving.total()


@again_once_uploaded
def _swap_if_still_due(
    store: Store,
    policy: Policy,
    save: list[Generation],
    plan_again: PlanAgain,
    swap: Callable[[list[Generation]], None],
) -> None:
    """Decide again, since during the upload it may have been pinned, or have become one of the newest."""
    catalog, run = store.catalog, save[0].run
    with surveyed(store), Contents(store, waits=False) as contents:
        signs = protection.pointer_candidates(store, run)
        decisions = plan_again(store, contents, policy, save[0])
        due = {decision.generation.id for decision in decisions if decision.action == "round"}
        with catalog.write():
            protection.require_same_pointers(store, run, signs)
            current = [found for g in save if g.id in due and (found := catalog.generations.find(g.id))]
            if len(current) < len(save):
                raise moving.Changed("It is no longer to be rounded.")
            swap(current)
