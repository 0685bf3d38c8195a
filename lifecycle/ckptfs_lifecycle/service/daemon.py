"""The relay process. It runs the relay, restarts the mover if that dies, and drains when the mount ends."""

import logging
import os
import subprocess
import time

from ckptfs.errors import CkptfsError
from ckptfs.linux import mounttable
from ckptfs.linux.supervisor import Supervisor
from ckptfs.mount.jobs.tracker import Tracker
from ckptfs.mount.relay import device
from ckptfs.mount.relay.server import Relay
from ckptfs.store import plain
from ckptfs_lifecycle.service import process
from ckptfs_lifecycle.service.resident import Resident, hurry, serve

log = logging.getLogger(__name__)
_START_SECONDS = 60


class Daemon(Resident):
    def start(self) -> None:
        store, settings = self._store, self._store.settings
        self._lend_key()
        (store.path / plain.DIRECTORY).unlink(missing_ok=True)
        fd = device.mount(
            self._directory, store.path, allow_other=settings.allow_other, read_only=settings.read_only
        )
        self._tracker = Tracker(store)
        self._relay = Relay(
            fd,
            store.hot_files,
            self._spawn_worker,
            self._tracker,
            passthrough=settings.passthrough,
        )
        self._start_mover()
        if not self._relay.ready.wait(_START_SECONDS):
            device.unmount(self._directory, lazy=True)
            raise CkptfsError(f"The mount's worker did not start. See {store.log_path}.")
        device.widen_readahead(self._directory)
        self._record({"no_passthrough": self._relay.data.why_no_passthrough})
        self._keep_mover()
        if store.has_private_catalog:
            Supervisor("host", retry_seconds=5).repeat(self._keep_host)

    def _keep_host(self) -> float | None:
        from ckptfs_lifecycle.cluster import hosting

        return None if self._ending else hosting.restart_if_ended(self._store)

    def _spawn_worker(self, socket: int, origins: int) -> subprocess.Popen[bytes]:
        return process.spawn(
            "worker", self._store, [socket, origins, self._lock], socket=socket, origins=origins
        )

    def on_signal(self, *_: object) -> None:
        self._stopping.set()

    def run(self) -> int:
        """Serve until unmounted or told to stop. Return 0 only if everything is then durable."""
        relay = self._relay
        while not relay.unmounted.wait(0.2):
            if self._stopping.is_set():
                self._stopping.clear()
                hurry(self._store)
                if self._owner != os.getppid():  # `ckptfs run` unmounts when its job is over.
                    self._await_quiet()
                    self._mark_ending()
                    there = mounttable.ckptfs_at(self._directory)
                    if there and there.source == str(self._store.path):
                        device.unmount(self._directory, lazy=True)
                    break
        self._mark_ending()
        relay.worker.drain(5)
        self._tracker.finish()
        drained = self._drain()
        relay.worker.stop()
        return self._stop_mover(drained=drained)

    def _await_quiet(self) -> None:
        """Wait until the job stops using the mount. It got the signal too, and may be about to save again."""
        settings = self._store.settings
        log.info("Stopping, once nothing has been written for %g s.", settings.term_wait)
        started = quiet_since = time.monotonic()
        seen = self._relay.requests
        while (
            now := time.monotonic()
        ) - quiet_since < settings.term_wait and now - started < settings.drain_timeout:
            if self._relay.unmounted.wait(0.05):
                return
            if seen != self._relay.requests or self._may_be_writing():
                seen, quiet_since = self._relay.requests, time.monotonic()

    def _may_be_writing(self) -> bool:
        try:
            return bool(self._store.catalog.tree.at_work())
        except CkptfsError:
            return True


if __name__ == "__main__":
    serve("relay", Daemon)
