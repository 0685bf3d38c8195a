"""Keep the deleted checkpoints that a policy with `archive` selects.

Every survey that finds a deletion asks here, before anything could drop the checkpoint or leave it out of a
snapshot. The answer is recorded in the generation, so a node that lacks the policy keeps it too. Once a
snapshot has it, only `prune` takes it out of the archive.
"""

import os
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.state import WROTE
from ckptfs.config.retention import Policy
from ckptfs.model import lineage
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.records import generation_key
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.finished import save_of
from ckptfs_lifecycle.checkpoints.policy import Candidate, check_applies, plan_archive, plan_run, policy_for
from ckptfs_lifecycle.checkpoints.saves import files_of, is_loose
from ckptfs_lifecycle.layouts import names


def update(store: Store, runs: Iterable[bytes]) -> None:
    """Archive what these runs' policies select. The caller holds the survey's lock.

    One that is displaced before its upload leaves again, so that `keep_last` cannot add to a backlog.
    """
    catalog = store.catalog
    for run in runs:
        policy = policy_for(os.fsdecode(run), store.settings.retention)
        if not (policy and policy.archive and catalog.get(WROTE)):  # A reader goes by the writer's word.
            continue
        generations = catalog.generations.in_run(run)
        kept = selected(catalog, generations, policy)
        for g in (g for g in generations if g.state is State.DELETED and g.info.archived != (g.id in kept)):
            if g.id in kept or not catalog.published.has(generation_key(g.id)):
                catalog.generations.save(replace(g, info=replace(g.info, archived=g.id in kept)))


def release(catalog: Catalog, generation: Generation) -> None:
    """Take a checkpoint out of the archive. Its grace time starts now."""
    info = replace(generation.info, archived=False, pruned=True)
    catalog.generations.save(replace(generation, state_at=time.time(), info=info))


def to_restore(known: Iterable[Generation], step: int | None) -> list[Generation]:
    """Return, for each path, its whole save of `step`; without a step, its last archived or pinned one."""
    fitting = (g for g in known if (g.is_kept if step is None else g.whole and g.info.step == step))
    ordered = sorted(fitting, key=lambda g: (not g.info.rolled_back, g.saved_at, len(g.files), g.order))
    by_path = {g.path: g for g in ordered}
    return [g for path, g in by_path.items() if by_path.keys().isdisjoint(lineage(path)[:-1])]


def selected(
    catalog: Catalog, run: Sequence[Generation], policy: Policy, *, strict: bool = False
) -> dict[int, tuple[str, ...]]:
    """Return, by id, the rules that keep each of a run's deleted generations, for those that any keeps.

    A run that was removed is not counted together with a later one of the same name. With `strict`, raise
    UsageError for a rule that cannot match.
    """
    histories = defaultdict[int, list[Generation]](list)
    for g in ranking.checkpoints(run):
        if g.whole and not (g.info.staging or ranking.is_thinned(g)):
            histories[g.evidence.run_removed].append(g)
    found: dict[int, tuple[str, ...]] = {}
    for history in histories.values():
        saves = {_name(g): g for g in _one_for_each_save(history)}
        series = [[_candidate(catalog, g, run) for g in each] for each in ranking.in_series(saves.values())]
        if strict:
            check_applies([candidate for each in series for candidate in each], policy)
        planned = plan_archive(series, policy, time.time())
        found |= {saves[name].id: rules for name, rules in planned.items() if not saves[name].visible}
    return found


def old_enough_to_round(catalog: Catalog, run: Sequence[Generation], age: float) -> set[int]:
    """Return the archived generations that may be rounded. The run's two newest count wherever they are."""
    histories, found = defaultdict[int, list[Generation]](list), set[int]()
    for g in ranking.checkpoints(run):
        if (g.is_archived or (g.visible and g.whole)) and not (g.info.rolled_back or g.info.staging):
            histories[g.evidence.run_removed].append(g)
    for history in histories.values():
        saves = {_name(g): g for g in _one_for_each_save(history) if not _may_be_shard(g)}
        series = [[_candidate(catalog, g, run) for g in each] for each in ranking.in_series(saves.values())]
        verdicts = plan_run(series, Policy(round_optimizer_after=age), time.time())
        found |= {saves[verdict.candidate.path].id for verdict in verdicts if verdict.round}
    return found


def _may_be_shard(g: Generation) -> bool:
    is_numbered = is_loose(g) and g.has_step_name
    return is_numbered and not names.has_step_word(g.name)


def _one_for_each_save(history: Iterable[Generation]) -> Iterator[Generation]:
    """Yield for each save the generation with the most files.

    One save has several if it was seen in stages, edited, renamed, or seen half deleted.
    """
    forms = defaultdict[Hashable, list[Generation]](list)
    for g in history:
        forms[files_of(g)[b""].serial if is_loose(g) else save_of(g), is_loose(g)].append(g)
    for same in forms.values():
        last = max(same, key=lambda g: g.order)  # The exact form may have come back after a rounded one.
        is_pruned = any(g.info.pruned for g in same if g.rounding == last.rounding)
        if left := [g for g in same if g.visible or g.info.archived or not is_pruned]:
            yield max(left, key=lambda g: (len(g.files), g.visible, g.info.archived, g.order))


def _name(generation: Generation) -> str:
    """Return a name that is unique in the run, where several generations may have one path."""
    return f"{os.fsdecode(generation.path)} ({generation.id})"


def _candidate(catalog: Catalog, g: Generation, run: Sequence[Generation]) -> Candidate:
    return Candidate(
        *(_name(g), g.info.step, g.saved_at / 1e9, g.info.size, g.info.metrics),
        good=ranking.is_good(catalog, g, run),
        protected=("in the tree",) * g.visible + ("pinned",) * g.info.pinned,
        save=(g.evidence.save or None) if is_loose(g) else None,
    )
