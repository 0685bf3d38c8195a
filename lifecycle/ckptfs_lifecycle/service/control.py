"""Starting and stopping a mount."""

import errno
import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ckptfs.catalog.load import loader
from ckptfs.catalog.locks import Lock, is_held
from ckptfs.catalog.state import DRAIN_TIMEOUT, EPOCH, MOUNT, REMOTES, WROTE
from ckptfs.config.key_source import environment_without_key
from ckptfs.errors import CkptfsError, Held, TimedOut, Unreachable, UsageError
from ckptfs.linux import mounttable
from ckptfs.linux.locks import when_unlocked
from ckptfs.mount.relay import device
from ckptfs.progress import Notify, Progress
from ckptfs.remote import RemoteSpec
from ckptfs.store.deadlines import WhileMoving, for_drain, how_to_finish
from ckptfs.store.membership import Membership
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import job_history
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.publish.publisher import open_accel
from ckptfs_lifecycle.publish.sync import Synced
from ckptfs_lifecycle.replication.promotion import IsReplica
from ckptfs_lifecycle.service import notices, process
from ckptfs_lifecycle.service.config import accept_config
from ckptfs_lifecycle.service.resident import READY
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.node import node_of
from ckptfs_lifecycle.session.writer import Writer, exclusive_use, warn_of_inner_remotes, writer
from ckptfs_lifecycle.session.writer_session import WriterSession

_EXIT_SECONDS = 30
"""What a mount's processes may need to end, once they have drained."""


def is_live(directory: Path) -> bool:
    """Say whether a running ckptfs serves this directory."""
    found = mounttable.ckptfs_at(directory)
    if found is None:
        return False
    if is_held(Path(found.source), Lock.MOUNT):
        return True
    try:
        os.statvfs(directory)
    except OSError as error:
        return error.errno not in (errno.ENOTCONN, errno.ECONNABORTED)
    return True


class InUse(UsageError):
    """The store serves a directory already."""


def check_apart(directory: Path, store: Path) -> None:
    if store.is_relative_to(directory) or directory.is_relative_to(store):
        raise UsageError(f"The store {store} and the mount point {directory} overlap. Keep them apart.")


def check_outside(directory: Path, remotes: Iterable[RemoteSpec]) -> None:
    for spec in remotes:
        if Path(spec.url).is_relative_to(directory):
            raise UsageError(f"The remote {spec.url} is inside the mount point. Keep them apart.")


def check_directory(directory: Path, store: Path) -> None:
    """Refuse a mount point that is unfit for this store. Another command may be mounting it meanwhile."""
    check_apart(directory, store)
    try:
        if not mounttable.ckptfs_at(directory):
            device.check_empty(directory)
    except UsageError:
        if not mounttable.ckptfs_at(directory):
            raise
    if (there := mounttable.ckptfs_at(directory)) and there.source != str(store) and is_live(directory):
        raise _already_mounted(directory)


def _already_mounted(directory: Path) -> UsageError:
    return UsageError(f"{directory} is already mounted. Unmount it first, or choose another directory.")


def _clear_dead_mount(directory: Path, tell: Notify) -> None:
    device.unmount(directory, lazy=True)
    tell(f"Cleared the dead mount that a crash left on {directory}.")


def prepare_directory(directory: Path, store: Path, tell: Notify) -> None:
    device.check_fuse()
    if is_live(directory):
        raise _already_mounted(directory)
    if mounttable.ckptfs_at(directory):
        _clear_dead_mount(directory, tell)
    check_directory(directory, store)
    device.make_directory(directory)


def _attach(store: Store, session: WriterSession, tell: Notify) -> None:
    """Attach a mount's store to its remote. In an outage, go on with the snapshot that the store has."""
    settings, catalog = store.settings, store.catalog
    catalog.set(EPOCH, None)
    try:
        if not settings.read_only:
            try:
                return session.claim(tell, create=not settings.must_exist, wait=True)
            except IsReplica as error:
                if catalog.shared or not settings.fuse:
                    raise
                tell(f"{error} Mounting it read-only.")
                store.flags["read_only"] = True
                store.settings = settings = replace(settings, read_only=True)
        attach.catch_up(store, attach.open_volume(store, tell), tell)
        attach.remember_remotes(store)
    except Unreachable as error:
        first, *replicas = (spec.url for spec in store.remote_specs())
        if loader.last_snapshot(catalog) is None or first != catalog.get(REMOTES)[0]:
            if replicas and not settings.read_only:
                raise Unreachable(
                    f"{error} To read a replica add --read-only; "
                    "to write to one, name it first and add --takeover."
                ) from None
            raise
        attach.remember_remotes(store)
        tell(f"{error} Mounting what this store has; saves will be uploaded when the remote is back.")
        catalog.set(WROTE, catalog.get(WROTE) or not settings.read_only)
        session.resume()  # The outage may have begun after the epoch was recorded.


