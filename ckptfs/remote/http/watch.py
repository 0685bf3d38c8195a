"""Gives up on a request that barely moves, or that is cancelled.

A socket's timeout bounds each wait and not the request, so a server that sends a byte a second never trips
it; and a deadline for the request would cut off a slow link. So each request runs on a thread of its own,
while the caller watches the kernel's count of the bytes that crossed the connection. That count covers
headers and bodies in both directions, and leaves out what only sits in a send buffer.
"""

import queue
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from urllib3.connection import HTTPConnection

from ckptfs.remote.base import Stalled
from ckptfs.remote.cancellation import POLL_SECONDS
from ckptfs.remote.http import request_threads

T = TypeVar("T")

SLOWEST = 1000
"""The least bytes a second on one connection. A request that stays below this is retried."""
SETUP_SECONDS = 60.0
"""The time allowed before there is a connection, as for a `credential_process`."""
_TRICKLE = 3  # Having moved this many times and got nowhere, a request is not one that awaits a slow server.
_CORKED_BYTES = 256 << 10
_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in struct tcp_info

_current: ContextVar["_Watch"] = ContextVar("watch")


class TooSlow(TimeoutError):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def explained(self, what: str) -> Stalled:
        stalled = Stalled(f"{what}: the server does not answer in time. Check the network and the endpoint.")
        stalled.seconds = self.seconds
        return stalled


def watched(
    request: Callable[[], T], timeout: float, check: Callable[[], None], is_late: Callable[[float], bool]
) -> T:
    """Raise TooSlow after `timeout` seconds of silence or half as many of a trickle, or what `check` does.

    Once `is_late` says so of the seconds waited, the request is made a second time beside the first. The
    first to succeed ends the other, and the call fails only if both do.
    """
    ended: queue.SimpleQueue[_Watch] = queue.SimpleQueue()
    results: dict[_Watch, T] = {}
    errors: dict[_Watch, BaseException] = {}
    watches: list[_Watch] = []
    started, hedged = time.monotonic(), False

    def run(watch: _Watch) -> None:
        _current.set(watch)
        try:
            results[watch] = request()
        except BaseException as error:
            if watch in watches:  # The error of one that was given up would keep its pack alive.
                errors[watch] = error
        finally:
            watch.release()

    def send() -> None:
        watches.append(watch := _Watch(timeout))
        request_threads.start(partial(run, watch), partial(ended.put, watch))

    try:
        send()
        while True:
            with suppress(queue.Empty):
                watch = ended.get(timeout=POLL_SECONDS)
                if watch in results:
                    return results.pop(watch)
                if watches == [watch]:
                    break
                watches[:] = [other for other in watches if other is not watch]
            check()
            for watch in list(watches):
                try:
                    watch.check_progress()
                except TooSlow:
                    if watches == [watch]:
                        raise
                    watches.remove(watch)
                    watch.abandon()
            if not hedged and (hedged := is_late(time.monotonic() - started)):
                send()
        raise errors.pop(watch)
    finally:
        errors.clear()
        while watches:
            watches.pop().abandon()


class _Watch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._abandoned = False
        self._begin(0)

    def _begin(self, count: int) -> None:
        self._since, self._first, self._last, self._moves = time.monotonic(), count, count, 0

    def follow(self, connection: socket.socket) -> bool:
        """Watch this connection.

        Return whether its bytes are counted, which in some sandboxes they are not.
        """
        self.release()
        with self._lock:
            if self._abandoned:
                raise ConnectionAbortedError
            # A descriptor of our own, since the request may close its one at any moment.
            self._socket = socket.socket(fileno=socket.dup(connection.fileno()))
            self._begin(self._count())
            return self._first > 0  # Linux counts the SYN.

    def _count(self) -> int:
        with suppress(OSError, struct.error):
            if self._socket:
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTS.size)
                return int(sum(_COUNTS.unpack(info)))
        return 0

    def check_progress(self) -> None:
        with self._lock:
            count = self._count()
            if count - self._first >= SLOWEST * self._timeout / 2 or (self._socket and not count):
                self._begin(count)
            self._moves, self._last = self._moves + (count > self._last), count
            limit = self._timeout / 2 if self._moves >= _TRICKLE else self._timeout
            if (waited := time.monotonic() - self._since) > (limit if self._socket else SETUP_SECONDS):
                raise TooSlow(waited)

    def release(self) -> None:
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket = None
            self._begin(0)

    def abandon(self) -> None:
        """End the request, if it is still under way. One that has yet to connect will send nothing."""
        with self._lock, suppress(OSError):
            self._abandoned = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)


class WatchedConnection(HTTPConnection):
    """A connection for requests that `watched` runs.

    Where bytes are counted, the socket's timeouts are lifted, since they cut off an upload on a slow link.
    """

    _counted = False

    def request(self, *args: Any, **kwargs: Any) -> Any:
        if self.sock is None:
            self.connect()
        assert self.sock is not None
        self._counted = _current.get().follow(self.sock)
        self.timeout = None if self._counted else self.timeout
        return super().request(*args, **kwargs)

    def send(self, data: Any) -> Any:
        """Send a large block in full segments, where TLS would send each record of 16 KiB by itself."""
        if self.sock is None or len(data) < _CORKED_BYTES:
            return super().send(data)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        super().send(data)
        return self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

    def getresponse(self) -> Any:
        self.timeout = None if self._counted else self.timeout
        return super().getresponse()
