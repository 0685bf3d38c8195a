"""Remove from the tree the checkpoints that no rule keeps. gc frees them after the grace time."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

from ckptfs.catalog.garbage import Garbage
from ckptfs.config.retention import ROUND_BITS, Policy
from ckptfs.errors import Cancelled, CkptfsError, Damaged, Held, Unreachable, UsageError
from ckptfs.model import join, lineage, show, split, within
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.judgement import Rounding
from ckptfs.store.contents import Contents
from ckptfs.store.peer_wait import again_once_uploaded
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import archive, moving, ranking
from ckptfs_lifecycle.checkpoints.finished import save_of
from ckptfs_lifecycle.checkpoints.pointing import Links
from ckptfs_lifecycle.checkpoints.policy import UNSURE, plan_run, policy_for
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention import candidates, protection, steps, weights_only
from ckptfs_lifecycle.retention.gc.expiry import expired, versions_freed

Action = Literal["keep", "delete", "thin", "round"]


@dataclass
class Decision:
    generation: Generation
    action: Action
    kept_by: tuple[str, ...] = ()
    dropped: list[bytes] = field(default_factory=list)
    """The files that thinning drops."""
    save: Hashable = None
    """Equal for the loose files of one save."""


@dataclass
class Unsure:
    """Checkpoints that a rule would have reached, had the number in their names been known to be a step."""

    run: bytes
    shape: str
    """Their name with its numbers masked."""
    paths: list[bytes]
    layout: str
    """The table for config.toml that says that it is a step."""

    def __str__(self) -> str:
        return (
            f"All {len(self.paths)} of {show(join(self.run, os.fsencode(self.shape)))} are kept, because the "
            "number may count shards or seeds and not steps."
        )


@dataclass
class Pruned:
    decisions: list[Decision] = field(default_factory=list)
    problems: list[CkptfsError] = field(default_factory=list)
    """One for each run that was left alone."""
    unsure: list[Unsure] = field(default_factory=list)
    freed_bytes: int | None = None
    """What the remote's chunks shrink by, once gc has run. None unless it was asked for."""

    @property
    def changed(self) -> bool:
        return any(decision.action != "keep" for decision in self.decisions)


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
            raise UsageError(f"There is no {show(top)} in this volume. `ckptfs ls` lists its checkpoints.")
        runs = _runs(store, top, everything) if policies else {}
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
                decisions, unsure = _plan(store, contents, run, runs[run], policy, links)
                plans.append((run, decisions))
                result.unsure += unsure
            except (UsageError, Damaged) as error:
                result.problems.append(error)
        discarded = [
            _delete_unless_pinned(g) for g in everything if quarantined and g.state is State.QUARANTINED
        ]
        failed = matched.keys() - {run for run, _ in plans}
        deleted = [g for g in everything if g.state is State.DELETED]
        archived = _plan_archive(
            store, {g.run for g in deleted if within(g.run, top)} - failed, policies, result
        )
        if drop_archived:
            archived = [_delete_unless_pinned(g) for g in deleted if g.is_archived]
        result.decisions = archived + [decision for _, plan in plans for decision in plan] + discarded
        if measure:
            result.freed_bytes = _freed_bytes(store, result.decisions)
        if not dry_run:
            _apply_to_archive(store, archived)
            for run, plan in plans:
                for save in _saves([each for each in plan if each.action in ("delete", "thin")]):
                    _apply(store, save, run, signs[run])
            for g in (
                d.generation for d in discarded if d.action == "delete" and not d.generation.info.pruned
            ):
                store.catalog.generations.save(
                    replace(g, state_at=time.time(), info=replace(g.info, pruned=True))
                )
    due = [save for plan in (archived, *(plan for _, plan in plans)) for save in _saves_to_round(plan)]
    if due and (measure or not dry_run):
        assert dry_run or publisher
        _round(store, due, policies, result, None if dry_run else publisher, cancel)
    return result


def _round(
    store: Store,
    due: list[list[Decision]],
    policies: Sequence[Policy],
    result: Pruned,
    publisher: Callable[[], Publisher] | None,
    cancel: threading.Event | None,
) -> None:
    """Round each save in turn, or without a `publisher` only measure it. Saves and snapshots go on."""
    from ckptfs_lifecycle.retention.rounding.rounder import rounder_of
    from ckptfs_lifecycle.retention.rounding.saving import Saving

    saving, rounded = Saving(store.catalog), set[int]()
    for save in due:
        generations = [decision.generation for decision in save]
        policy = policy_for(os.fsdecode(generations[0].run), policies)
        assert policy is not None
        try:
            with rounder_of(store, generations, _rule(policy), cancel, dry_run=not publisher) as rounder:
                if publisher:
                    rounder.upload(publisher, cancel)
                    _swap_if_still_due(store, policy, generations, rounder.swap)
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


def _saves_to_round(decisions: list[Decision]) -> list[list[Decision]]:
    return _saves([decision for decision in decisions if decision.action == "round"])


def _rule(policy: Policy) -> Rounding:
    return Rounding(policy.round_bits or ROUND_BITS, policy.round_masters)


