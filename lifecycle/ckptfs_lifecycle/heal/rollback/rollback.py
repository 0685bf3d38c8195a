"""Roll a run back, or undo that, in one transaction: no snapshot and no crash sees it half done."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import as_text, join, show, split, within
from ckptfs.mount.vfs.rules import let_kernel_forget
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs.store import plain
from ckptfs.store.contents import Contents
from ckptfs.store.endings import await_endings
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving, ranking
from ckptfs_lifecycle.checkpoints.finding import listing
from ckptfs_lifecycle.checkpoints.losses import is_lost
from ckptfs_lifecycle.checkpoints.pointing import LenientContents, pointers_in
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.heal import apply, candidates, living_job
from ckptfs_lifecycle.heal.rollback.plan import Facts, RollbackPlan, plan_rollback, plan_undo
from ckptfs_lifecycle.layouts.frameworks import ray


@dataclass(frozen=True, kw_only=True)
class Rollback:
    """What a rollback, or undoing one, has done or would do. Paths are from the volume's root."""

    run: str
    step: int | None
    """The step that a job resumes from afterwards."""
    dry_run: bool
    set_aside: list[str]
    brought_back: dict[str, str]
    """For each path, the checkpoint that is put there. They differ for a copy, such as `last.ckpt`."""
    pointers: dict[str, str | None]
    """For each pointer that changes, the checkpoint that it names afterwards, or None if it is removed."""
    notes: list[str]


def roll_back(store: Store, run: bytes, step: int, *, dry_run: bool = False, force: bool = False) -> Rollback:
    """Make a job resume from `step`. With `force`, do so although a job that saved here is alive."""
    return _change(store, run, lambda facts: plan_rollback(facts, step), dry_run=dry_run, force=force)


def undo(store: Store, run: bytes, *, dry_run: bool = False, force: bool = False) -> Rollback:
    return _change(store, run, plan_undo, dry_run=dry_run, force=force)


def _change(
    store: Store, run: bytes, decide: Callable[[Facts], RollbackPlan], *, dry_run: bool, force: bool
) -> Rollback:
    await_endings(store)
    opened = None
    if not force:
        with suppress(plain.Failed):  # A file that cannot be copied is no reason to refuse.
            opened = living_job.open_files(store).get(run)
    before = _children(store, run)
    with surveyed(store), LenientContents(store) as contents:
        facts = _gather(store, contents, run)
        busy = None if force else _sign_of_a_job(store, facts, opened)
        if busy and not dry_run:
            raise CkptfsError(
                f"{busy}, so nothing was changed. Stop the job first. "
                f"If it will save no more in {show(run)}, add --force."
            )
        plan = decide(facts)
        _check_pointer_places(store, run, plan)
        notes = [*plan.notes, *_still_named(store, contents, run, plan)]
        notes += [f"{busy}. Stop the job before you do this."] if busy else []
        if plan.acts and not dry_run:
            _apply(store, contents, run, plan, before)
    if plan.acts and not dry_run:
        let_kernel_forget(store)
    text = os.fsdecode
    return Rollback(
        run=as_text(run),
        step=plan.step,
        dry_run=dry_run,
        set_aside=[text(g.path) for g in plan.set_aside],
        brought_back={text(path): text(g.path) for path, g in plan.bring_back.items()},
        pointers={text(join(run, p.name)): text(p.to.path) if p.to else None for p in plan.repoint},
        notes=notes,
    )


def _gather(store: Store, contents: Contents, path: bytes) -> Facts:
    catalog = store.catalog
    every = ranking.checkpoints(catalog.generations.in_run(path))
    run = next(candidates.runs(store, contents, path.__eq__), None)
    if run is None or not ranking.checkpoints(run.generations):
        raise _not_a_run(store, path)

    def is_good(g: Generation) -> bool:
        back = replace(g, state=State.DELETED) if g.info.rolled_back else g
        return g.id not in run.unfit and ranking.is_good(catalog, back, every) and not is_lost(store, g)

    left_behind = [g for g in every if g.info.rolled_back and not g.evidence.run_removed]
    return Facts(run, pointers_in(store, contents, path), left_behind, is_good)


def _not_a_run(store: Store, path: bytes) -> UsageError:
    generations = store.catalog.generations
    runs = sorted({split(each)[0] for each in generations.shown_under(path)} - {path})
    if any(g.visible for g in generations.at(path)):
        runs = [split(path)[0]]
    advice = f"Give a run, such as {show(runs[0])}." if runs else "`ckptfs ls` lists the checkpoints."
    return UsageError(f"{show(path)} is not a directory with checkpoints in it. {advice}")


