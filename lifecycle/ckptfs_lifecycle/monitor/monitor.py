"""The mover's loop that reads the status, and passes it to the metrics, the log and the hook.

With no objective, metrics or hook, the loop reads no status and imports nothing.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptfs.catalog.state import ANNOUNCED, MONITOR_ERROR, OBJECTIVES, Key
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.linux import mounttable
from ckptfs.linux.supervisor import Supervisor
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import history
from ckptfs_lifecycle.monitor.objectives import objectives_of

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from ckptfs_lifecycle.monitor.endpoints import Endpoints
    from ckptfs_lifecycle.monitor.hook import Hook

log = logging.getLogger(__name__)
SHUTDOWN_SECONDS = 5.0
"""How long the end of a mount waits for the last round and the hook."""
_PAUSE_FACTOR = 20
"""After a round, the loop pauses for at least this many times the processor time that it took."""


class Monitor:
    def __init__(self, store: Store, leads: Callable[[], bool] = lambda: True) -> None:
        """In a cluster, only the mover that `leads` announces events, so that each is announced once."""
        self._store, self._catalog, self._leads = store, store.catalog, leads
        self._loop = Supervisor("monitor")
        self._has_run = False
        self._endpoints: Endpoints | None = None
        self._hook: Hook | None = None
        self._metrics: CollectorRegistry | None = None
        self._since = time.time()
        self._problems: list[str] = []

    def start(self) -> None:
        self._loop.repeat(self._step, final_round=True)

    def stop(self) -> None:
        """Run one last round and stop, since the last checkpoint has only just become durable."""
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        self._loop.stop(SHUTDOWN_SECONDS)
        if self._hook:
            self._hook.finish(deadline)

    def _step(self) -> float:
        last, started = self._loop.stopping.is_set(), time.thread_time()
        if not (last or self._has_run or self._store.is_mounted):
            return 0.02
        self._round(last=last)
        spent = time.thread_time() - started if self._has_run else 0  # The first round is mostly imports.
        self._has_run = True
        return max(self._store.settings.monitor_interval, _PAUSE_FACTOR * spent)

    def _round(self, *, last: bool) -> None:
        problems = [self._attempt(self._listen), self._attempt(lambda: self._report(last=last))]
        for problem in filter(None, problems):
            if problem not in self._problems:
                log.warning("%s", problem)
        problems.append(self._hook.problem if self._hook and self._store.settings.hook else None)
        self._problems = list(filter(None, problems))
        with suppress(OSError, CkptfsError):
            self._note(MONITOR_ERROR, " ".join(self._problems) or None)

    def _attempt(self, work: Callable[[], None]) -> str | None:
        try:
            work()
        except CkptfsError as error:
            return str(error)
        except Exception as error:
            return f"The status could not be taken: {error!r}."
        return None

    def _note(self, key: Key[Any], value: object) -> None:
        if self._catalog.get(key) != value:
            self._catalog.set(key, value)

    def _listen(self) -> None:
        address = self._store.settings.metrics_address
        if self._endpoints and self._endpoints.address != address:
            self._endpoints.close()
            self._endpoints = None
        if address and not self._endpoints:
            from ckptfs_lifecycle.monitor.endpoints import Endpoints

            try:
                self._endpoints = Endpoints(address, self._store, lambda: self._metrics)
            except OSError as error:
                raise UsageError(
                    f"Metrics cannot be served on port {address[1]} of {address[0]}: {error.strerror}. "
                    "Change metrics_address."
                ) from None

    def _report(self, *, last: bool) -> None:
        settings = self._store.settings
        objectives, exports = objectives_of(settings), settings.metrics_address or settings.metrics_file
        with suppress(OSError):  # On a full disk the metrics matter most.
            self._note(OBJECTIVES, list(objectives) if any(objectives) else None)
        if not (any(objectives) or exports or settings.hook):
            self._since = time.time()
            if self._leads():
                self._note(ANNOUNCED, None)
            return
        from ckptfs_lifecycle.monitor.status import status

        found = status(self._store)
        with suppress(OSError):
            if self._leads():
                self._announce(found)
        if exports:
            self._export(found | {"mount": None} if last else found)

    def _announce(self, found: dict[str, Any]) -> None:
        from ckptfs_lifecycle.monitor.events import Announced, new_events
        from ckptfs_lifecycle.monitor.hook import Hook

        wanted = self._store.settings.hook
        known = self._catalog.get(ANNOUNCED)
        events, told = new_events(found, history.saves(self._store), Announced(*known or (self._since, [])))
        if wanted and not self._hook:
            self._hook = Hook(self._store)
        if list(told) != known:
            with self._catalog.write() as tx:
                tx.set(ANNOUNCED, list(told))
                if self._hook and wanted:
                    self._hook.add(events)
        for event in events:
            facts = {name: value for name, value in event._asdict().items() if value is not None}
            level = logging.INFO if event.event == "durable" else logging.WARNING
            log.log(level, "%s", event.message, extra={"facts": facts})
        if self._hook:
            self._hook.wake()

    def _export(self, found: dict[str, Any]) -> None:
        from ckptfs_lifecycle.monitor.metrics import registry_of, write_textfile

        self._metrics = registry_of(found)
        if name := self._store.settings.metrics_file:
            if mounttable.ckptfs_containing(Path(name)):
                raise UsageError(f"The metrics_file {name} is inside a ckptfs mount. Put it elsewhere.")
            try:
                write_textfile(Path(name), self._metrics)
            except OSError as error:
                raise UsageError(f"The metrics_file {name} cannot be written: {error.strerror}.") from None
