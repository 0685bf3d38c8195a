"""`ckptfs run`: a job with a mount around it."""

import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptfs.catalog.db import retrying
from ckptfs.errors import CkptfsError
from ckptfs.locks import locked
from ckptfs.store import Store
from ckptfs_lifecycle import history
from ckptfs_lifecycle.checkpoints.healing import heal
from ckptfs_lifecycle.feedback import Progress, Tell
from ckptfs_lifecycle.service import control
from ckptfs_lifecycle.service.process import JOB_SIGNALS
from ckptfs_lifecycle.writing import Writer


def run_job(
    store: Store, directory: Path, command: Sequence[str], tell: Tell, progress: Progress | None
) -> int:
    """Return the job's exit code, or 1 if that was 0 and the sync failed."""
    with locked(store.lock_path("jobs"), shared=True):
        ours = not control.is_live(directory)
        if ours:
            control.mount(store, directory, tell, owned=True)
        elif not store.catalog.get("mount")["read_only"]:
            _mark(store)
            if store.catalog.get("own_loss"):  # It was an earlier job's.
                store.catalog.set("own_loss", None)
            heal(store, tell, starting=True)
        code = history.record_job(store, lambda: _supervise(store, command, tell))
        _mark(store)
        synced = _sync(store, tell, progress)
    if ours:
        with locked(store.lock_path("jobs")):  # Another `run` may have come to share the mount.
            control.detach(store, directory, store.settings.drain_timeout if synced else 0, force=True)
    return code or int(not synced)


def _mark(store: Store) -> None:
    """Let the other nodes of a cluster know that what this one has written is no save in progress."""
    with suppress(CkptfsError):
        if store.catalog.shared and not history.live_jobs(store):
            retrying(store.catalog.nodes.mark)


def _sync(store: Store, tell: Tell, progress: Progress | None) -> bool:
    try:
        if not store.catalog.get("mount")["read_only"]:
            writing = Writer(store, None)
            writing.sync(store.settings.drain_timeout, progress).report(tell)
            writing.replicate(tell)
    except CkptfsError as error:
        tell(str(error))
        return False
    return True


def _supervise(store: Store, command: Sequence[str], tell: Tell) -> int:
    """The handlers stay afterwards, so that a late signal does not cut the final sync short."""
    early: list[int] = []
    job: subprocess.Popen[bytes] | None = None

    def forward(number: int, _: object) -> None:
        if job is None:
            early.append(number)
        elif job.returncode is None:
            job.send_signal(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGTERM:
            threading.Thread(target=control.hurry, args=(store,)).start()

    for number in JOB_SIGNALS:
        signal.signal(number, forward)
    try:
        job = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        tell(f"{command[0]} cannot be run: {error.strerror}.")
        return 127 if isinstance(error, FileNotFoundError) else 126
    for each in early:
        job.send_signal(each)
    code = job.wait()
    return code if code >= 0 else 128 - code
