"""What the relay and the watcher both do: stand for a live store, keep a mover going, and drain."""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import DRAIN_TIMEOUT, ERROR, HURRY, MOUNT, MountInfo
from ckptfs.errors import CkptfsError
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


def hurry(store: Store) -> None:
    """Tell the mover to publish the newest checkpoint first, because the node is about to stop."""
    with suppress(OSError, CkptfsError):
        store.catalog.set(HURRY, True)


class Resident(ABC):
    def __init__(self, store: Store, arguments: dict[str, Any]) -> None:
        self._store = store
        self._directory = Path(arguments["directory"])
        self._lock: int = arguments["lock"]
        self._owner: int | None = arguments["owner"]
        self._stopping = threading.Event()
        self._ending = False
        self._ending_lock: ExitStack | None = None

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def run(self) -> int:
        """Serve until the end. Return 0 only if everything is then durable."""

    @abstractmethod
    def on_signal(self, number: int, frame: object, /) -> None: ...

    def _lend_key(self) -> None:
        if key := self._store.keyring.volume_key():
            key_socket.lend(self._store.path, key.secret)

    def _record(self, details: MountInfo) -> None:
        info: MountInfo = {"directory": str(self._directory), "pid": os.getpid(), "flags": self._store.flags}
        info |= {"read_only": self._store.settings.read_only, "whole_only": self._store.settings.whole_only}
        self._store.catalog.set(MOUNT, info | details)

    def _start_mover(self) -> None:
        self._mover = process.spawn("mover", self._store, [self._lock])

    def _keep_mover(self) -> None:
        threading.Thread(target=self._restart_mover_on_exit, daemon=True).start()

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
                self._start_mover()

    def _stop_mover(self, *, drained: bool) -> int:
        """Tell the mover to end, and return this process's exit code."""
        self._ending = True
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

    def _drain(self) -> bool:
        store = self._store
        try:
            if not store.settings.read_only:
                timeout = store.catalog.get(DRAIN_TIMEOUT)
                sync.wait_for_mover(store, for_drain(store, timeout), own_runs=True)
                sync.outcome(store, own_runs=True)
                if timeout is None:  # Else `umount` or `run` has given the replicas their time.
                    replicator.drain(store, for_drain(store), log.warning)
        except (CkptfsError, OSError) as error:
            log.error("%s The next mount of this store goes on from here.", error)
            return False
        return True


def serve(role: str, kind: type[Resident]) -> None:
    """Run this process as the relay or the watcher, say when it is ready, and exit when it has drained."""
    store, arguments = process.start(role)
    os.chdir("/")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    daemon = kind(store, arguments)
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
