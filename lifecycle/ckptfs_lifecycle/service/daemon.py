"""The relay process. It runs the relay, restarts the mover if that dies, and drains when the mount ends."""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import DRAIN_TIMEOUT, ERROR, HURRY, MOUNT, MountInfo
from ckptfs.errors import CkptfsError
from ckptfs.linux import mounttable
from ckptfs.mount.jobs.tracker import Tracker
from ckptfs.mount.relay import device
from ckptfs.mount.relay.server import Relay
from ckptfs.store import key_socket
from ckptfs.store.deadlines import for_drain
from ckptfs.store.store import Store
from ckptfs.text.escaping import escaped
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.replication import replicator
from ckptfs_lifecycle.service import process
from ckptfs_lifecycle.service.notify import notify

log = logging.getLogger(__name__)
READY = "ready"
_START_SECONDS = 60


class Daemon:
    def __init__(self, store: Store, arguments: dict[str, Any]) -> None:
        self._store = store
        self._directory = Path(arguments["directory"])
        self._lock: int = arguments["lock"]
        self._owner: int | None = arguments["owner"]
        self._stopping = threading.Event()
        self._ending = False
        self._ending_lock: ExitStack | None = None

    def start(self) -> None:
        store, settings = self._store, self._store.settings
        if key := store.keyring.volume_key():
            key_socket.lend(store.path, key.secret)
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
        self._mover = process.spawn("mover", store, [self._lock])
        if not self._relay.ready.wait(_START_SECONDS):
            device.unmount(self._directory, lazy=True)
            raise CkptfsError(f"The mount's worker did not start. See {store.log_path}.")
        device.widen_readahead(self._directory)
        self._record()
        threading.Thread(target=self._restart_mover_on_exit, daemon=True).start()

    def _spawn_worker(self, socket: int, origins: int) -> subprocess.Popen[bytes]:
        return process.spawn(
            "worker", self._store, [socket, origins, self._lock], socket=socket, origins=origins
        )

    def _record(self) -> None:
        info: MountInfo = {"directory": str(self._directory), "pid": os.getpid(), "flags": self._store.flags}
        info |= {
            "read_only": self._store.settings.read_only,
            "whole_only": self._store.settings.whole_only,
            "no_passthrough": self._relay.data.why_no_passthrough,
        }
        self._store.catalog.set(MOUNT, info)

    def _restart_mover_on_exit(self) -> None:
        while (code := self._mover.wait()) is not None and not self._ending:
            with self._mover:  # It closes the pipe to the mover.
                log.warning("The mover ended with code %s. Starting another.", code)
            with suppress(OSError, CkptfsError):  # The next snapshot clears it.
                if code != -signal.SIGKILL:
                    message = f"The mover crashed, and was restarted. See {self._store.log_path}."
                    self._store.catalog.set(ERROR, message)
            time.sleep(0 if code == -signal.SIGKILL else 1)
            with suppress(OSError):
                self._mover = process.spawn("mover", self._store, [self._lock])

    def on_signal(self, *_: object) -> None:
        self._stopping.set()

    def run(self) -> int:
        """Serve until unmounted or told to stop. Return 0 only if everything is then durable."""
        relay = self._relay
        while not relay.unmounted.wait(0.2):
            if self._stopping.is_set():
                self._stopping.clear()
                with suppress(OSError, CkptfsError):
                    self._store.catalog.set(HURRY, True)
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
        self._ending = True
        relay.worker.stop()
        with suppress(OSError, subprocess.TimeoutExpired):
            self._mover.communicate(
                process.RELEASE if drained and not self._store.settings.read_only else b"", 20
            )
        self._mover.kill()
        return 0 if drained else 1

    def _mark_ending(self) -> None:
        """Take the ENDING lock, so that a `run` that starts now waits, and does not share the mount."""
        if self._ending_lock is None:
            self._ending_lock = ExitStack()
            with suppress(OSError):
                self._ending_lock.enter_context(self._store.lock(Lock.ENDING))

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

    def _drain(self) -> bool:
        store = self._store
        try:
            if not store.settings.read_only:
                timeout = store.catalog.get(DRAIN_TIMEOUT)
                sync.wait_for_mover(store, for_drain(store, timeout))
                sync.outcome(store)
                if timeout is None:  # Else `umount` or `run` has given the replicas their time.
                    replicator.drain(store, for_drain(store), log.warning)
        except (CkptfsError, OSError) as error:
            log.error("%s The next mount of this store goes on from here.", error)
            return False
        return True


def main() -> None:
    store, arguments = process.start("relay")
    os.chdir("/")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    daemon = Daemon(store, arguments)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, daemon.on_signal)
    with ExitStack() as stack:
        try:
            daemon.start()
        except CkptfsError as error:
            print(escaped(str(error)), file=sys.stderr if arguments["foreground"] else sys.stdout, flush=True)
            os._exit(error.exit_code)
        stack.enter_context(store.lock(Lock.MOUNT))
        if arguments["foreground"]:
            notify("READY=1")
        else:
            with suppress(OSError):
                print(READY, flush=True)
        os._exit(daemon.run())


if __name__ == "__main__":
    main()
