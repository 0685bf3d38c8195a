"""Ends the waits for a remote: one caller's when it cancels, and the whole process's at Ctrl-C.

Python raises KeyboardInterrupt in the main thread alone, which then waits for the other threads' requests.
"""

import threading
import time

from ckptfs.errors import Cancelled

POLL_SECONDS = 0.1
GRACE_SECONDS = 1.0
"""After Ctrl-C the main thread has this long in all, to release a lease or to remove scratch objects."""

_interrupted = False
_grace_ends: float | None = None


def interrupt() -> None:
    """Cancel every request of this process from now on. It is for the signal handler of a command."""
    global _interrupted
    _interrupted = True


def _is_interrupted() -> bool:
    global _grace_ends
    if not _interrupted or threading.current_thread() is not threading.main_thread():
        return _interrupted
    _grace_ends = _grace_ends or time.monotonic() + GRACE_SECONDS
    return time.monotonic() > _grace_ends


def check(cancel: threading.Event, url: str) -> None:
    if cancel.is_set() or _is_interrupted():
        raise Cancelled(f"Stopped waiting for {url}.")


def pause(seconds: float, cancel: threading.Event, url: str) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        cancel.wait(min(left, POLL_SECONDS))
        check(cancel, url)