def _sign_of_a_job(store: Store, facts: Facts, uncopied: bytes | None) -> str | None:
    """Say what shows that a job is at work in the run. It would go on from where it is, and save again."""
    catalog, run = store.catalog, facts.run.path
    with catalog.read():
        opened = (
            path for inode in catalog.tree.at_work(anywhere=True) for path in catalog.tree.paths(inode.id)
        )
        if path := min((path for path in opened if _is_of_run(path, facts)), default=uncopied):
            return f"{show(path)} is open for writing"
        savers = {file.job for g in facts.checkpoints for file in g.evidence.files.values() if file.tensors}
        is_running = any(job.ending is Ending.RUNNING for job in catalog.jobs.among(savers).values())
        if is_running or living_job.has_outlived_its_watcher(store, savers):
            return f"A job that saved in {show(run)} is still running"
    return None


def _is_of_run(path: bytes, facts: Facts) -> bool:
    """Whether `path` is in the run or in a checkpoint of it. Other directories may be runs of their own."""
    return split(path)[0] == facts.run.path or any(within(path, g.path) for g in facts.shown)


def _check_pointer_places(store: Store, run: bytes, plan: RollbackPlan) -> None:
    leaving = {g.path for g in (*plan.set_aside, *plan.stand_ins)}
    for change in plan.repoint:
        if (path := join(run, change.name)) not in leaving and moving.is_taken(store, path, change.kind):
            raise UsageError(
                f"{show(path)} is where a pointer belongs, so nothing was changed. Move it, and try again."
            )


def _still_named(store: Store, contents: Contents, run: bytes, plan: RollbackPlan) -> Iterator[str]:
    name = ray.SNAPSHOT.encode()
    inode = store.catalog.tree.resolve(join(run, name))
    if inode and inode.version and all(each.name != name for each in plan.repoint):
        listed = ray.listed(listing(store, contents, {b"": inode.entry()})[""])
        if any(g.name in listed for g in plan.set_aside):
            yield f"{show(join(run, name))} lists later checkpoints. For Ray to resume, edit them out."


def _children(store: Store, run: bytes) -> dict[bytes, int]:
    tree = store.catalog.tree
    with store.catalog.read():
        directory = tree.resolve(run)
        return {name: inode.id for _, name, inode in tree.children(directory.id)} if directory else {}


def _apply(
    store: Store, contents: Contents, run: bytes, plan: RollbackPlan, before: dict[bytes, int]
) -> None:
    catalog = store.catalog
    copies = [moving.spare_copies(store, g, every=g.path != path) for path, g in plan.bring_back.items()]
    olds = [apply.content_of(store, contents, join(run, each.name)) for each in plan.repoint]
    news = [apply.new_content(store, contents, *pair) for pair in zip(plan.repoint, olds, strict=True)]
    with catalog.write():
        if _children(store, run) != before:
            raise moving.Changed(f"{show(run)} is being written, so nothing was changed. Stop the job first.")
        number, records = catalog.tick(), _pointer_records(store, run, plan, olds)
        for g in plan.set_aside:
            moving.take_out(store, g, State.QUARANTINED, rolled_back=number, pointers=records[g.id])
        for g in plan.stand_ins:
            moving.take_out(store, g, State.DELETED if g.whole else State.QUARANTINED)
        for generations, mark in ((plan.leave_behind, number), (plan.rejoin, 0)):
            for g in generations:
                catalog.generations.save(replace(g, info=replace(g.info, rolled_back=mark)))
        vacated = {g.path for g in plan.set_aside}
        back = {path: _brought(g, number, replaces=path in vacated) for path, g in plan.bring_back.items()}
        apply.put_all_back(store, back, copies)
        apply.turn(store, run, plan.repoint, news)
    catalog.sync()


def _brought(g: Generation, number: int, *, replaces: bool) -> Generation:
    """Note in a generation what undoing the rollback `number` must do with it."""
    if g.state is State.QUARANTINED:
        return replace(g, info=replace(g.info, brought_by=number))
    return replace(g, info=replace(g.info, brought_by=0, stands_in=replaces))


def _pointer_records(
    store: Store, run: bytes, plan: RollbackPlan, olds: list[bytes]
) -> dict[int, dict[str, list[str]]]:
    """Keep each pointer's old form with the checkpoint that it named, or else with the last that goes."""
    records: dict[int, dict[str, list[str]]] = {g.id: {} for g in plan.set_aside}
    for change, old in zip(plan.repoint, olds, strict=True) if records else ():
        inode = store.catalog.tree.resolve(join(run, change.name))
        kind = moving.NO_POINTER if inode is None else "text" if inode.is_file else "link"
        keeper = next((g for g in plan.set_aside if g.path == join(run, change.was)), plan.set_aside[-1])
        records[keeper.id][os.fsdecode(change.name)] = [kind, os.fsdecode(old)]
    return records