@again_once_uploaded
def _swap_if_still_due(
    store: Store, policy: Policy, save: list[Generation], swap: Callable[[list[Generation]], None]
) -> None:
    """Decide again, since during the upload it may have been pinned, or have become one of the newest."""
    catalog, run = store.catalog, save[0].run
    with surveyed(store), Contents(store, waits=False) as contents:
        signs = protection.pointer_candidates(store, run)
        if save[0].visible:
            shown = _runs(store, run, ranking.checkpoints(catalog.generations.under(run))).get(run, [])
            decisions, _ = _plan(store, contents, run, shown, policy, protection.links_in(store))
        else:
            decisions = _plan_archive(store, {run}, [policy], Pruned())
        due = {decision.generation.id for decision in decisions if decision.action == "round"}
        with catalog.write():
            _require_same_pointers(store, run, signs)
            current = [found for g in save if g.id in due and (found := catalog.generations.find(g.id))]
            if len(current) < len(save):
                raise moving.Changed("It is no longer to be rounded.")
            swap(current)


def _require_same_pointers(store: Store, run: bytes, pointer_candidates: object) -> None:
    if protection.pointer_candidates(store, run) != pointer_candidates:
        raise moving.Changed("A pointer has just changed.")


def _runs(store: Store, top: bytes, generations: list[Generation]) -> dict[bytes, list[Generation]]:
    """Group the visible generations by the run that governs them. A policy needs all of a run."""
    runs = defaultdict[bytes, list[Generation]](list)
    layouts = Layouts(store.settings.layouts)
    around = [g for above in lineage(top)[:-1] for g in store.catalog.generations.at(above)]
    for g in (g for g in generations + around if g.visible):
        if not within(run := weights_only.governing_run(g.run), top):
            raise UsageError(f"{show(top)} is only part of a run. Give the run, {show(run)}.")
        runs[run].append(candidates.as_configured(layouts, g))
    return dict(sorted(runs.items()))


def _plan(
    store: Store,
    contents: Contents,
    run: bytes,
    shown: list[Generation],
    policy: Policy,
    links: Links,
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
    _choose_rounding(store, [d for d in decisions if verdicts[os.fsdecode(d.generation.path)].round], policy)
    return decisions, _by_shape(run, unsure, reached)


def _choose_rounding(store: Store, old: list[Decision], policy: Policy) -> None:
    """A save waits until its verdict is final and the remote has it, so that the exact one can come back."""
    for save in _saves(old):
        generations = [decision.generation for decision in save]
        if (
            not all(g.evidence.rounding_tried.covers(_rule(policy)) for g in generations)
            and all(decision.action == "keep" for decision in save)
            and all(g.is_final and ranking.is_durable(store.catalog, g) for g in generations)
        ):
            for decision in save:
                decision.action = "round"


def _by_shape(run: bytes, unsure: list[Generation], reached: set[bytes]) -> list[Unsure]:
    shapes = defaultdict[str, dict[bytes, str]](dict)
    for g in sorted(unsure, key=ranking.by_time):
        name = os.fsdecode(split(g.path)[1])
        shapes[steps.shape(name)][g.path] = name
    return [
        Unsure(run, shape, list(names), steps.layout_for(os.fsdecode(run), list(names.values())))
        for shape, names in shapes.items()
        if reached & names.keys()
    ]


def _saves(decisions: list[Decision]) -> list[list[Decision]]:
    saves = defaultdict[Hashable, list[Decision]](list)
    for each in decisions:
        saves[each.generation.path if each.save is None else each.save].append(each)
    return list(saves.values())


def _plan_archive(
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
                Decision(g, "keep", ("archived", *kept[g.id])) if g.id in kept else _delete_unless_pinned(g)
                for g in generations
                if g.is_archived or g.id in kept
            ]
            if (age := policy.round_optimizer_after) is not None:
                old = archive.old_enough_to_round(store.catalog, generations, age)
                for decision in own:  # Many saves may have had one path.
                    g = decision.generation
                    decision.save = run, g.evidence.run_removed, save_of(g) if is_loose(g) else -g.id
                _choose_rounding(store, [d for d in own if d.generation.id in old], policy)
            decisions += own
    return decisions


def _apply_to_archive(store: Store, decisions: list[Decision]) -> None:
    with store.catalog.write() if decisions else nullcontext():
        for decision in decisions:
            if decision.action == "delete":
                archive.release(store.catalog, decision.generation)
            elif not (g := decision.generation).info.archived:
                store.catalog.generations.save(replace(g, info=replace(g.info, archived=True)))


def _delete_unless_pinned(generation: Generation) -> Decision:
    return (
        Decision(generation, "keep", ("pinned",))
        if generation.info.pinned
        else Decision(generation, "delete")
    )


def _apply(store: Store, save: list[Decision], run: bytes, pointer_candidates: object) -> None:
    """Delete or thin each save in one transaction, so that no snapshot or crash sees half of it."""
    try:
        with store.catalog.write():
            _require_same_pointers(store, run, pointer_candidates)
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
