"""Deciding which runs the other jobs on a mount may be saving in, so that a new job does not heal those.

A save that pauses between two files looks just like a torn one, and the catalog does not say who wrote it. So
whatever has changed since a live job began is assumed to be that job's. The exception is a job that is
restarted after a crash, and needs its own run healed while the others go on.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import history
from ckptfs_lifecycle.session import stores

_TICK_SECONDS = 0.02
"""The kernel's clock for ctime runs up to this late."""


def places_named(command: Sequence[str], directory: Path) -> list[str]:
    """Return the paths in the mount that a command has as `PATH` or `option=PATH`, from the mount's root."""
    texts = (word.rpartition("=")[2] for word in command)
    paths = (stores.absolute(text) for text in texts if "/" in text and not text.startswith("~"))
    return [str(path.relative_to(directory)) for path in paths if path.is_relative_to(directory)]


class Neighbours:
    def __init__(self, store: Store, ours: Sequence[str]) -> None:
        """`ours` are the paths that the starting job's command names."""
        self._live = history.live_jobs(store)
        self._only_ours = set(ours) - history.places_of_live_jobs(store) - {"."}
        mounted_at = max((start.at for start in history.starts(store, "mount")), default=0)
        jobs = (job for job in history.starts(store, "job") if job.at >= mounted_at)
        self._failed = [job for job in jobs if job.code != 0 and job not in self._live]

    def may_be_saving(self, run: bytes, changed_at: float) -> bool:
        latest = changed_at + _TICK_SECONDS
        if not self._live or latest < self._live[0].at:
            return False
        crashed = any(job.at <= latest and changed_at <= (job.ended_at or math.inf) for job in self._failed)
        return not (crashed and os.fsdecode(run) in self._only_ours)
