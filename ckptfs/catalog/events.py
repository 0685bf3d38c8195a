"""Waking a waiter when another thread, process or node commits what it is waiting for.

An event only says "look again". The catalog stays the one source of truth, and every waiter also polls it
slowly, so a lost event costs a delay and a false one costs a query. A transaction's events are sent after its
commit, and a failure to send them is ignored.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from enum import StrEnum, auto

from ckptfs.errors import CkptfsError
from ckptfs.linux.supervisor import Supervisor

POLL_SECONDS = 1.0
"""How long a lost event delays a waiter that asks for no other pace."""
CHANGE_EVENT_SECONDS = 0.2
"""A process sends at most one NAMES_CHANGED in this time, so that a save of many files pays for few."""
_LINGER_SECONDS = 5.0
"""How long a process goes on listening after its last wait."""
_RETRY_SECONDS = 5.0

Receive = Callable[[float], Collection[str]]
"""Waits up to the given seconds for events, and returns their topics."""


class Topic(StrEnum):
    NAMES_CHANGED = auto()
    """The journal has a change that the next snapshot should not wait long for."""
    SYNC_WANTED = auto()
    SYNC_DONE = auto()
    FENCED = auto()
    UPLOADED = auto()
    """A version has been lost, or a node of a cluster has stored one."""
    REPLICAS_DUE = auto()
    """There is a new snapshot or a gc to replicate, or a command is waiting for the replicas."""
    REPLICATED = auto()
    """A replica has got further, or an attempt to update it has failed."""


class Events:
    """One process's waiters. They share one listener, which exists only while somebody waits."""

    def __init__(self, listen: Callable[[], AbstractContextManager[Receive]]) -> None:
        self._open_listener = listen
        self._lock = threading.Lock()
        self._waiters: dict[threading.Event, frozenset[Topic]] = {}
        self._is_listening = self._is_closed = False
        self._last_wait = self._next_change_event = 0.0

    def wait_for(self, topic: Topic, condition: Callable[[], object], *, poll: float = POLL_SECONDS) -> None:
        """Return once `condition` holds. It is tested at each event of `topic`, and every `poll` seconds."""
        with self.subscribe(topic) as wait:
            while not condition():
                wait(poll)

    @contextmanager
    def subscribe(self, *topics: Topic) -> Iterator[Callable[[float], None]]:
        """Yield a function that sleeps for some seconds, or until there is an event of one of `topics`.

        An event between two calls ends the second at once. So read the catalog inside the block, then wait.
        """
        woken = threading.Event()

        def wait(seconds: float) -> None:
            self._start_listening()
            woken.wait(seconds)
            woken.clear()

        with self._lock:
            self._waiters[woken] = frozenset(topics)
        try:
            yield wait
        finally:
            with self._lock:
                del self._waiters[woken]
                self._last_wait = time.monotonic()

    def throttle(self, topics: set[Topic]) -> None:
        """Drop NAMES_CHANGED from a transaction's topics if this process has just sent one."""
        if Topic.NAMES_CHANGED in topics:
            if (now := time.monotonic()) < self._next_change_event:
                topics.remove(Topic.NAMES_CHANGED)
            else:
                self._next_change_event = now + CHANGE_EVENT_SECONDS

    def close(self) -> None:
        self._is_closed = True

    def _start_listening(self) -> None:
        with self._lock:
            if not (self._is_listening or self._is_closed):
                Supervisor("events").repeat(self._listen)
                self._is_listening = True

    def _listen(self) -> float | None:
        if not self._keep_listening():
            return None
        with suppress(OSError, CkptfsError), self._open_listener() as receive:
            self._wake(list(Topic))  # Any event may have been missed until now.
            while self._keep_listening():
                self._wake(receive(POLL_SECONDS))
            return None
        return _RETRY_SECONDS

    def _keep_listening(self) -> bool:
        with self._lock:
            is_wanted = bool(self._waiters) or time.monotonic() - self._last_wait < _LINGER_SECONDS
            self._is_listening = is_wanted and not self._is_closed
            return self._is_listening

    def _wake(self, topics: Collection[str]) -> None:
        with self._lock:
            for woken, wanted in self._waiters.items():
                if not wanted.isdisjoint(topics):
                    woken.set()
