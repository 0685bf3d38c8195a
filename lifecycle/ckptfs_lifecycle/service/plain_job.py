"""The steps of `ckptfs run` that differ without FUSE."""

import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ckptfs.catalog.locks import Lock, is_held
from ckptfs.catalog.state import DRAIN_TIMEOUT
from ckptfs.config.settings import Settings
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.linux import mounttable
from ckptfs.progress import Notify, Progress
from ckptfs.store import plain
from ckptfs.store.membership import Membership
from ckptfs.store.plain import Request
from ckptfs.store.store import Store
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.plain.directory import hold_directory
from ckptfs_lifecycle.service import control

_RETRY_SECONDS = 5.0
_POLL_SECONDS = 0.05
_LAST_REVIVALS = 2
"""How many watchers are started once the job has ended, before `run` gives up."""


def check(store: Path, directory: Path, settings: Settings) -> None:
    """Refuse what needs a mount, and a directory that is unfit."""
    if settings.catalog or Membership.read(store):
        raise UsageError("Nodes can share a directory only through FUSE. Leave out --catalog or --no-fuse.")
    if settings.read_only:
        raise UsageError(
            "A plain directory cannot be read-only. Use `ckptfs restore`, or leave out --no-fuse."
        )
    if settings.durability == "remote":
        raise UsageError(
            "Without FUSE nothing can make a save wait for its upload. "
            "Pass --durability local, and call `ckptfs sync` after each save."
        )
    control.check_apart(directory, store)
    if mounttable.ckptfs_containing(directory):
        raise UsageError(f"{directory} is in a ckptfs mount. Unmount it, or leave out --no-fuse.")
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"{directory} is not a directory. Choose another.")
    with suppress(OSError):  # The watcher checks too, but by then a takeover would have stopped the other.
        os.close(hold_directory(directory, store))


def is_served(store: Path, directory: Path) -> bool:
    return is_held(store, Lock.MOUNT) and plain.directory_of(store) == directory


def lay_out(store: Store, tell: Notify, progress: Progress | None) -> None:
    """Sort out what the directory has, and give it what a resume needs."""
    plain.ask(store, Request.START, tell)
    heal(store, tell, starting=True, fetching=progress)


@contextmanager
def leading_a_job(store: Store, directory: Path, tell: Notify) -> Iterator[Callable[[bool, int], None]]:
    """Yield a function that says whether the command succeeded, and its exit code.

    A job notices when a mount dies, but not when the watcher does. So this starts another, until one
    has copied what the job left.
    """
    is_over, connections = threading.Event(), ExitStack()
    watcher: plain.Connection

    def connect() -> plain.Connection:
        connections.close()
        watcher = connections.enter_context(plain.connected(store))
        watcher.ask(Request.RUN)
        return watcher

    def start_another() -> plain.Connection:
        """A dying watcher closes its socket before it frees the store, so this tries for a moment."""
        deadline = time.monotonic() + _RETRY_SECONDS
        while True:
            with suppress(control.InUse):  # Or another `run` was quicker.
                control.mount(store, directory, tell, owned=True)
                return connect()
            try:
                return connect()
            except plain.Gone:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def revive() -> bool:
        """Replace the watcher. This takes the store's lock, so call it in a thread that holds none."""
        nonlocal watcher
        tell(f"The process that watches {directory} has died. Starting another.")
        store.flags.pop("takeover", None)  # Whoever has taken over since is to stay the writer.
        store.settings = replace(store.settings, takeover=False)
        try:
            watcher = start_another()
        except (OSError, CkptfsError) as error:
            tell(f"Saves in {directory} are not being copied. {error}")
            return False
        return True

    def has_died() -> bool:
        if watcher.socket.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(watcher.socket, select.POLLIN)
        return bool(poller.poll(1000 * _POLL_SECONDS))

    def keep_alive() -> None:
        while not is_over.is_set():
            if has_died() and not revive():
                is_over.wait(_RETRY_SECONDS)

    def report(succeeded: bool, code: int) -> None:
        is_over.set()
        keeper.join()
        ending = Request.SUCCEEDED if succeeded else Request.FAILED if code else Request.SIGNALLED
        try:
            for _ in range(_LAST_REVIVALS):
                with suppress(plain.Gone):
                    watcher.ask(ending, tell)
                    return
                with ThreadPoolExecutor(1) as thread:
                    if not thread.submit(revive).result():
                        break
            watcher.ask(ending, tell)
        except CkptfsError as error:  # The sync that follows fails too.
            tell(str(error))

    with store.lock(Lock.PLAIN_JOB, shared=True), connections:
        watcher = connect()
        (keeper := threading.Thread(target=keep_alive, daemon=True)).start()
        try:
            yield report
        finally:
            is_over.set()
            keeper.join()


def stop(store: Store, directory: Path, drain_timeout: float | None) -> None:
    store.catalog.set(DRAIN_TIMEOUT, drain_timeout)
    with suppress(plain.Gone):
        plain.ask(store, Request.STOP)
    control.await_end(store, drain_timeout, f"The process that watches {directory} has not ended.")
