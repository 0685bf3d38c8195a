"""Healing: making each run show its newest whole checkpoint to the job that will resume from it."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ckptfs.catalog.db import retrying
from ckptfs.errors import Damaged, Unreachable, UsageError
from ckptfs.model import join, show, split
from ckptfs.mount.vfs.rules import let_kernel_forget
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving, ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode
from ckptfs_lifecycle.checkpoints.losses import missing_versions, still_unreadable
from ckptfs_lifecycle.checkpoints.pointing import LenientContents, pointers_in
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.heal.candidates import lost_versions
from ckptfs_lifecycle.heal.peers import await_heartbeats, await_uploads
from ckptfs_lifecycle.heal.plan import HealPlan, Repoint, Run, plan_healing
from ckptfs_lifecycle.heal.reinstate import reinstate
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

_TEMPORARY = re.compile(rb"\.tmp.*|.*\.(tmp|part)(\..*)?", re.DOTALL)
_MAX_WAITS = 6
InUse = Callable[[bytes, float], bool]
"""Takes a run and when it last changed, and says whether another job on this node may be saving in it."""


def heal(
    store: Store,
    tell: Notify,
    *,
    dry_run: bool = False,
    nans: bool = False,
    starting: bool = False,
    in_use: InUse | None = None,
) -> bool:
    """Heal every run, and return whether anything was wrong. On a live mount, wait out fresh changes.

    With `nans`, a checkpoint in which NaNs have been counted is treated like a damaged one. A node that is
    `starting` leaves alone every run in which a job on another node has written and may still be running.
    It does the same with those that are `in_use`.
    """
    if store.catalog.shared and not dry_run:
        await_heartbeats(store, tell)
        await_uploads(store, tell, of_ended_jobs=starting)
    for version in () if dry_run else retrying(lambda: missing_versions(store)):
        retrying(partial(store.catalog.versions.update, version, damaged=1))
    brought = retrying(lambda: reinstate(store, tell, dry_run=dry_run, starting=starting))
    healed = retrying(
        lambda: _heal(store, tell, dry_run=dry_run, nans=nans, starting=starting, in_use=in_use)
    )
    return healed or brought


def _heal(
    store: Store, tell: Notify, *, dry_run: bool, nans: bool, starting: bool, in_use: InUse | None
) -> bool:
    settle = store.settings.settle_time if store.is_mounted or store.catalog.nodes.others() else 0
    healed, waits, runs = False, 0, None
    while True:
        unsettled: dict[bytes, float] = {}
        with surveyed(store), LenientContents(store) as contents:
            for found in _runs(store, contents, runs, nans=nans):
                run = _with_losses(store, found, record=not dry_run)
                remedy = plan_healing(run)
                if remedy.acts and starting and (host := _other_writer(store, run, in_use)):
                    remedy = HealPlan() if (only := plan_healing(run, after_read=True)).in_progress else only
                    if not remedy.set_aside:
                        tell(
                            f"{host} may be saving in {show(run.path)}, so it was left alone. "
                            "If that job is over, run `ckptfs heal`."
                        )
                        continue
                left = _changed_at(store, run.path) + settle - time.time() if remedy.acts and settle else 0
                if left > 0:
                    unsettled[run.path] = left
                    continue
                try:
                    if not dry_run:
                        _apply(store, contents, run, remedy)
                except moving.Changed:
                    unsettled[run.path] = settle
                    continue
                healed |= remedy.acts
                for line in _describe(run, remedy, dry_run=dry_run):
                    tell(line)
        waits, runs = waits + 1, set(unsettled)
        if not unsettled or waits > _MAX_WAITS:
            break
        tell(f"{show(min(unsettled))} has just changed. Waiting to see whether a save is in progress.")
        time.sleep(min(settle, max(unsettled.values())))
    for path in unsettled:
        tell(f"{show(path)} keeps changing, so it was left alone.")
    if healed and not dry_run:
        let_kernel_forget(store)
    return healed


def _other_writer(store: Store, run: Run, in_use: InUse | None) -> str | None:
    """Another job here, or a live node that has written in the run since a job on it last began or ended."""
    if in_use and in_use(run.path, _changed_at(store, run.path)):
        return "Another job on this mount"
    catalog = store.catalog
    others = {node.id: node for node in catalog.nodes.others()}
    versions = catalog.versions.among(v for g in run.generations for v in g.versions().values() if others)
    return next(
        (node.host for v in versions if (node := others.get(v.node or 0)) and v.id > node.since), None
    )


def set_aside_lost(store: Store, tell: Notify) -> None:
    """Heal the runs in which a node's death has cost a file. One with a save in progress must wait."""
    catalog = store.catalog
    lost = {v.id for v in catalog.versions.unstored() if v.is_lost and catalog.tree.inode_of_version(v.id)}
    if lost:
        _set_aside(store, lost, (State.CURRENT, State.PARTIAL), tell)


