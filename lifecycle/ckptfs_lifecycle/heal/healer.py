"""Healing: making each run show its newest whole checkpoint to the job that will resume from it."""

import operator
import os
import time
from contextlib import suppress
from functools import partial

from ckptfs.catalog.db import retrying
from ckptfs.errors import NotUploaded, Unreachable, UsageError
from ckptfs.model import show, split, within
from ckptfs.mount.vfs.rules import let_kernel_forget
from ckptfs.progress import Notify, Progress
from ckptfs.repository.generation import Generation, State
from ckptfs.store import plain
from ckptfs.store.confirm import load_for_damage
from ckptfs.store.endings import await_endings
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving, ranking
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.checkpoints.finished import last_gone
from ckptfs_lifecycle.checkpoints.losses import missing_versions
from ckptfs_lifecycle.checkpoints.pointing import LenientContents
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.heal import living_job
from ckptfs_lifecycle.heal.apply import apply, describe
from ckptfs_lifecycle.heal.candidates import runs, with_losses
from ckptfs_lifecycle.heal.peers import await_heartbeats, await_uploads
from ckptfs_lifecycle.heal.plan import HealPlan, plan_healing
from ckptfs_lifecycle.heal.reinstate import reinstate, set_aside_with
from ckptfs_lifecycle.heal.run import Run
from ckptfs_lifecycle.layouts import Layouts

_MAX_WAITS = 6


def heal(
    store: Store,
    tell: Notify,
    top: bytes = b"",
    *,
    dry_run: bool = False,
    nans: bool = False,
    starting: bool = False,
    fetching: Progress | None = None,
) -> bool:
    """Heal the runs at or below `top`, or the one around it, and return whether anything was wrong.

    With `nans`, a checkpoint in which NaNs have been counted is treated like a damaged one. A mount or a job
    that is `starting` leaves alone what a living job has written. Otherwise a user has asked, and such a job
    counts as over once its run is quiet.

    Without FUSE, the directory then gets what a resume needs. If that proves damaged, healing goes on.
    """
    if store.catalog.shared and not dry_run:
        await_heartbeats(store, tell)
        await_uploads(store, tell, of_ended_jobs=starting)
    await_endings(store)
    with suppress(Unreachable):
        load_for_damage(store)
    living_job.open_files(store)
    found = Finder(store, Layouts(store.settings.layouts)).locate(top, store.catalog.tree.resolve(top))
    top = os.fsencode(found.run) if found else top
    if not (starting or dry_run):
        plain.ask(store, plain.Request.ABANDON, tell, path=top)
    for version in () if dry_run else retrying(lambda: missing_versions(store)):
        retrying(partial(store.catalog.versions.update, version, damaged=1))
    brought = retrying(lambda: reinstate(store, tell, top, dry_run=dry_run, starting=starting))
    healed = retrying(lambda: _heal(store, tell, top, dry_run=dry_run, nans=nans, starting=starting))
    while not dry_run and plain.ask(store, plain.Request.FOLLOW, tell, fetching).found_damage:
        healed |= _heal(store, tell, top, dry_run=False, nans=nans, starting=starting)
    return healed or brought


def _heal(store: Store, tell: Notify, top: bytes, *, dry_run: bool, nans: bool, starting: bool) -> bool:
    others = store.catalog.nodes.others()
    settle = store.settings.settle_time if store.is_mounted or others else 0
    healed, waits, wanted = False, 0, partial(within, top=top)
    while True:
        unsettled, opened = dict[bytes, float](), living_job.open_files(store)
        with surveyed(store), LenientContents(store, waits=False) as contents:
            for found in runs(store, contents, wanted, tell, nans=nans, explicit=not starting):
                run = with_losses(store, found, record=not dry_run)
                plan = plan_healing(run)
                # An open file can keep a torn save from the catalog.
                may_act = plan.acts or run.path in opened
                if may_act and (notice := _sign_of_a_save(store, run, opened, starting=starting)):
                    plan = HealPlan() if (only := plan_healing(run, after_read=True)).in_progress else only
                    if not plan.set_aside:
                        tell(notice)
                        continue
                waiting = plan.acts and settle and (others or not _are_jobs_over(store, run))
                if waiting and (left := _changed_at(store, run.path) + settle - time.time()) > 0:
                    unsettled[run.path] = left
                    continue
                try:
                    if not dry_run:
                        apply(store, contents, run, plan)
                except (moving.Changed, NotUploaded):
                    unsettled[run.path] = settle
                    continue
                healed |= plan.acts
                for line in describe(run, plan, dry_run=dry_run):
                    tell(line)
        waits, wanted = waits + 1, partial(operator.contains, unsettled)
        if not unsettled or waits > _MAX_WAITS:
            break
        tell(f"{show(min(unsettled))} has just changed. Waiting to see whether a save is in progress.")
        time.sleep(min(settle, max(unsettled.values())))
    for path in unsettled:
        tell(f"{show(path)} keeps changing, so it was left alone.")
    if healed and not (dry_run or plain.is_plain(store)):
        let_kernel_forget(store)
    return healed


