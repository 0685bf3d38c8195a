"""What is known of who wrote a checkpoint and how they ended, and the verdict that follows from it."""

from enum import IntFlag, StrEnum
from typing import NamedTuple

from msgspec import Struct


class Ending(StrEnum):
    """How a job ended. Snapshots store these values."""

    RUNNING = "running"
    IDLE = "idle"
    """At a sync or an unmount its leader lived, and all its writers had exited with 0. It may run again."""
    DETACHED = "detached"
    """It was still running when its mount was cleanly unmounted."""
    IMPORTED = "imported"
    """It is a completed `ckptfs import`, which says nothing of how the files were first saved."""
    WELL = "well"
    """Its leader exited with 0, and no writer is known to have failed."""
    FAILED = "failed"
    """Its leader or a writer was killed or exited with an error, or `ckptfs run` passed it a signal."""
    LOST = "lost"
    """Its mount or its node died."""
    UNKNOWN = "unknown"
    """It is over, and the kernel could not tell how it ended."""

    @property
    def is_good(self) -> bool:
        return self in (Ending.WELL, Ending.IDLE)

    @property
    def is_bad(self) -> bool:
        return self in (Ending.FAILED, Ending.LOST, Ending.UNKNOWN)

    @property
    def is_final(self) -> bool:
        return self not in (Ending.RUNNING, Ending.IDLE, Ending.DETACHED)


UNWATCHED = {Ending.RUNNING: Ending.LOST, Ending.IDLE: Ending.WELL}
"""What an ending becomes once no mount watches the job."""


class Job(Struct, frozen=True, array_like=True):
    ending: Ending
    started: int
    """An id of the catalog, from before its first write."""
    ended: int | None = None
    """An id from when it got a final ending."""
    process: str = ""
    """Names its leader on one boot of one machine."""


class Mark(IntFlag):
    """What the mount saw of how a file or directory was written. Snapshots store these values."""

    LEFT_OPEN = 1
    """No close() followed its last write. Its writer's exit or the mount's death ended it."""
    UNFILLED = 2
    """It ends in a hole, as a file does that was given its size and has yet to be filled."""
    WRITE_FAILED = 4
    RENAMED = 8
    """Of a directory: the last thing that its job did to it was to rename it."""
    COPIED = 16
    """A program such as cp wrote it, so the order of writing says nothing of the order of saving."""
    IN_PLACE = 32
    """It was written over its old bytes, so its format looks whole wherever the writing stopped."""


class Origin(NamedTuple):
    """Who wrote a file or made a link. Of a directory: who last made it, renamed it or removed from it."""

    job: int
    pid: int
    marks: int = 0