def set_aside_damaged(store: Store, version: int, tell: Notify) -> None:
    """Heal the runs whose checkpoints need a version that a read has just found damaged."""
    _set_aside(store, {version}, (State.CURRENT,), tell)


def _set_aside(store: Store, versions: set[int], states: tuple[State, ...], tell: Notify) -> None:
    catalog = store.catalog
    with suppress(moving.Changed, Unreachable), surveyed(store), LenientContents(store) as contents:
        shown = (g for state in states for g in catalog.generations.in_state(state))
        affected = {g.run for g in shown if not versions.isdisjoint(g.versions().values())}
        for run in _runs(store, contents, affected):
            remedy = plan_healing(run, after_read=True)
            _apply(store, contents, run, remedy)
            for line in _describe(run, remedy, dry_run=False) if remedy.acts else ():
                tell(line)
    let_kernel_forget(store)


def _runs(store: Store, contents: Contents, only: set[bytes] | None, *, nans: bool = False) -> Iterator[Run]:
    catalog, runs = store.catalog, dict[bytes, list[Generation]]()
    damaged = {
        version.id: version
        for version in (*catalog.versions.damaged(), *catalog.versions.among(missing_versions(store)))
    }
    unread = still_unreadable(store)
    for generation in catalog.generations.under():
        resumable = generation.state is not State.FROZEN and not ranking.is_thinned(generation)
        if resumable and (only is None or generation.run in only):
            runs.setdefault(generation.run, []).append(generation)
    for path, generations in sorted(runs.items()):
        if (directory := catalog.tree.resolve(path)) and directory.is_dir:
            children = {name: inode for _, name, inode in catalog.tree.children(directory.id)}
            temporary = (inode.mtime for name, inode in children.items() if _TEMPORARY.fullmatch(name))
            unfit = {g.id: "it holds NaNs" for g in generations if nans and ranking.health(catalog, g).nans}
            affected = {
                g.id: [damaged[v] for v in g.versions().values() if v in damaged] for g in generations
            }
            unfit |= {
                g.id: FaultCode.UNREADABLE.value for g in generations if unread & {*g.versions().values()}
            }
            unfit |= {number: FaultCode.DAMAGED.value for number, versions in affected.items() if versions}
            lost = {number for number, versions in affected.items() if not all(v.stored for v in versions)}
            pointers = [p for p in pointers_in(store, contents, path) if follows_newest(os.fsencode(p.name))]
            yield Run(path, generations, unfit, pointers, children.keys(), max(temporary, default=0), lost)


def _with_losses(store: Store, run: Run, *, record: bool) -> Run:
    lost = lost_versions(store, run)
    for version in lost if record else ():
        store.catalog.versions.update(version, damaged=1)
    affected = {
        g.id: FaultCode.DAMAGED.value for g in run.generations if lost and lost & {*g.versions().values()}
    }
    return run._replace(unfit={**run.unfit, **affected})


def _changed_at(store: Store, run: bytes) -> float:
    """When a run's directory, or a checkpoint in it, last changed."""
    catalog = store.catalog
    directory = catalog.tree.resolve(run)
    times = [entry.ctime for g in catalog.generations.in_run(run) if g.visible for entry in g.files.values()]
    return max([directory.ctime if directory else 0, *times]) / 1e9