def mount(store: Store, directory: Path, tell: Notify, *, owned: bool = False) -> None:
    """Mount the store, and return when the mount is ready. In the foreground, become the relay instead.

    An `owned` mount outlasts SIGTERM for as long as this process lives, because this process will unmount it.
    Without FUSE, a watcher takes the place of the mount.
    """
    check_outside(directory, store.remote_specs())
    if store.settings.whole_only and not store.settings.read_only:
        raise UsageError(
            "--whole-only would hide a job's own saves from it. Add --read-only, or leave it out."
        )
    warn_of_inner_remotes(store, tell)
    if store.settings.accel == "cuda":
        open_accel(store)
    with exclusive_use(store, tell) as lock:
        if lock is None:
            where = store.catalog.get(MOUNT)["directory"]
            raise InUse(f"The store {store.path} is in use by the mount on {where}. Pass another --store.")
        store.catalog.set(DRAIN_TIMEOUT, None)
        node = node_of(store)
        with node.attached(tell, lambda: _attach(store, node.session, tell), staying=True):
            for notice in notices.about_settings(store):
                tell(notice)
            if store.settings.fuse:  # A plain directory may have more to judge, so that comes later.
                heal(store, tell, starting=True)
        store.settings = accept_config(store)
        job_history.record_start(store, "mount")
        foreground = store.settings.foreground and not owned
        details = {"directory": str(directory), "lock": lock, "owner": os.getpid() if owned else None}
        command = process.command(
            "daemon" if store.settings.fuse else "watcher", store, foreground=foreground, **details
        )
        fds = [lock, *process.key_fds(store)]
        if foreground:
            for fd in fds:
                os.set_inheritable(fd, True)
            os.execve(command[0], command, environment_without_key())
        log = process.open_log(store)
        daemon = subprocess.Popen(
            command,
            pass_fds=fds,
            env=environment_without_key(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            text=True,
        )
        os.close(log)
        assert daemon.stdout is not None
        with daemon.stdout:
            answer = daemon.stdout.readline().strip()
        if answer != READY:
            failure = UsageError if daemon.wait() == UsageError.exit_code else CkptfsError
            raise failure(answer or f"The mount did not start. See {store.log_path}.")
        daemon.returncode = 0  # It is meant to outlive this process, which Popen would otherwise warn about.


def explicit_drain_timeout(store: Store, timeout: float | None = None) -> float | None:
    """Return the `drain_timeout` for `detach`: the time limit that the user gave, or None."""
    deadline = for_drain(store, timeout)
    return None if isinstance(deadline, WhileMoving) else deadline.seconds


def detach(store: Store, directory: Path, drain_timeout: float | None, *, force: bool = False) -> None:
    """Unmount, give the mover `drain_timeout` seconds for what is left, and wait for the processes to end.

    With None, the mount's own `drain_timeout` applies.
    With `force`, a busy mount leaves the directory too, and ends by itself when its last file is closed.
    """
    store.catalog.set(DRAIN_TIMEOUT, drain_timeout)
    try:
        device.unmount(directory)
    except CkptfsError:
        store.catalog.set(DRAIN_TIMEOUT, None)
        if not force:
            raise
        device.unmount(directory, lazy=True)
        return
    await_end(
        store,
        drain_timeout,
        f"{directory} is unmounted here, but is still in use in another mount namespace.",
    )


def await_end(store: Store, drain_timeout: float | None, otherwise: str) -> None:
    """Wait until the store's processes have drained and ended."""
    deadline = for_drain(store, drain_timeout)
    deadline.seconds += _EXIT_SECONDS
    ended = when_unlocked(Lock.MOUNT.path_in(store.path))
    while not ended.wait(deadline.next_check()):
        if deadline.passed():
            raise TimedOut(otherwise)


@contextmanager
def ending_without_catalog(store: Path, directory: Path) -> Iterator[None]:
    """Unmount even if the block finds a private catalog gone. No other will ever serve that mount."""
    try:
        yield
    except (Unreachable, Held):
        known, there = Membership.read(store), mounttable.ckptfs_at(directory)
        if known and known.database and there and there.source == str(store):
            device.unmount(directory, lazy=True)
            when_unlocked(Lock.MOUNT.path_in(store)).wait(3 * _EXIT_SECONDS)
        raise


def unmount(
    store: Store, directory: Path, timeout: float | None, tell: Notify, progress: Progress | None = None
) -> Synced:
    """Sync, then unmount. If the sync times out the mount stays. After any other failure it ends."""
    if not store.is_mounted:
        _clear_dead_mount(directory, tell)
        if store.catalog.get(MOUNT).get("read_only"):
            return Synced([], [])
        with writer(store, tell) as own:
            return own.sync(for_drain(store, timeout), progress)
    if store.catalog.get(MOUNT)["read_only"]:
        detach(store, directory, 0)
        return Synced([], [])
    writing = Writer(store, None)
    try:
        writing.sync(for_drain(store, timeout), progress, own_runs=True)
    except TimedOut as error:
        raise TimedOut(f"{error} {directory} is still mounted.") from None
    except CkptfsError:
        detach(store, directory, 0)
        raise
    writing.replicate(tell)
    detach(store, directory, explicit_drain_timeout(store, timeout))
    if sync.backlog(store, own=True):
        raise TimedOut(f"Files written during the unmount are not yet durable. {how_to_finish(store)}")
    return sync.outcome(store, own_runs=True)
