"""Lets pyfuse3 take a request that follows closely on the last one without a turn of the event loop.

pyfuse3 takes a lock and awaits the socket before each request. That is three turns of trio's loop, which cost
more than most operations do. It reaches trio only through its attribute `trio`, which its own asyncio support
replaces too. So this puts there a trio whose wait first looks at the socket itself.
"""

import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import trio

from ckptfs.linux.linger import Linger

_TURN_SECONDS = 0.005
"""How long a stream of requests may keep the other tasks waiting."""


class _Intake:
    def __init__(self, fd: int) -> None:
        self._socket = Linger(fd)
        self._awaiting = trio.Lock()
        self._turn_ends = 0.0

    async def wait_readable(self, fd: int) -> None:
        """Return when a request is there. The caller reads it before any other task runs."""
        if time.monotonic() < self._turn_ends and self._socket.until_readable():
            return
        async with self._awaiting:  # Taking it gives the other tasks their turn.
            while not self._socket.is_readable():  # Another task may have taken what woke this one.
                await trio.lowlevel.wait_readable(fd)
        self._turn_ends = time.monotonic() + _TURN_SECONDS


def trio_for(fd: int) -> Any:
    """Return what pyfuse3 is to use as trio, when it serves the socket `fd`."""
    lowlevel = SimpleNamespace(**vars(trio.lowlevel) | {"wait_readable": _Intake(fd).wait_readable})
    return SimpleNamespace(**vars(trio) | {"lowlevel": lowlevel, "Lock": nullcontext})