def _are_jobs_over(store: Store, run: Run) -> bool:
    have_ended = all(ending.is_final for ending in run.last_jobs.values())
    return have_ended and not living_job.has_outlived_its_watcher(store, run.last_jobs)


def _sign_of_a_save(store: Store, run: Run, opened: dict[bytes, bytes], *, starting: bool) -> str | None:
    """Say why a run is left alone, if a save may be in progress that its checkpoints do not show."""
    if path := opened.get(run.path):
        return f"{show(path)} is being written, so {show(run.path)} was left alone."
    if not starting:
        return None
    is_ours = living_job.has_outlived_its_watcher(store, run.last_jobs)
    who = "A running job" if is_ours else _other_writer(store, run)
    return who and (
        f"{who} may be saving in {show(run.path)}, so it was left alone. "
        "If that job is over, run `ckptfs heal`."
    )


def _other_writer(store: Store, run: Run) -> str | None:
    """Return a live node that has written in the run since a job on it last began or ended."""
    catalog = store.catalog
    others = {node.id: node for node in catalog.nodes.others()}
    versions = catalog.versions.among(v for g in run.generations for v in g.versions().values() if others)
    return next(
        (node.host for v in versions if (node := others.get(v.node or 0)) and v.id > node.since), None
    )


def lost_in_tree(store: Store) -> set[int]:
    """Return the versions that the tree shows, and whose only copy is gone."""
    catalog = store.catalog
    return {v.id for v in catalog.versions.lost() if catalog.tree.inode_of_version(v.id)}


def set_aside_lost(store: Store, lost: set[int], tell: Notify) -> None:
    """Heal the runs in which a node's death has cost a file. One with a save in progress must wait."""
    if lost:
        _set_aside(store, lost, tell, node_died=True)


def set_aside_damaged(store: Store, version: int, tell: Notify) -> None:
    """Heal the runs whose checkpoints need a version that a read has just found damaged."""
    _set_aside(store, {version}, tell, node_died=False)


def _set_aside(store: Store, versions: set[int], tell: Notify, *, node_died: bool) -> None:
    catalog = store.catalog
    states = (State.CURRENT, State.PARTIAL) if node_died else (State.CURRENT,)
    with suppress(moving.Changed, Unreachable), surveyed(store), LenientContents(store) as contents:
        shown = (g for state in states for g in catalog.generations.in_state(state))
        affected = {g.run for g in shown if not versions.isdisjoint(g.versions().values())}
        for run in runs(store, contents, affected.__contains__, tell):
            plan = plan_healing(run, after_read=True)
            if node_died and plan.would_meet_a_save:
                continue
            apply(store, contents, run, plan)
            for line in describe(run, plan, dry_run=False) if plan.acts else ():
                tell(line)
    let_kernel_forget(store)


def _changed_at(store: Store, run: bytes) -> float:
    """Return when a run's directory, or a checkpoint in it, last changed."""
    catalog = store.catalog
    directory = catalog.tree.resolve(run)
    times = [entry.ctime for g in catalog.generations.in_run(run) if g.visible for entry in g.files.values()]
    return max([directory.ctime if directory else 0, *times]) / 1e9


def undelete(store: Store, path: bytes, *, pinned: bool = False) -> Generation:
    """Bring back what was last deleted or set aside at `path`. What is there now trades places with it.

    Loose files that were set aside as one save come back together.
    """
    catalog = store.catalog
    with surveyed(store):
        every = ranking.checkpoints(catalog.generations.in_run(split(path)[0]))
        wanted = last_gone([g for g in every if g.path == path and (g.info.pinned or not pinned)])
        if wanted is None:
            which = "pinned, deleted" if pinned else "deleted"
            raise UsageError(f"No {which} checkpoint was at {show(path)}. `ckptfs ls --deleted` lists them.")
        save = {g.path: g for g in (*set_aside_with(wanted, every), wanted)}
        copies = {path: moving.spare_copies(store, g) for path, g in save.items()}
        with catalog.write():
            for shown in (g for g in every if g.visible and g.path in save):
                moving.take_out(store, shown, State.DELETED if shown.whole else State.QUARANTINED)
            back = {path: moving.put_back(store, g, copies[path], path) for path, g in save.items()}
            for g in save.values():
                moving.restore_pointers(store, g)
        catalog.sync()
    let_kernel_forget(store)
    return back[path]
