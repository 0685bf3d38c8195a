"""Threads that run requests. Unlike an executor's, they do not hold up the end of the process.

They are reused, because starting a thread can take a signal that was on its way to the main thread.
"""

import os
import queue
import threading
from collections.abc import Callable

_Work = Callable[[], None]
_Inbox = queue.SimpleQueue[tuple[_Work, _Work]]

_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(work: _Work, then: _Work) -> None:
    """Run `work` at once, and `then` when its thread can be used again. Neither may raise."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="request", daemon=True).start()
    inbox.put((work, then))


def _serve(inbox: _Inbox) -> None:
    while True:
        work, then = inbox.get()
        work()
        del work  # It may hold a pack.
        _idle.append(inbox)
        then()
        del then
