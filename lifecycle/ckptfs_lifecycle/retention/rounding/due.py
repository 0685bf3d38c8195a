"""Choose which of the saves that are old enough get rounded now."""

from ckptfs.config.retention import ROUND_BITS, Policy
from ckptfs.repository.judgement import Rounding
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.retention.decisions import Decision, by_save


def rule_of(policy: Policy) -> Rounding:
    return Rounding(policy.round_bits or ROUND_BITS, policy.round_masters)


def choose_rounding(store: Store, old: list[Decision], policy: Policy) -> None:
    """Mark for rounding the old saves that are kept, and have not yet been rounded by this rule.

    A save waits until its verdict is final and the remote has it, so that the exact one can come back.
    """
    for save in by_save(old):
        generations = [decision.generation for decision in save]
        if (
            not all(g.evidence.rounding_tried.covers(rule_of(policy)) for g in generations)
            and all(decision.action == "keep" for decision in save)
            and all(g.is_final and ranking.is_durable(store.catalog, g) for g in generations)
        ):
            for decision in save:
                decision.action = "round"
