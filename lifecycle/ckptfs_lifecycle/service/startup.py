"""Starting on a store one command at a time, so that commands that start together share one mount."""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.address import AUTO
from ckptfs.catalog.locks import Lock, is_held
from ckptfs.config.settings import load_settings
from ckptfs.linux import mounttable
from ckptfs.mount.relay import device
from ckptfs.progress import Notify
from ckptfs.store.store import check_place
from ckptfs_lifecycle.service import control, plain_job

_QUIET_SECONDS = 2.0
_NOTICE_SECONDS = 2.0
"""How long a relay is given to notice that it has been unmounted."""


@contextmanager
def turn(store: Path, directory: Path, flags: Mapping[str, object], tell: Notify) -> Iterator[None]:
    """Keep every other `mount` and `run` of this store waiting, and wait for a mount that starts or ends.

    The lock is on the store's directory, since a new store has no files yet. Whatever can be checked is
    checked before that directory is made, so that a mistake leaves nothing behind.
    """
    settings = load_settings(store / "config.toml", flags)
    check_place(store)
    if not settings.fuse:
        plain_job.check(store, directory, settings)
    if settings.catalog == AUTO:  # It writes to the remote before the store is opened.
        control.check_outside(directory, settings.remotes)
    if not store.exists():
        if settings.fuse:
            device.check_fuse()
            control.check_directory(directory, store)
        store.mkdir(0o700, parents=True, exist_ok=True)
    fd = os.open(store, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _lock_directory(fd, store, tell)
        _await_mounted_or_unused(store, directory, tell)
        yield
    finally:
        os.close(fd)


def _lock_directory(fd: int, store: Path, tell: Notify) -> None:
    deadline = time.monotonic() + _QUIET_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.02)
    tell(f"Waiting for another ckptfs command to start on {store}.")
    fcntl.flock(fd, fcntl.LOCK_EX)


def _await_mounted_or_unused(store: Path, directory: Path, tell: Notify) -> None:
    """Wait until the store is either mounted on a directory or unused."""

    started, told = time.monotonic(), False
    while is_held(store, Lock.OWNER):
        waited = time.monotonic() - started
        if (
            is_held(store, Lock.MOUNT)
            and not is_held(store, Lock.ENDING)
            and (
                mounttable.ckptfs_at(directory)
                or plain_job.is_served(store, directory)
                or waited > _NOTICE_SECONDS
            )
        ):
            return
        if not told and waited > _QUIET_SECONDS:
            tell(f"Waiting for another ckptfs command to finish with {store}.")
            told = True
        time.sleep(0.02)
