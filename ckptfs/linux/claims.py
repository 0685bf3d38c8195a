"""Claiming a directory among processes, with no file in it.

A flock would do, but would block a job that takes one on its own directory. A directory can have only read
locks on its bytes. So each claimant locks a byte of its own, and then looks for locks on the others.
"""

import fcntl
import os
import struct
from contextlib import suppress

_FLOCK = struct.Struct("hhqqi4x")


def claim(fd: int, number: int) -> None:
    """Lay a claim for as long as `fd` is open, if the file system has locks. `number` must be positive."""
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, number, 1, 0))


def has_rival(fd: int, number: int) -> bool:
    """Say whether there is a claim under any other number."""
    with suppress(OSError):
        for start, length in ((0, number), (number + 1, 0)):
            asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
            if _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK:
                return True
    return False
