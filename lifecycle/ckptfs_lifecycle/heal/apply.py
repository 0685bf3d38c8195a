"""Carry out a plan for healing a run, and say what it did."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ckptfs.errors import Damaged
from ckptfs.model import join, show, split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.heal.plan import HealPlan
from ckptfs_lifecycle.heal.pointers import Repoint
from ckptfs_lifecycle.heal.run import Run
from ckptfs_lifecycle.layouts import Layouts, names


def apply(store: Store, contents: Contents, run: Run, plan: HealPlan) -> None:
    """Carry out a plan in one transaction, so that no snapshot and no crash sees the run half healed."""
    if not plan.acts:
        return
    catalog = store.catalog
    copies = [moving.spare_copies(store, g, every=g.path != path) for path, g in plan.bring_back.items()]
    olds = [content_of(store, contents, join(run.path, each.name)) for each in plan.repoint]
    news = [new_content(store, contents, each, old) for each, old in zip(plan.repoint, olds, strict=True)]
    with catalog.write():
        for bad in plan.set_aside:
            pointers = {
                os.fsdecode(each.name): [each.kind, os.fsdecode(old)]
                for each, old in zip(plan.repoint, olds, strict=True)
                if join(run.path, each.was) == bad.path
            }
            fault = bad.info.fault if bad.id in run.unfit else plan.reasons[bad.id]
            moving.take_out(store, bad, State.QUARANTINED, pointers=pointers, fault=fault)
        put_all_back(store, plan.bring_back, copies)
        turn(store, run.path, plan.repoint, news)
    catalog.sync()


def put_all_back(
    store: Store, by_path: Mapping[bytes, Generation], copies: Sequence[dict[int, int | None]]
) -> None:
    for (path, good), spare in zip(by_path.items(), copies, strict=True):
        moving.put_back(store, good if good.path == path else _as_copy(good, path), spare, path)


def turn(store: Store, run: bytes, changes: Sequence[Repoint], news: Sequence[bytes | None]) -> None:
    """Write each pointer's new content, or remove the pointer if that is None."""
    for each, new in zip(changes, news, strict=True):
        kind = moving.NO_POINTER if new is None else each.kind
        moving.write_pointer(store, join(run, each.name), kind, new or b"")


def _as_copy(source: Generation, path: bytes) -> Generation:
    series = names.parse(os.fsdecode(split(path)[1])).series
    info = replace(source.info, series=series, pinned=False, archived=False)
    return replace(source, info=info, evidence=structs.replace(source.evidence, save=0, companions={}))


def content_of(store: Store, contents: Contents, pointer: bytes) -> bytes:
    inode = store.catalog.tree.resolve(pointer)
    with suppress(Damaged):
        if inode and inode.version:
            return contents.read(inode.version, 0, inode.size)
    return (inode and inode.target) or b""


def new_content(store: Store, contents: Contents, change: Repoint, old: bytes) -> bytes | None:
    if isinstance(change.content, int):
        return contents.read(change.content, 0, store.catalog.versions[change.content].size)
    if change.to is None or change.content is not None:
        return change.content
    name, parts = split(change.to.path)[1], old.rstrip(b"/\n").split(b"/")
    if change.was and change.was in parts[:-1] and change.was != parts[-1]:  # It leads into the checkpoint.
        return (name + b"/").join(old.rsplit(change.was + b"/", 1))
    return (
        Layouts.pointer_text(os.fsdecode(change.name), os.fsdecode(name), old)
        if change.kind == "text"
        else name
    )


def describe(run: Run, plan: HealPlan, *, dry_run: bool) -> Iterator[str]:
    set_aside, brought, pointed, removed = (
        ("Would set aside", "Would bring back", "Would point", "Would remove")
        if dry_run
        else ("Set aside", "Brought back", "Pointed", "Removed")
    )
    for bad in plan.set_aside:
        why = plan.reasons[bad.id].rstrip(".")
        yield f"{set_aside} {show(bad.path)}: {why}. `ckptfs undelete` reverses this."
    for path, good in plan.bring_back.items():
        saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(good.mtime / 1e9))
        yield f"{brought} {show(path)}, as " + (
            f"saved at {saved}." if good.path == path else f"a copy of {show(good.path)}."
        )
    for change in plan.repoint:
        pointer = show(join(run.path, change.name))
        yield (
            f"{pointed} {pointer} to {show(change.to.path)}."
            if change.to
            else f"{removed} the pointer {pointer}."
        )
    for g in plan.in_progress:
        yield (
            f"{show(g.path)} is being written, so it was left alone."
            if g.info.writing
            else f"A running job may be saving in {show(g.path)}, so it was left alone. "
            "If that job is over, run `ckptfs heal`."
        )
    for g in plan.doubtful:
        why = (g.info.fault or g.evidence.reason).rstrip(".")
        yield f"{show(g.path)} may not be complete: {why}. It was left alone, so check it before you resume."
    unproven = [
        g for g in run.generations if code_of(g.info.fault) is FaultCode.UNPROVEN and not g.info.pruned
    ]
    if unproven:
        more = f" and {len(unproven) - 1} more were" if len(unproven) > 1 else " was"
        yield (
            f"{show(unproven[-1].path)}{more} set aside by an earlier version of ckptfs, without proof "
            "of a fault. `ckptfs undelete PATH` brings one back, and `ckptfs prune --quarantined` drops them."
        )
    if plan.starts_afresh:
        yield f"The run {show(run.path)} has no whole checkpoint. A job will start from the beginning."
    if spare := plan.could_undelete:
        yield (
            f"The run {show(run.path)} has no checkpoint. Its last good one, {show(spare.path)}, "
            "can be undeleted."
        )
