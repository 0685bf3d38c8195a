"""Carries the events of a SQLite catalog between the processes of one machine, as datagrams.

Each listening process binds the first free one of a few abstract Unix addresses, and a sender tries them all.
The addresses come from the store's inode, so the length of its path does not matter, and they vanish with
their process. A process that finds none free, or that is in another network namespace, is left to its poll.
"""

import errno
import os
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.events import Receive

_MAX_LISTENERS = 12
_MAX_MESSAGE_BYTES = 1024


class EventSockets:
    def __init__(self, store: Path) -> None:
        found = os.stat(store)
        self._addresses = [f"\0ckptfs-{found.st_dev}-{found.st_ino}-{n}" for n in range(_MAX_LISTENERS)]

    def send(self, topics: Collection[str]) -> None:
        """Send to every listener that has room in its queue. This never waits, and never raises."""
        message = " ".join(topics).encode()
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            for address in self._addresses:
                with suppress(OSError):
                    sender.sendto(message, address)

    @contextmanager
    def listen(self) -> Iterator[Receive]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:

            def receive(seconds: float) -> list[str]:
                listener.settimeout(seconds)
                try:
                    return listener.recv(_MAX_MESSAGE_BYTES).decode(errors="replace").split()
                except TimeoutError:
                    return []

            self._bind(listener)
            yield receive

    def _bind(self, listener: socket.socket) -> None:
        for address in self._addresses:
            with suppress(OSError):
                return listener.bind(address)
        raise OSError(errno.EADDRINUSE, "Too many processes are listening")
