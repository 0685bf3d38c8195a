"""The jobs that a run's history names, and how several of them ended together."""

from collections.abc import Iterable

from ckptfs.repository.evidence import Ending, Job
from ckptfs.repository.generation import Generation

_NO_JOB = Job(Ending.IMPORTED, 0)
"""Stands for the writer of files that are older than the evidence."""
PHRASES = {
    Ending.RUNNING: "its job is still running",
    Ending.FAILED: "its job was killed or failed",
    Ending.LOST: "its job was not seen to end",
    Ending.UNKNOWN: "the kernel could not tell how its job ended",
    Ending.DETACHED: "its job was still running at the unmount",
    Ending.IMPORTED: "it is not known how it was saved",
    Ending.IDLE: "its job ended well",
    Ending.WELL: "its job ended well",
}
"""Of several jobs' endings, the first in this order stands for all."""


class Jobs:
    def __init__(self, history: Iterable[Generation]) -> None:
        self._jobs: dict[int, Job] = {}
        for generation in sorted(history, key=lambda g: not g.is_settled):  # A settled one's may be stale.
            self._jobs |= generation.evidence.jobs

    def __getitem__(self, job: int) -> Job:
        return self._jobs.get(job, _NO_JOB)

    def overlap(self, one: int, other: int) -> bool:
        """Whether neither job had ended when the other began, as with the ranks of one training."""
        a, b = self[one], self[other]
        apart = (a.ended and a.ended < b.started) or (b.ended and b.ended < a.started)
        return one == other or bool(one and other and not apart)

    def are_over(self, jobs: Iterable[int]) -> bool:
        return all(self[job].ending.is_final for job in jobs)

    def ending(self, jobs: Iterable[int]) -> Ending:
        found = {self[job].ending for job in jobs}
        return next((ending for ending in PHRASES if ending in found), _NO_JOB.ending)
