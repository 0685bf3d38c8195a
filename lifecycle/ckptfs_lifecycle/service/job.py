"""`ckptfs run`, which mounts, runs a job, syncs and unmounts."""

import math
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.db import retrying
from ckptfs.catalog.locks import Lock, store_lock
from ckptfs.catalog.state import MOUNT, OWN_LOSS
from ckptfs.config.key_source import VARIABLES
from ckptfs.config.settings import load_settings
from ckptfs.errors import CkptfsError
from ckptfs.linux import mounttable, processes
from ckptfs.mount.relay import device
from ckptfs.progress import Notify, Progress
from ckptfs.store.deadlines import for_drain
from ckptfs.store.endings import leading_a_job
from ckptfs.store.store import Store, is_store
from ckptfs_lifecycle.checkpoints import job_history
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.service import control, plain_job, startup
from ckptfs_lifecycle.service.process import JOB_SIGNALS
from ckptfs_lifecycle.service.resident import hurry
from ckptfs_lifecycle.session import auto_catalog
from ckptfs_lifecycle.session.stores import open_store
from ckptfs_lifecycle.session.writer import Writer

_AFTER_FAILURE_SECONDS = 30.0
"""How long a catalog's host waits for the others once its job has failed. Theirs may hang until it exits."""


def run_job(
    store_path: Path,
    flags: Mapping[str, object],
    directory: Path,
    command: Sequence[str],
    tell: Notify,
    progress: Progress | None,
) -> int:
    """Run a job on a mount, or without FUSE on a plain directory.

    Return its exit code, or 1 if that was 0 and the sync failed.

    Jobs start one at a time. The first mounts, the others share its mount, and the first unmounts when all
    have ended.
    """
    with ExitStack() as opened, ExitStack() as sharing, ExitStack() as turn:
        turn.enter_context(startup.turn(store_path, directory, flags, tell))
        if was_store := is_store(store_path):  # From here on, no other `run` is unmounting it.
            sharing.enter_context(store_lock(store_path, Lock.JOBS, shared=True))
        is_shared = plain_job.is_served(store_path, directory)
        if is_plain := is_shared or not load_settings(store_path / "config.toml", flags).fuse:
            device.make_directory(directory)
            ours, flags = not is_shared, {**flags, "fuse": False}
        else:
            live = mounttable.ckptfs_at(directory) if control.is_live(directory) else None
            if ours := live is None or live.source != str(store_path):
                control.prepare_directory(directory, store_path, tell)
        if ours:
            found = auto_catalog.catalog_for(store_path, flags, tell, mounting=True)
            flags = opened.enter_context(found).flags
            opened.enter_context(control.ending_without_catalog(store_path, directory))
        store = opened.enter_context(
            Store(store_path, flags, create=True, mounting=True) if ours else open_store(store_path, flags)
        )
        store.keyring.check()
        if not was_store:
            sharing.enter_context(store_lock(store_path, Lock.JOBS, shared=True))
        if ours:
            control.mount(store, directory, tell, owned=True)
        elif not store.catalog.get(MOUNT)["read_only"]:
            if flags.get("retention") not in (None, store.catalog.get(MOUNT)["flags"].get("retention")):
                tell(
                    f"The retention flags have no effect, since {directory} was already mounted. "
                    "Give them to that mount, or use `ckptfs config set`."
                )
            _mark_saves_ended(store)
            if store.catalog.get(OWN_LOSS):  # It was an earlier job's.
                store.catalog.set(OWN_LOSS, None)
            if not is_plain:
                heal(store, tell, starting=True)
        if is_plain:
            try:
                plain_job.lay_out(store, tell, progress)
            except BaseException:
                if ours:
                    plain_job.stop(store, directory, 0)
                raise

        def job() -> int:
            turn.close()  # Only now, so that the next finds this job among the live ones.
            if not is_plain:
                return _run_command(store, command, tell, _leading_on_a_mount(store))
            os.environ["CKPTFS_STORE"] = str(store_path)  # No mount leads the job's own commands to it.
            return _run_command(store, command, tell, plain_job.leading_a_job(store, directory, tell))

        code = job_history.record_job(store, job)
        _mark_saves_ended(store)
        synced = _sync(store, tell, progress)
        sharing.close()
        if ours:
            with store_lock(store_path, Lock.JOBS):  # Another `run` may have come to share the mount.
                timeout = control.explicit_drain_timeout(store) if synced else 0
                if is_plain:
                    plain_job.stop(store, directory, timeout)
                else:
                    control.detach(store, directory, timeout, force=True)
    if ours and store.has_private_catalog:  # An earlier job may have started this store's server.
        _outlast_others(store_path, tell, failed=bool(code or not synced))
    return code or int(not synced)


