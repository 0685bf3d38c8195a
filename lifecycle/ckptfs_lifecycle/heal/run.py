"""What healing knows of one run."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckptfs.model import join
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.layouts import Pointer


class Run(NamedTuple):
    path: bytes
    generations: list[Generation]
    unfit: Mapping[int, str]
    """By generation: why no job should resume from it, even if it is whole."""
    pointers: Sequence[Pointer]
    """Those that are meant to name the newest checkpoint."""
    small_files: Mapping[bytes, bytes]
    """The content of the other files that may be pointers."""
    names: Collection[bytes]
    temporary_mtime: int
    """Of the newest temporary file, or 0. It may be the trace of a save that was cut short."""
    lost: Collection[int]
    """Generations with a file that was lost before it was uploaded. No sync succeeds while one shows."""
    explicit: bool
    """The user asked for healing, and so says that the jobs that seem to be alive are over."""

    def is_bad(self, ending: Ending) -> bool:
        return ending.is_bad or (self.explicit and not ending.is_good)

    @property
    def last_jobs(self) -> dict[int, Ending]:
        """The last jobs to save, point or remove in it. An older generation's record is out of date."""
        latest = max((g for g in self.generations if g.evidence.run_jobs), key=lambda g: g.id, default=None)
        jobs, last = (latest.evidence.jobs, latest.evidence.run_jobs) if latest else ({}, [])
        return {id: jobs[id].ending for id in last if id in jobs}

    @property
    def crashed(self) -> bool:
        endings = self.last_jobs.values() or [Ending.IMPORTED]
        return any(map(self.is_bad, endings)) and (self.explicit or Ending.RUNNING not in endings)

    def points_to(self, generation: Generation) -> bool:
        return any(join(self.path, os.fsencode(p.target)) == generation.path for p in self.pointers)

    def spares(self, among: list[Generation], *, pruned: bool = False) -> list[Generation]:
        """Return those that are out of the tree, and fit to come back."""
        deleted = (g for g in ranking.checkpoints(among) if g.state is State.DELETED and g.whole)
        return [g for g in deleted if g.id not in self.unfit and (pruned or not g.info.pruned)]
