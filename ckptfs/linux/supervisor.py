"""Runs background loops, each on a thread of its own."""

import logging
import threading
from collections.abc import Callable

from ckptfs.errors import CkptfsError

log = logging.getLogger(__name__)

Step = Callable[[], float | None]
"""One round of a loop. It returns the seconds to pause before the next round, or None to end the loop."""

UNTIL_WOKEN = threading.TIMEOUT_MAX
"""A pause that only `wake` or `stop` ends."""


class Supervisor:
    """A group of loops that treat errors alike and are stopped together.

    With `retry_seconds`, a step that raises is tried again after that pause, and an error that repeats is
    logged only once. Without it, the error kills the loop's thread. In a mount's processes, a dead thread
    ends the process, which is then restarted.
    """

    def __init__(
        self,
        name: str,
        *,
        retry_seconds: float | None = None,
        on_error: Callable[[Exception], object] = lambda _: None,
        on_recovery: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_error` is called after each failed step, and `on_recovery` when that step next succeeds."""
        self._name, self._retry_seconds = name, retry_seconds
        self._on_error, self._on_recovery = on_error, on_recovery
        self._loops: list[tuple[threading.Thread, threading.Event]] = []
        self.stopping = threading.Event()

    def repeat(self, step: Step, *, delay: float = 0, final_round: bool = False) -> None:
        """Start a loop that first waits for `delay`. With `final_round`, it runs once more after `stop`."""
        wakeup = threading.Event()
        arguments = step, wakeup, delay, final_round
        thread = threading.Thread(target=self._run, args=arguments, name=self._name, daemon=True)
        thread.start()
        self._loops.append((thread, wakeup))

    def wake(self) -> None:
        """End each loop's current pause, or its next one if it is in a step."""
        for _, wakeup in self._loops:
            wakeup.set()

    def stop(self, timeout: float | None = None) -> None:
        """End the loops after their current steps, and wait up to `timeout` for each."""
        self.stopping.set()
        self.wake()
        for thread, _ in self._loops:
            if thread is not threading.current_thread():
                thread.join(timeout)

    def _run(self, step: Step, wakeup: threading.Event, pause: float | None, final_round: bool) -> None:
        last_error, is_last = None, False
        while pause is not None and not is_last:
            if not self.stopping.is_set():
                wakeup.wait(pause)
            wakeup.clear()
            if (is_last := self.stopping.is_set()) and not final_round:
                return
            try:
                pause = step()
                if last_error is not None and pause is not None:
                    self._on_recovery()
                last_error = None
            except Exception as error:
                if self._retry_seconds is None:
                    raise
                if str(error) != last_error:
                    log.error("%s", error, exc_info=not isinstance(error, CkptfsError | OSError))
                pause, last_error = self._retry_seconds, str(error)
                self._on_error(error)
