"""Stays awake for a moment between the requests of a burst.

To wake a sleeping CPU takes longer than most requests do, above all on a virtual machine.
"""

import os
import select
import time

_BURST_SECONDS = 0.003
"""Requests that come closer together than this are a burst."""
_LINGER_SECONDS = 0.001
_REST_SECONDS = 0.2
"""How long to do without, once another program has turned out to want this CPU."""


class Linger:
    def __init__(self, fd: int) -> None:
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._last_call = self._rest_until = 0.0

    def is_readable(self) -> bool:
        return bool(self._poller.poll(0))

    def until_readable(self) -> bool:
        """In a burst, wait briefly for the next request without sleeping. Return whether one is there."""
        started, before = time.monotonic(), self._last_call
        self._last_call = now = started
        if started - before < _BURST_SECONDS and started > self._rest_until:
            while now - started < _LINGER_SECONDS:
                if self._poller.poll(0):
                    return True
                os.sched_yield()
                now = time.monotonic()
            if now - started > _BURST_SECONDS:
                self._rest_until = now + _REST_SECONDS
        return self.is_readable()
