"""Decide which checkpoint a job would resume from. `latest`, `status`, `drill` and the API all ask here."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ckptfs.errors import Unreachable
from ckptfs.model import join, split
from ckptfs.repository.evidence import Mark
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.pointing import LenientContents, pointers_in
from ckptfs_lifecycle.layouts import contents, names
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

BEST = names.words("best")
_SAME_MOMENT_NS = 10**9


def resume_point(
    store: Store, generations: Iterable[Generation], fits: Callable[[Generation], bool]
) -> Generation | None:
    """Return the last save that `fits`, or the one that a pointer names. An export is a last resort."""
    series = ranking.in_series(generations)
    heads = [head for each in series if (head := _head(each, fits))]
    if not heads:
        return None
    resumable = (g for g in heads if g.evidence.has_optimizer and not contents.is_optimizer(_name(g)))
    training_jobs = {job for g in resumable for job in _jobs(g)}
    fitness = {g.id: _fitness(g, training_jobs) for g in heads}
    best = max(fitness.values())
    heads = [g for g in heads if fitness[g.id] == best]
    furthest = max((g.info.step or 0 for g in heads if not has_time_of_copy(g)), default=-1)
    heads = [g for g in heads if not has_time_of_copy(g) or (g.info.step or 0) > furthest]
    newest = max(heads, key=ranking.by_time)
    in_run = [g for each in series for g in each if g.run == newest.run]
    if (pointed := _pointed_to(store, in_run)) and fits(pointed):
        return pointed
    # `last.pt` is written just after the numbered file that it copies, and says less.
    twins = (g for g in heads if g.run == newest.run and g.info.step == newest.info.step is not None)
    return max(
        (g for g in twins if not follows_newest(_name(g).encode())), key=ranking.by_time, default=newest
    )


def _name(generation: Generation) -> str:
    return split(generation.path)[1].decode(errors="replace")


def _head(series: Sequence[Generation], fits: Callable[[Generation], bool]) -> Generation | None:
    """Return the one that was saved last, so that after going back to an earlier step that branch wins."""
    found = ranking.newest_that(fits, series)
    return found[0 if has_time_of_copy(found[-1]) else -1] if found else None


def has_time_of_copy(generation: Generation) -> bool:
    """Whether a program such as `cp -r` gave it its time, which then says nothing of when it was saved."""
    files = generation.evidence.files
    copied = (generation.files[n] for n in files.keys() & generation.files if files[n].marks & Mark.COPIED)
    return any(entry.ctime - entry.mtime < _SAME_MOMENT_NS for entry in copied)


def _fitness(head: Generation, training_jobs: set[int]) -> tuple[bool, ...]:
    """Rank a series by how much it looks like what jobs resume from, as opposed to a part or an export."""
    name = _name(head)
    goes_on = head.has_step_name or head.info.step is not None or follows_newest(name.encode())
    is_part = contents.is_optimizer(name)
    is_export = not (head.evidence.has_optimizer or is_part) and bool(training_jobs & _jobs(head))
    return not is_part, not BEST.search(name), not is_export, goes_on or head.evidence.has_optimizer


def _jobs(generation: Generation) -> set[int]:
    return {file.job for file in generation.evidence.files.values()}


def _pointed_to(store: Store, run: Sequence[Generation]) -> Generation | None:
    """Return what a pointer such as `latest` names, unless the job has saved twice without turning it."""
    tree, path = store.catalog.tree, run[0].run
    directory = tree.resolve(path)
    if (
        len(run) < 2
        or not directory
        or not any(tree.has_prefix(directory.id, s) for s in (b"la", b"checkpoint"))
    ):
        return None
    shown, found = {g.path: g for g in run if g.visible}, []
    with suppress(Unreachable), LenientContents(store) as reader:
        for pointer in pointers_in(store, reader, path):
            inode = tree.lookup(directory.id, name := os.fsencode(pointer.name))
            g = shown.get(join(path, os.fsencode(pointer.target)))
            if g and inode and follows_newest(name):
                since = {h.evidence.save or h.id for h in shown.values() if h.saved_at > inode.mtime}
                found += [g] * (len(since) < 2)
    return max(found, key=ranking.by_time, default=None)
