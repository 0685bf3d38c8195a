"""Callbacks by which long-running work reports to its caller: a command, the Python API or a mount's log."""

import threading
from collections.abc import Callable

Notify = Callable[[str], None]
"""Takes a sentence for the user."""
Progress = Callable[[int, int], None]
"""Takes the bytes done and the bytes in all."""


def counting(progress: Progress | None, total: int) -> Callable[[int], None]:
    """Turn steps in bytes, from any thread, into calls of `progress`."""
    lock, done = threading.Lock(), 0

    def step(size: int) -> None:
        nonlocal done
        with lock:
            done += size
            if progress:
                progress(min(done, total), total)

    return step
