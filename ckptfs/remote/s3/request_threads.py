"""Threads that run requests. Unlike an executor's, they do not hold up the end of the process.

They are reused, because starting a thread can take a signal that was on its way to the main thread.
"""

import os
import queue
import threading
from collections.abc import Callable

_Inbox = queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]

_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(work: Callable[[], None]) -> threading.Event:
    """Run `work`, which must not raise, at once. The event is set when it has returned."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="request", daemon=True).start()
    inbox.put((work, done := threading.Event()))
    return done


def _serve(inbox: _Inbox) -> None:
    while True:
        work, done = inbox.get()
        work()
        del work  # It may hold a pack.
        _idle.append(inbox)
        done.set()