def _apply(store: Store, contents: Contents, run: Run, remedy: HealPlan) -> None:
    """One transaction a run, so that no cut and no crash sees it half healed."""
    if not remedy.acts:
        return
    catalog = store.catalog
    copies = [moving.spare_copies(store, g, every=g.path != path) for path, g in remedy.bring_back.items()]
    olds = [_content(store, contents, join(run.path, each.name)) for each in remedy.repoint]
    with catalog.write():
        for bad in remedy.set_aside:
            pointers = {
                os.fsdecode(each.name): [each.kind, os.fsdecode(old)]
                for each, old in zip(remedy.repoint, olds, strict=True)
                if join(run.path, each.was) == bad.path
            }
            moving.take_out(store, bad, State.QUARANTINED, pointers=pointers)
        for (path, good), spare in zip(remedy.bring_back.items(), copies, strict=True):
            series = next(
                (bad.facts.series for bad in remedy.set_aside if bad.path == path), good.facts.series
            )
            moving.put_back(store, replace(good, facts=replace(good.facts, series=series)), spare, path)
        for each, old in zip(remedy.repoint, olds, strict=True):
            _repoint(store, run.path, each, old)
    catalog.sync()


def _content(store: Store, contents: Contents, pointer: bytes) -> bytes:
    inode = store.catalog.tree.resolve(pointer)
    with suppress(Damaged):
        if inode and inode.version:
            return contents.read(inode.version, 0, inode.size)
    return (inode and inode.target) or b""


def _repoint(store: Store, run: bytes, change: Repoint, old: bytes) -> None:
    if change.to is None:
        store.catalog.tree.remove(moving.directory_at(store, run), change.name, time.time_ns())
        return
    content = split(change.to.path)[1]
    if change.kind == "text":
        content = Layouts.pointer_text(os.fsdecode(change.name), os.fsdecode(content), old)
    moving.write_pointer(store, join(run, change.name), change.kind, content)


def _describe(run: Run, remedy: HealPlan, *, dry_run: bool) -> Iterator[str]:
    set_aside, brought, pointed, removed = (
        ("Would set aside", "Would bring back", "Would point", "Would remove")
        if dry_run
        else ("Set aside", "Brought back", "Pointed", "Removed")
    )
    for bad in remedy.set_aside:
        why = run.unfit.get(bad.id, bad.facts.fault)
        yield f"{set_aside} {show(bad.path)}: {str(why).rstrip('.')}. `ckptfs undelete` reverses this."
    for path, good in remedy.bring_back.items():
        saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(good.mtime / 1e9))
        yield f"{brought} {show(path)}, as " + (
            f"saved at {saved}." if good.path == path else f"a copy of {show(good.path)}."
        )
    for change in remedy.repoint:
        pointer = show(join(run.path, change.name))
        yield (
            f"{pointed} {pointer} to {show(change.to.path)}."
            if change.to
            else f"{removed} the pointer {pointer}."
        )
    for generation in remedy.in_progress:
        yield f"{show(generation.path)} is being written, so it was left alone."
    if remedy.starts_afresh:
        yield f"The run {show(run.path)} has no whole checkpoint. A job will start from the beginning."
    if spare := remedy.could_undelete:
        yield (
            f"The run {show(run.path)} has no checkpoint. Its last good one, {show(spare.path)}, "
            "can be undeleted."
        )


def undelete(store: Store, path: bytes, *, pinned: bool = False) -> Generation:
    """Bring back what was last deleted or set aside at `path`. What is there now trades places with it."""
    catalog = store.catalog
    with surveyed(store):
        history = ranking.checkpoints(catalog.generations.at(path))
        gone = (g for g in history if not g.visible and (g.facts.pinned or not pinned))
        wanted = max(gone, key=lambda g: (g.state_at, g.id), default=None)
        if wanted is None:
            which = "pinned, deleted" if pinned else "deleted"
            raise UsageError(f"No {which} checkpoint was at {show(path)}. `ckptfs ls --deleted` lists them.")
        copies = moving.spare_copies(store, wanted)
        with catalog.write():
            for shown in (g for g in history if g.visible):
                moving.take_out(store, shown, State.DELETED if shown.whole else State.QUARANTINED)
            back = moving.put_back(store, wanted, copies, path)
            for name, (kind, content) in wanted.facts.pointers.items():
                moving.write_pointer(store, join(wanted.run, os.fsencode(name)), kind, os.fsencode(content))
        catalog.sync()
    let_kernel_forget(store)
    return back