def _outlast_others(store: Path, tell: Notify, *, failed: bool) -> None:
    from ckptfs_lifecycle.cluster import hosting

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The others got it too, and need the catalog to finish.
    hosting.outlast_others(store, tell, mounts=True, seconds=_AFTER_FAILURE_SECONDS if failed else math.inf)


@contextmanager
def _leading_on_a_mount(store: Store) -> Iterator[Callable[[bool, int], None]]:
    with leading_a_job(store) as report:
        yield lambda succeeded, _code: report(succeeded)


def _mark_saves_ended(store: Store) -> None:
    """Tell the other nodes of a cluster that nothing this node has written is a save in progress."""
    with suppress(CkptfsError):
        if store.catalog.shared and not job_history.live_jobs(store):
            retrying(store.catalog.nodes.mark)


def _sync(store: Store, tell: Notify, progress: Progress | None) -> bool:
    try:
        if not store.catalog.get(MOUNT)["read_only"]:
            writing = Writer(store, None)
            writing.sync(for_drain(store), progress, own_runs=True).report(tell)
            writing.replicate(tell)
    except CkptfsError as error:
        tell(str(error))
        return False
    return True


def _run_command(
    store: Store,
    command: Sequence[str],
    tell: Notify,
    leading: AbstractContextManager[Callable[[bool, int], None]],
) -> int:
    """Run the command, forward signals to it, and return its exit code.

    The signal handlers stay afterwards, so that a late signal does not cut the final sync short. A job that
    was passed a signal has failed even if it exits with 0, as batch scripts do that trap one.
    """
    early: list[int] = []
    passed: list[int] = []
    job: subprocess.Popen[bytes] | None = None

    def forward(number: int, _: object) -> None:
        if job is None:
            early.append(number)
        elif job.returncode is None:
            passed.append(number)
            job.send_signal(number)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGTERM:
            threading.Thread(target=hurry, args=(store,)).start()

    for number in JOB_SIGNALS:
        signal.signal(number, forward)
    processes.adopt_orphans()  # The mount knows the job's processes by their descent from this one.
    with leading as report:
        try:
            # Trackers log a job's environment. The job's own ckptfs commands borrow the key from the mount.
            env = {name: value for name, value in os.environ.items() if name != VARIABLES["key"]}
            job = subprocess.Popen(command, close_fds=False, env=env)
        except OSError as error:
            tell(f"{command[0]} cannot be run: {error.strerror}.")
            return 127 if isinstance(error, FileNotFoundError) else 126
        for each in early:
            job.send_signal(each)
        code = _wait_and_reap(job)
        report(not (code or early or passed), code)
    return code if code >= 0 else 128 - code


def _wait_and_reap(job: subprocess.Popen[bytes]) -> int:
    """Wait for the command, and meanwhile reap the orphans that this process has adopted."""
    with suppress(ChildProcessError):  # A signal handler has reaped the command.
        while job.returncode is None:
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            if ended is None or ended.si_pid == job.pid:
                break
            os.waitpid(ended.si_pid, 0)
    return job.wait()
