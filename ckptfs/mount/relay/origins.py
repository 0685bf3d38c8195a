"""The origins of recent requests, in memory that the relay shares with its workers.

pyfuse3 passes on too few bits of a request to carry one.
"""

import mmap
import os
from struct import Struct

from ckptfs.linux.calls import memory_file
from ckptfs.repository.evidence import Origin

_SLOT = Struct("=QQII")  # the request's number, job, pid, marks
_SLOTS = 1 << 14


class Origins:
    def __init__(self, fd: int | None = None) -> None:
        """Make the memory, or map the one that the relay has made."""
        self.fd = memory_file("origins") if fd is None else fd
        os.ftruncate(self.fd, _SLOTS * _SLOT.size)
        self._memory = mmap.mmap(self.fd, 0)

    def put(self, request: int, origin: Origin) -> None:
        _SLOT.pack_into(self._memory, request % _SLOTS * _SLOT.size, request, *origin)

    def get(self, request: int) -> Origin | None:
        number, job, pid, marks = _SLOT.unpack_from(self._memory, request % _SLOTS * _SLOT.size)
        return Origin(job, pid, marks) if job and number == request else None
