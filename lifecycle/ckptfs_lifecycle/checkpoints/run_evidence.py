"""Gather the evidence beside the checkpoints: pointers, and who last changed the run's own names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

from msgspec import structs

from ckptfs.model import Inode, join, split
from ckptfs.repository.evidence import Job
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import listing
from ckptfs_lifecycle.checkpoints.guard import LOST_POINTER
from ckptfs_lifecycle.checkpoints.pointing import LenientContents
from ckptfs_lifecycle.checkpoints.saves import files_of
from ckptfs_lifecycle.checkpoints.view import View
from ckptfs_lifecycle.layouts import Layouts


def with_pointers(store: Store, view: View, known: Iterable[Generation]) -> Iterator[Generation]:
    """Yield the `known` generations, with what the view's pointers and other small files say of them."""
    runs = _by_run(known)
    with LenientContents(store) as contents:
        for run, generations in runs.items():
            _note_pointers(store, contents, generations, view.runs.get(run, {}), view.unread)
        for old in (g for g in view.frozen if g.info.layout == LOST_POINTER):
            _note_companion(store, contents, runs.get(old.run, ()), old)
    return chain.from_iterable(runs.values())


def is_publishable(generation: Generation, lost: set[int]) -> bool:
    """Say whether snapshots carry it, given the versions that cannot be uploaded."""
    is_wanted = generation.whole or generation.state is not State.DELETED
    return is_wanted and lost.isdisjoint(generation.versions().values())


def newest_record(latest_first: Iterable[Generation]) -> Iterator[Generation]:
    """Yield the generation that records its run's last jobs, if any does."""
    return islice((g for g in latest_first if g.evidence.run_jobs and not g.evidence.run_removed), 1)


def with_run_jobs(
    store: Store, view: View, known: Iterable[Generation], before: Mapping[int, Generation], lost: set[int]
) -> Iterator[Generation]:
    """Record with each run's latest generation the last jobs to save, point or remove there.

    One that snapshots leave out is passed over, or a new node would not learn that those jobs crashed.
    """
    catalog, earlier = store.catalog, _by_run(before.values())
    for run, generations in _by_run(known).items():
        changed = view.runs.get(run, {})
        origins = catalog.jobs.origins_of_inodes([inode.id for inode in changed.values()])
        remover = origins[changed[b""].id].job if b"" in changed and changed[b""].id in origins else 0
        ids, jobs = {origin.job for origin in origins.values()}, dict[int, Job]()
        for old in earlier.get(run, ()):
            jobs |= {id: job for id, job in old.evidence.jobs.items() if id in old.evidence.run_jobs}
        for g in generations:
            was = before.get(g.id)
            if was is None or was.state is State.FROZEN:
                ids |= {*(file.job for file in g.evidence.files.values()), *g.evidence.removers.values()}
            left = not g.visible and (was is None or was.visible or was.state is State.FROZEN)
            if left and g.path in view.checkpoints and view.checkpoints[g.path] is None:
                g.evidence.deleted_by = remover
            g.evidence.run_jobs = []
        jobs |= catalog.jobs.among(ids | jobs.keys())
        start, latest = (
            max((job.started for job in jobs.values()), default=0),
            max(generations, key=lambda g: (is_publishable(g, lost), g.id)),
        )
        last = {id: job for id, job in jobs.items() if (job.ended or start) >= start}
        latest.evidence.run_jobs, latest.evidence.jobs = sorted(last), last | latest.evidence.jobs
        yield from generations


def _by_run(generations: Iterable[Generation]) -> dict[bytes, list[Generation]]:
    """Return copies of those whose run still exists."""
    runs = defaultdict[bytes, list[Generation]](list)
    for g in generations:
        if not g.evidence.run_removed:
            runs[g.run].append(replace(g, evidence=structs.replace(g.evidence)))
    return runs


def names_it(text: bytes, generation: Generation) -> bool:
    """Whether a file's content holds a checkpoint's name or its step."""
    step = generation.info.step
    words = [re.escape(split(generation.path)[1]), *([] if step is None else [b"%d" % step])]
    return re.search(rb"(?<![0-9a-zA-Z.])(?:%b)(?![0-9]|\.[0-9])" % b"|".join(words), text) is not None


def _last_tensors(generation: Generation) -> int:
    return max((file.serial for file in files_of(generation).values() if file.tensors), default=0)


def _note_pointers(
    store: Store,
    contents: Contents,
    generations: list[Generation],
    changed: dict[bytes, Inode],
    unread: set[int],
) -> None:
    waiting = {g.path: g for g in generations if g.visible and not g.evidence.final and b"" in g.files}
    pointers = dict(_readable(store, changed, unread)) if waiting else {}
    entries = {split(path)[1]: g.files[b""] for path, g in waiting.items()}
    entries |= {name: inode.entry() for name, inode in pointers.items()}
    origins = store.catalog.jobs.origins_of_inodes([inode.id for inode in pointers.values()])
    for pointer in Layouts.pointers(listing(store, contents, entries)) if origins else ():
        inode = pointers[os.fsencode(pointer.name)]
        g = waiting.get(join(generations[0].run, os.fsencode(pointer.target)))
        if g and inode.id in origins and (inode.version or inode.id) > _last_tensors(g):
            g.evidence.pointed_by = origins[inode.id].job


def _readable(store: Store, changed: dict[bytes, Inode], unread: set[int]) -> Iterator[tuple[bytes, Inode]]:
    for name, inode in changed.items():
        version = store.catalog.versions.find(inode.version) if inode.version else None
        if version and version.elsewhere:
            unread.update([version.id] * Layouts.is_pointer_name(os.fsdecode(name)))
        elif inode.target or (version and not inode.is_being_written):
            yield name, inode


def _note_companion(
    store: Store, contents: Contents, generations: Sequence[Generation], old: Generation
) -> None:
    """Keep the earlier content of a small file with the save that it named."""
    version = store.catalog.versions[old.versions()[b""]]
    before = [g for g in generations if 0 < _last_tensors(g) < version.id and not version.elsewhere]
    last = max(map(_last_tensors, before), default=0)
    for g in (g for g in before if _last_tensors(g) == last):
        if names_it(text := contents.read(version.id, 0, version.size), g):
            g.evidence.companions = g.evidence.companions | {split(old.path)[1]: text}
