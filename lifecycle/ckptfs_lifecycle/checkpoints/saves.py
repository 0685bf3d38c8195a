"""Sort a run's generations into saves, in the order of writing. These functions are pure.

A directory's generation is a save, or one stage of it. Loose files each have generations of their own, so
several of those may be one save.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckptfs.repository.evidence import Mark
from ckptfs.repository.generation import Generation
from ckptfs.repository.judgement import Evidence, File
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.checkpoints.jobs import Jobs
from ckptfs_lifecycle.layouts import contents, names

Files = Mapping[str, File]
Writer = tuple[int, int]
"""A job, and a process in it."""
_NEAR = 64
_RANDOM = re.compile(r"[0-9a-f]{16,}")


@dataclass(eq=False)
class Save:
    members: list[Generation]
    series: Hashable
    files: dict[str, File]
    """A loose file goes by the name of its series."""
    order: tuple[int, int]
    earlier_stages: list["Save"] = field(default_factory=list)
    later_stages: list["Save"] = field(default_factory=list)
    """Of a directory: the nearest states that its path had before, and afterwards."""

    # Judging fills these in.
    id: int = 0
    wrote: list[str] = field(default_factory=list)
    whole: bool = False
    finished: bool = False
    saved_at: int = 0

    @property
    def first(self) -> Generation:
        return self.members[0]

    @property
    def evidence(self) -> Evidence:
        return self.first.evidence

    @property
    def is_loose(self) -> bool:
        return is_loose(self.first)

    @property
    def has_step_name(self) -> bool:
        return self.first.has_step_name

    @property
    def writers(self) -> set[Writer]:
        return writers_of(self.files[name] for name in self.wrote if name in self.files)

    @cached_property
    def content(self) -> frozenset[int]:
        return frozenset(file.serial for file in self.files.values())

    def proof(self, needed: Container[str]) -> str | None:
        """Say why it cannot load. A file that is cut short counts only if it is `needed`."""
        known = (g.evidence for g in self.members)
        return next(
            (
                e.proof
                for e in known
                if e.proof and (not e.torn or any(os.fsdecode(n) in needed for n in e.torn))
            ),
            None,
        )

    def aliases(self, name: str) -> set[str]:
        """Return the forms in which another save may have this file: as it is, or for its own step."""
        name, step = _RANDOM.sub("*", name), self.first.info.step
        if step is None or self.is_loose or not (own := re.search(rf"(?<!\d)0*{step}(?!\d)", name)):
            return {name}
        before, after = name[: own.start()], name[own.end() :]
        is_rank = any(f"{before}{n:0{len(own[0])}}{after}" in self.files for n in (step - 1, step + 1))
        return {name} if is_rank else {name, f"{before}*{after}"}

    def forms(self, names: Iterable[str]) -> set[str]:
        return {alias for name in names for alias in self.aliases(name)}

    @cached_property
    def wrote_forms(self) -> set[str]:
        return self.forms(self.wrote)


def is_loose(generation: Generation) -> bool:
    return b"" in generation.versions()


def series_of(generation: Generation) -> str:
    """Return what the saves of one series in a run have in common."""
    return names.family(generation.name).key if is_loose(generation) else generation.info.series


def writers_of(files: Iterable[File]) -> set[Writer]:
    return {(file.job, file.pid) for file in files}


def is_open_marker(name: str, file: File) -> bool:
    """Whether it is a marker that was left open. Its serial then tells only when its writer ended."""
    return bool(file.marks & Mark.LEFT_OPEN) and not file.tensors and contents.is_done_marker(name)


def files_of(generation: Generation) -> dict[bytes, File]:
    """Return the files that count. Of those that are older than the evidence, only the names tell."""
    known, versions = generation.evidence.files, generation.versions()
    if generation.evidence.seen:
        return {name: file for name, file in known.items() if name in versions}
    return {
        name: File(version, not name or contents.holds_tensors(os.fsdecode(name), 0))
        for name, version in versions.items()
        if not contents.is_extra(os.fsdecode(name))
    }


def saves_in(history: Iterable[Generation], jobs: Jobs) -> list[Save]:
    """Return the saves and their stages, oldest first."""
    loose, by_path = list[Generation](), defaultdict[bytes, list[Generation]](list)
    for generation in sorted(history, key=lambda g: g.order):
        (loose if is_loose(generation) else by_path[generation.path]).append(generation)
    stages = (stage for generations in by_path.values() for stage in _stages(generations))
    return sorted([*stages, *_loose_saves(loose, jobs)], key=lambda save: save.order)


def _stages(generations: list[Generation]) -> list[Save]:
    stages, newest = list[Save](), 0
    for g in generations:
        files, seen = {os.fsdecode(name): file for name, file in files_of(g).items()}, g.evidence.seen or g.id
        newest = max([newest, *(f.serial for n, f in files.items() if not is_open_marker(n, f))]) or seen
        stages.append(Save([g], (g.run, g.info.series), files, (newest, seen)))
    for index, stage in enumerate(stages):
        stage.earlier_stages = stages[max(0, index - _NEAR) : index][::-1]
        stage.later_stages = stages[index + 1 : index + 1 + _NEAR]
    return stages


def _loose_saves(generations: list[Generation], jobs: Jobs) -> Iterator[Save]:
    """Go through the files in the order of writing. A file joins the last save of its family if it can."""
    files = sorted(((files_of(g)[b""], g) for g in generations), key=lambda pair: pair[0].serial)
    renamed = _renamed(files)
    families = defaultdict[Hashable, list[Save]](list)
    by_id: dict[int, Save] = {}
    times = Counter((g.path, file.job) for file, g in files if g.id not in renamed)
    sizes = Counter(g.evidence.save for _, g in files if g.evidence.final and g.evidence.save)
    repeated = {path for (path, _), count in times.items() if count > 1}
    repeated |= {g.path for _, g in files if sizes[g.evidence.save] > 1}
    for file, g in files:
        name, series = g.name, g.info.series
        family, step = names.family(name), names.parse(name).step
        # Under fixed names, only their words or a job's writing them again and again ties files together.
        is_tied = step is not None or family.shard_of or names.is_role(name) or g.path in repeated
        if g.id in renamed or not is_tied:
            yield Save([g], g.path, {series: file}, (file.serial, g.id))
            continue
        saves = families[g.run, family.key, step]
        own = (s for s in reversed(saves[-_NEAR:]) if _is_same_training(s, file, family.shard_of, jobs))
        save = by_id.get(g.evidence.save) if g.evidence.final else next(own, None)
        if save is None or series in save.files:
            saves.append(save := Save([], (g.run, None, family.key), {}, (0, 0)))
        save.members.append(g)
        save.files[series], save.order = file, (file.serial, g.id)
        if g.evidence.final:
            by_id[g.evidence.save] = save
    yield from (save for saves in families.values() for save in saves)


def _renamed(files: list[tuple[File, Generation]]) -> set[int]:
    """Return the generations that only gave a new name to the file of an earlier one."""
    stands_for: dict[int, Generation] = {}
    for file, g in files:
        first = stands_for.setdefault(file.serial, g)
        if first.path == g.path or drafts.is_draft_of(first.path, g.path):
            stands_for[file.serial] = g
    return {g.id for _, g in files} - {g.id for g in stands_for.values()}


def _is_same_training(save: Save, file: File, shard_of: str | None, jobs: Jobs) -> bool:
    """Whether `file` can belong to `save`: one job wrote both, or two ranks that ran together did."""
    if any(other.job == file.job for other in save.files.values()):
        return True
    return shard_of is not None and any(
        jobs.overlap(files_of(g)[b""].job, file.job) and names.family(g.name).shard_of == shard_of
        for g in save.members
    )
