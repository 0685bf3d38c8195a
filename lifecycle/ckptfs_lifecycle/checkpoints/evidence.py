"""Gather the evidence on a generation: what its files show, who wrote them, and how those jobs ended."""

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce

from msgspec import structs

from ckptfs.errors import Damaged, NotUploaded, ReadFailed
from ckptfs.linux.processes import is_alive
from ckptfs.repository.evidence import UNWATCHED, Ending, Job, Mark
from ckptfs.repository.generation import Generation
from ckptfs.repository.judgement import File, Rounding
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.checkpoints.checks import checked_listing
from ckptfs_lifecycle.checkpoints.faults import FaultCode
from ckptfs_lifecycle.checkpoints.finding import found_of
from ckptfs_lifecycle.checkpoints.guard import is_resealed
from ckptfs_lifecycle.checkpoints.saves import files_of
from ckptfs_lifecycle.layouts import Layouts, Listing, contents

_IN_DOUBT = Mark.LEFT_OPEN | Mark.UNFILLED


def with_writers(store: Store, new: Generation, relatives: Iterable[Generation]) -> Generation:
    """Add who wrote each file. Its `relatives` know that of the files that came from a snapshot."""
    versions, evidence = new.versions(), structs.replace(new.evidence)
    sizes = {version.id: version.size for version in store.catalog.versions.among(versions.values())}
    known: dict[int, File] = {}
    rounded: dict[int, Rounding] = {}
    tried: list[tuple[set[int], Rounding]] = []
    for old in relatives:
        was = old.versions()
        for name, file in files_of(old).items():
            if old.path == new.path and is_resealed(store, versions.get(name), was[name]):
                was[name] = versions[name]
            known[was[name]] = file
        rounded |= {was[name]: each for name, each in old.evidence.rounded.items() if name in was}
        tried.append((set(was.values()), old.evidence.rounding_tried))
        evidence.jobs = evidence.jobs | old.evidence.jobs
        if old.path == new.path and old.visible:
            evidence.removers = old.evidence.removers | new.evidence.removers
        if old.path == new.path and new.has_step_name:
            evidence.companions = evidence.companions | old.evidence.companions
    origins, scaffolding = store.catalog.jobs.origins_of_versions(sizes), drafts.drafts_among(versions)
    counted = {
        n: os.fsdecode(n) for n in versions.keys() - scaffolding if not contents.is_extra(os.fsdecode(n))
    }
    tensors = {n for n, text in counted.items() if not n or contents.holds_tensors(text, sizes[versions[n]])}
    # If all are small, any that could hold state counts.
    tensors = tensors or {name for name, text in counted.items() if contents.may_be_state(text)}
    evidence.files = {
        name: structs.replace(
            known.get(version) or File(version, False, *origins.get(version, ())), tensors=name in tensors
        )
        for name, version in versions.items()
        if name in counted
    }
    evidence.rounded = {name: rounded[version] for name, version in versions.items() if version in rounded}
    rules = (rule for had, rule in tried if all(versions[name] in had for name in tensors))
    evidence.rounding_tried = reduce(Rounding.with_also, rules, Rounding())
    size = sum(sizes[version] for version in versions.values())
    return replace(new, info=replace(new.info, size=size), evidence=evidence)


def inspected(store: Store, layouts: Layouts, reader: Contents, new: Generation) -> Generation | None:
    """Add what its layout finds in its files. Return None if it turns out to be no checkpoint."""
    nodes, known = checked_listing(store, reader, found_of(new), new.files)
    try:
        found = known or layouts.inspect(found_of(new), nodes)
        files = _without_proven_marks(new, nodes)
        torn = _only_torn(layouts, new, nodes) if found.fault else []
    except NotUploaded:
        return replace(new, info=replace(new.info, fault=FaultCode.UPLOADING.value))
    except ReadFailed:
        return replace(new, info=replace(new.info, fault=FaultCode.UNREADABLE.value))
    except Damaged as error:
        return replace(new, evidence=structs.replace(new.evidence, proof=str(error)))
    if found.foreign and not found.lacks_commit:
        return None
    step = new.info.step if found.step is None else found.step
    layout = found.layout or new.info.layout
    info = replace(new.info, layout=layout, step=step, metrics=found.metrics, best=list(found.best))
    evidence = structs.replace(
        new.evidence,
        files=files,
        proof=found.fault,
        torn=torn,
        lacks=found.lacks,
        lacks_commit=found.lacks_commit,
        has_optimizer=found.has_optimizer,
        foreign=found.foreign,
    )
    return replace(new, info=info, evidence=evidence)


def _only_torn(layouts: Layouts, generation: Generation, nodes: Listing) -> list[bytes]:
    """Return the files of a directory that are cut short, if nothing else in it needs them or is at fault."""
    tensors = (os.fsdecode(name) for name, file in generation.evidence.files.items() if name and file.tensors)
    torn = {name for name in tensors if contents.torn(name, nodes[name])}
    rest = {name: node for name, node in nodes.items() if name not in torn}
    return (
        sorted(map(os.fsencode, torn))
        if torn and not layouts.inspect(found_of(generation), rest).fault
        else []
    )


def _without_proven_marks(generation: Generation, nodes: Listing) -> dict[bytes, File]:
    """Clear the doubt on each file whose format shows it whole."""
    files = dict(generation.evidence.files)
    for name, file in files.items():
        if file.marks & _IN_DOUBT and not file.marks & Mark.IN_PLACE:
            node, text = nodes[os.fsdecode(name)], os.fsdecode(name or generation.path)
            if contents.proves_whole(text, node):
                files[name] = structs.replace(file, marks=int(file.marks & ~_IN_DOUBT))
    return files


def with_endings(store: Store, generations: Collection[Generation], moment: int) -> list[Generation]:
    """Return the generations with their jobs' endings as of `moment`, an id of the catalog."""

    def named(g: Generation) -> set[int]:
        known = g.evidence
        return {*(f.job for f in known.files.values()), *known.removers.values(), *known.run_jobs} - {0}

    wanted = {g.id: named(g) for g in generations}
    jobs = {
        id: _elsewhere(job, moment)
        for g in generations
        for id, job in g.evidence.jobs.items()
        if id in wanted[g.id]
    }
    jobs |= store.catalog.jobs.among(set().union(*wanted.values()))
    for id, job in jobs.items():
        if job.ended and job.ended > moment:  # It may have written more than was seen.
            jobs[id] = Job(Ending.RUNNING, job.started, None, job.process)
        elif job.ending is Ending.DETACHED and not is_alive(job.process):
            jobs[id] = Job(Ending.UNKNOWN, job.started, moment)
    return [
        replace(
            g,
            evidence=structs.replace(
                g.evidence, jobs={id: jobs[id] for id in sorted(wanted[g.id] & jobs.keys())}
            ),
        )
        for g in generations
    ]


def _elsewhere(job: Job, moment: int) -> Job:
    """Return the ending of a job that only a snapshot tells of. Nothing more will be heard of it."""
    ending = UNWATCHED.get(job.ending)
    return Job(ending, job.started, moment) if ending else job
