"""Where a save stands among the others: what it grew from, what came before it, and what its job did next.

These functions are pure. They supply the facts to which judge.py applies its rules.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from ckptfs.repository.judgement import File
from ckptfs_lifecycle.checkpoints.jobs import Jobs
from ckptfs_lifecycle.checkpoints.saves import Files, Save, Writer
from ckptfs_lifecycle.layouts import names

_MAX_LOOKBACK = 200


class Change(NamedTuple):
    """How a save differs from the whole one that it was renamed from, grew from or overwrote."""

    base: Save | None
    fresh: Files
    own: Files
    """The files that count as written by this save."""
    is_edit: bool
    """It has all the tensors that its base had, except for any that were deleted."""
    is_revision: bool = False
    """Some of its base's tensors were replaced or added to later, by what was not that save."""


class Timeline:
    """Saves are added in the order of writing, each after it has been judged."""

    def __init__(self, saves: Sequence[Save], jobs: Jobs) -> None:
        self.jobs = jobs
        self._series = defaultdict[Hashable, dict[int, Save]](dict)
        """By id, the last stage of each save so far, or the last that was whole."""
        self._by_content: dict[frozenset[int], Save] = {}
        self._last_serial = defaultdict[tuple[Hashable, Writer | int], int](int)
        """In each series, the last file of each writer and the last tensors of each job."""
        self._last_tensors_at = defaultdict[int, int](int)
        self._starts = defaultdict[Writer, set[int]](set)
        """Where each process began a save, in any series."""
        self._ends = defaultdict[tuple[Hashable, Writer], dict[int, int]](dict)
        """In each series, the last tensors that a process wrote in a save, by the first."""
        for save in saves:
            if tensors := sorted((f.serial, (f.job, f.pid)) for f in save.files.values() if f.tensors):
                start, writer = tensors[0]
                self._starts[writer].add(start)
                self._ends[save.series, writer][start] = max(at for at, by in tensors if by == writer)
            for file in save.files.values():
                for who in ((file.job, file.pid), file.job)[: 1 + file.tensors]:
                    self._last_serial[save.series, who] = max(
                        self._last_serial[save.series, who], file.serial
                    )
            for g in save.members:
                for name, file in g.evidence.files.items():
                    if file.tensors and name in g.files:
                        at = max(self._last_tensors_at[file.job], g.files[name].mtime)
                        self._last_tensors_at[file.job] = at

    def add(self, save: Save) -> None:
        if save.whole or save.id not in self._series[save.series]:
            self._series[save.series][save.id] = save
        if save.whole and save.files:
            self._by_content[save.content] = save

    def place(self, save: Save) -> Change:
        """Decide which save this is a stage or an edit of, and fill in its id, its time and what it wrote."""
        base = self._base(save)
        fresh = {n: file for n, file in save.files.items() if not base or file.serial not in base.content}
        tensors = [file for file in fresh.values() if file.tensors]
        last = max(tensors or fresh.values(), key=lambda file: file.serial, default=File(0, False))
        stale = _abandoned(save, base)
        own = {
            name: file
            for name, file in fresh.items()
            if file.serial not in stale and self._is_in_team(file, last)
        }
        save.id = min((file.serial for file in own.values()), default=save.order[1])
        save.wrote, save.saved_at = in_order(own), _tensors_at(save)
        if base is None or not (survivors := len(base.content & save.content)):
            return Change(base, fresh, own, False)
        serials = {base.files[name].serial for name in base.wrote if name in base.files}
        left = {name: file for name, file in save.files.items() if file.serial in serials}
        # Under a fixed name, to write a file again begins the next save.
        if (
            (save.has_step_name or len(left) == len(base.wrote))
            and base.id == max(self._series[base.series], default=0)
            and any(self.jobs.overlap(job, last.job) for job, _ in base.writers)
        ):
            save.id, save.wrote = base.id, in_order(left | own)
            return Change(base, fresh, left | own, base.finished and not tensors)
        if tensors and not (save.has_step_name and 2 * survivors >= len(base.files)):
            return Change(base, fresh, own, False)
        now = {file.serial: name for name, file in save.files.items()}
        save.wrote = [now.get(base.files[n].serial, n) if n in base.files else n for n in base.wrote]
        save.id, save.saved_at = base.id, base.saved_at
        is_added_to = survivors == len(base.files)
        is_edit = not tensors or (is_added_to and base.finished)
        return Change(base, fresh, left | own if is_added_to or not tensors else own, is_edit, True)

    def _is_in_team(self, file: File, last: File) -> bool:
        """Whether `file` counts as written together with `last`.

        What an earlier job left in a crash does not, nor what a later job that wrote no tensors added.
        """
        is_edit = not file.tensors and file.serial > last.serial and file.job != last.job
        return self.jobs.overlap(file.job, last.job) or not (is_edit or self.jobs[file.job].ending.is_bad)

    def _base(self, save: Save) -> Save | None:
        if save.is_loose:
            return None
        here = (old for old in save.earlier_stages if old.whole)
        # An older save shares more files with it if that was brought back.
        nearest = max(here, key=lambda old: len(old.content & save.content), default=None)
        if nearest and nearest.content == save.content:
            return nearest
        return self._by_content.get(save.content, nearest)

    def earlier(self, save: Save, change: Change) -> list[Save]:
        """Return the saves of its series before it, latest first. For a revision they include its base."""
        recent = islice(reversed(self._series[save.series].values()), _MAX_LOOKBACK)
        found = [old for old in recent if old.id < save.id + (change.is_revision and not change.is_edit)]
        if save.is_loose:  # Files with no name in common are not one another's successors.
            found = [old for old in found if not old.files.keys().isdisjoint(save.files)]
        elif not names.has_step_word(save.first.name):  # It may be a seed or a job id.
            jobs = {job for job, _ in save.writers}
            found = [
                old
                for old in found
                if old.first.path == save.first.path or any(job in jobs for job, _ in old.writers)
            ]
        return sorted(found, key=lambda old: -old.id)

    def is_last_whole(self, save: Save) -> bool:
        return not any(other.whole for id, other in self._series[save.series].items() if id > save.id)

    def wrote_after(self, save: Save, serial: int, who: Iterable[Writer | int]) -> bool:
        """Whether each of these processes has since written in the series, and each job tensors."""
        return all(self._last_serial[save.series, each] > serial for each in who)

    def moved_on(self, last: File) -> bool:
        """Whether the writer of a file has since begun two other saves, as in a sweep's next experiment."""
        return len(list(islice((s for s in self._starts[last.job, last.pid] if s > last.serial), 2))) == 2

    def saves_overlap(self, save: Save, file: File) -> bool:
        """Whether the writer of a file has ever had two saves of this series under way at once."""
        spans = sorted(self._ends[save.series, (file.job, file.pid)].items())
        return any(start < end for (_, end), (start, _) in pairwise(spans))

    def wrote_tensors_after(self, jobs: Iterable[int], moment: int) -> list[bool]:
        return [self._last_tensors_at[job] > moment for job in jobs]


def next_stage(save: Save, jobs: Collection[int]) -> Save | None:
    """Return the next stage at its path that these jobs wrote in. Under a fixed name only tensors count."""
    for stage in save.later_stages:
        added = (f for f in stage.files.values() if f.job in jobs and f.serial not in save.content)
        if any(file.tensors or save.has_step_name for file in added):
            return stage
    return None


def in_order(files: Files) -> list[str]:
    return sorted(files, key=lambda name: files[name].serial)


def _abandoned(save: Save, base: Save | None) -> frozenset[int]:
    """Return the files of a save that never was whole, and that this one has begun to overwrite."""
    for stage in () if save.has_step_name else save.earlier_stages:
        if stage is base:
            break
        old = stage.content - save.content - (base.content if base else frozenset())
        if any(
            file.tensors and file.serial in old and name in save.files for name, file in stage.files.items()
        ):
            return stage.content
    return frozenset()


def _tensors_at(save: Save) -> int:
    g = save.first
    times = (g.files[name].mtime for name, f in g.evidence.files.items() if f.tensors and name in g.files)
    return max(times, default=g.mtime)
