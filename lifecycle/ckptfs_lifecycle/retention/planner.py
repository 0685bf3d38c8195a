"""Decide what a policy does with each checkpoint of a run, shown or archived. Nothing is changed here."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ckptfs.config.retention import Policy
from ckptfs.errors import UsageError
from ckptfs.model import lineage, show, within
from ckptfs.repository.generation import Generation
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import archive, ranking
from ckptfs_lifecycle.checkpoints.finished import save_of
from ckptfs_lifecycle.checkpoints.pointing import Links
from ckptfs_lifecycle.checkpoints.policy import UNSURE, plan_run, policy_for
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.retention import candidates, protection, steps, weights_only
from ckptfs_lifecycle.retention.decisions import Action, Decision, Pruned, Unsure, delete_unless_pinned
from ckptfs_lifecycle.retention.rounding.due import choose_rounding


def runs_under(store: Store, top: bytes, generations: list[Generation]) -> dict[bytes, list[Generation]]:
    """Group the visible generations by the run that governs them. A policy needs all of a run."""
    runs = defaultdict[bytes, list[Generation]](list)
    layouts = Layouts(store.settings.layouts)
    around = [g for above in lineage(top)[:-1] for g in store.catalog.generations.at(above)]
    for g in (g for g in generations + around if g.visible):
        if not within(run := weights_only.governing_run(g.run), top):
            raise UsageError(f"{show(top)} is only part of a run. Give the run, {show(run)}.")
        runs[run].append(candidates.as_configured(layouts, g))
    return dict(sorted(runs.items()))


def plan_shown(
    store: Store, contents: Contents, run: bytes, shown: list[Generation], policy: Policy, links: Links
) -> tuple[list[Decision], list[Unsure]]:
    protected, now = protection.protections(store, contents, run, shown, links), time.time()
    series = candidates.series_of(store, run, shown, protected)
    verdicts = {v.candidate.path: v for v in plan_run(series, policy, now)}
    unsure = candidates.unsure(store, contents, run, shown)
    reached = {
        g.path for g in unsure if (v := verdicts[os.fsdecode(g.path)]).thin or v.round or not v.kept_by
    }
    if reached:
        spared = {os.fsdecode(g.path) for g in unsure}
        series = [
            [replace(c, protected=(*c.protected, UNSURE)) if c.path in spared else c for c in each]
            for each in series
        ]
        verdicts = {v.candidate.path: v for v in plan_run(series, policy, now)}
    decisions = []
    for g in sorted(shown, key=lambda g: (g.info.series, ranking.by_step(g))):
        verdict = verdicts[os.fsdecode(g.path)]
        dropped = weights_only.optimizer_files(store, contents, g) if verdict.thin else []
        action: Action = "thin" if dropped else "keep" if verdict.kept_by else "delete"
        decisions.append(Decision(g, action, verdict.kept_by, dropped, verdict.candidate.save))
    choose_rounding(store, [d for d in decisions if verdicts[os.fsdecode(d.generation.path)].round], policy)
    return decisions, _by_shape(run, unsure, reached)


def _by_shape(run: bytes, unsure: list[Generation], reached: set[bytes]) -> list[Unsure]:
    shapes = defaultdict[str, dict[bytes, str]](dict)
    for g in sorted(unsure, key=ranking.by_time):
        name = g.name
        shapes[steps.shape(name)][g.path] = name
    return [
        Unsure(run, shape, list(names), steps.layout_for(os.fsdecode(run), list(names.values())))
        for shape, names in shapes.items()
        if reached & names.keys()
    ]


def plan_archive(
    store: Store, runs: set[bytes], policies: Sequence[Policy], result: Pruned
) -> list[Decision]:
    """Decide on what is archived or should be. A policy without `archive` has no say in that."""
    decisions = []
    for run in sorted(runs):
        if (policy := policy_for(os.fsdecode(run), policies)) and policy.archive:
            generations = sorted(store.catalog.generations.in_run(run), key=ranking.by_step)
            try:
                kept = archive.selected(store.catalog, generations, policy, strict=True)
            except UsageError as error:
                result.problems.append(error)
                continue
            own = [
                Decision(g, "keep", ("archived", *kept[g.id])) if g.id in kept else delete_unless_pinned(g)
                for g in generations
                if g.is_archived or g.id in kept
            ]
            if (age := policy.round_optimizer_after) is not None:
                old = archive.old_enough_to_round(store.catalog, generations, age)
                for decision in own:  # Many saves may have had one path.
                    g = decision.generation
                    decision.save = run, g.evidence.run_removed, save_of(g) if is_loose(g) else -g.id
                choose_rounding(store, [d for d in own if d.generation.id in old], policy)
            decisions += own
    return decisions


def plan_again(store: Store, contents: Contents, policy: Policy, generation: Generation) -> list[Decision]:
    """Decide afresh on the part of its run that a generation is in: what is shown, or the archive."""
    run = generation.run
    if not generation.visible:
        return plan_archive(store, {run}, [policy], Pruned())
    shown = runs_under(store, run, ranking.checkpoints(store.catalog.generations.under(run))).get(run, [])
    return plan_shown(store, contents, run, shown, policy, protection.links_in(store))[0]
