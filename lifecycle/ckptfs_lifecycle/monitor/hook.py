"""Running the user's command for each event, one at a time, on a thread that nothing else waits for."""

import logging
import os
import select
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from ckptfs.catalog.event_log import EventLog
from ckptfs.catalog.state import MOUNT
from ckptfs.linux.supervisor import UNTIL_WOKEN, Supervisor
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.monitor.events import Event

log = logging.getLogger(__name__)
MAX_QUEUED = 1000
_OUTPUT_BYTES = 500


class Hook:
    """Runs the hook for queued events. The queue is in the catalog, and outlives the mover and the mount."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue = EventLog(store.catalog, "hook", MAX_QUEUED)
        self._deadline: float | None = None
        self._loop = Supervisor("hook")
        self.problem: str | None = None
        """Why the last call failed, if it did."""
        self._loop.repeat(self._run_queued, delay=UNTIL_WOKEN, final_round=True)

    def add(self, events: Iterable[Event]) -> None:
        with self._store.catalog.write() as tx:
            for event in events:
                self._queue.put(tx.next_id(), event)
            if self._queue.trim():
                log.warning("The hook is %d events behind, so the oldest were dropped.", MAX_QUEUED)

    def wake(self) -> None:
        self._loop.wake()

    def finish(self, deadline: float) -> None:
        """Run the queued events until the monotonic `deadline`, and leave the rest for the next mount."""
        self._deadline = deadline
        self._loop.stop(max(0, deadline - time.monotonic()) + 1)

    def _is_late(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _run_queued(self) -> float:
        try:
            while (numbers := self._queue.numbers()) and not self._is_late():
                self._call(numbers[0])
        except Exception as error:  # The disk may be full. The monitor's next round wakes this loop again.
            self.problem = f"The hook's queue cannot be used: {error}"
        return UNTIL_WOKEN

    def _call(self, number: int) -> None:
        settings = self._store.settings
        if settings.hook and (row := self._queue.get(number)):
            event = Event(*row)
            failure = call(settings.hook, self._environment(event), settings.hook_timeout, self._is_late)
            if failure and self._is_late():
                log.warning("The mount ended before its hook did. The next mount runs it again.")
                return
            self.problem = failure and f"The hook {settings.hook[0]}, on {event.event}, {failure}"
            if self.problem:
                log.warning("%s", self.problem)
        self._queue.remove(number)

    def _environment(self, event: Event) -> dict[str, str]:
        """Return the hook's environment. No variable is also a setting, so a hook can run ckptfs."""
        store = self._store
        fields = event._asdict() | {
            "store": str(store.path),
            "mount": store.catalog.get(MOUNT).get("directory"),
            "remote": store.remote_specs()[0].url,
        }
        own = {"CKPTFS_EVENT": str(fields.pop("event"))}
        own |= {f"CKPTFS_EVENT_{name.upper()}": "" if v is None else str(v) for name, v in fields.items()}
        return os.environ | {name: value.replace("\0", "") for name, value in own.items()}


def call(
    command: Sequence[str], environment: Mapping[str, str], timeout: float, is_late: Callable[[], bool]
) -> str | None:
    """Run a command with no shell. Return the end of a sentence that says how it failed, if it did."""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        try:
            pid = _spawn(command, environment, writing)
        except OSError as error:
            os.close(writing)
            return f"cannot be run: {error.strerror}."
        deadline, output, failure = time.monotonic() + timeout, b"", None
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if failure is None and (time.monotonic() > deadline or is_late()):
                failure = f"was ended after {format_duration(timeout)}, its hook_timeout."
                os.killpg(pid, signal.SIGKILL)
            if select.select([pipe], [], [], 0.02)[0]:
                output = (output + pipe.read(1 << 16))[-_OUTPUT_BYTES:]
        if select.select([pipe], [], [], 0)[0]:
            output = (output + pipe.read(1 << 16))[-_OUTPUT_BYTES:]
        os.close(writing)  # Until here it kept the pipe from reading as ended, over and over.
    if code := os.waitstatus_to_exitcode(ended[1]):
        failure = failure or (f"exited with code {code}." if code > 0 else f"was killed by signal {-code}.")
    said = " ".join(output.decode(errors="replace").split())
    return f"{failure} It said: {said!r}" if code and said else failure if code else None


def _spawn(command: Sequence[str], environment: Mapping[str, str], output: int) -> int:
    """Start a command with default signal handlers, and return its pid.

    With `subprocess`, the hook would inherit the signals that the mover ignores, such as SIGTERM.
    """
    actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, output, 1),
        (os.POSIX_SPAWN_DUP2, output, 2),
    ]
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):  # Such as the store's `owner` lock.
                actions.append((os.POSIX_SPAWN_CLOSE, fd))
    ignored = [number for number in signal.Signals if signal.getsignal(number) is signal.SIG_IGN]
    return os.posix_spawnp(
        command[0], list(command), environment, file_actions=actions, setsid=True, setsigdef=ignored
    )
