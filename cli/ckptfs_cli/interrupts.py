"""Make Ctrl-C reach every thread of a command."""

import os
import signal
import threading

from ckptfs.remote import cancellation

_NUDGE = signal.SIGURG  # It is ignored by default, so a process that this one becomes is not hurt by it.


def handle_ctrl_c() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # A background job ignores it.
        return
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(_NUDGE, lambda *_: None)
    arrivals, sink = os.pipe()
    os.set_blocking(sink, False)
    signal.set_wakeup_fd(sink)
    threading.Thread(
        target=_wake, args=(arrivals, threading.get_ident()), name="signals", daemon=True
    ).start()


def _interrupt(*_: object) -> None:
    cancellation.interrupt()  # Else the command would wait for its other threads' requests.
    raise KeyboardInterrupt


def _wake(arrivals: int, main: int) -> None:
    """Wake the main thread on each signal. Only it runs handlers, and the kernel may pick any thread."""
    while number := os.read(arrivals, 1):
        if number[0] != _NUDGE:
            signal.pthread_kill(main, _NUDGE)
