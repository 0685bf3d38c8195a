"""Starting a mount's processes, and the setup that they all share."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import TracebackType
from typing import Any

from ckptfs.config import key_source
from ckptfs.errors import CkptfsError
from ckptfs.linux.calls import memory_file
from ckptfs.remote.rotation import expect_rotation
from ckptfs.store.store import MOUNTED_CONFIG, Store
from ckptfs.text.escaping import escaped
from ckptfs_lifecycle.service.logs import start_log

log = logging.getLogger(__name__)
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
RELEASE = b"r"
"""Sent to the mover when everything is durable and the mount is over."""
_LOG_BYTES = 16 << 20


def command(role: str, store: Store, **arguments: object) -> list[str]:
    """Return a process's command line. `-P` keeps the user's working directory off the import path."""
    flags = {name: value for name, value in store.flags.items() if name not in key_source.NAMES}
    details = json.dumps({"store": str(store.path), "flags": flags, "key": key_fds(store), **arguments})
    return [sys.executable, "-P", "-m", f"ckptfs_lifecycle.service.{role}", details]


def key_fds(store: Store) -> list[int]:
    """Return the descriptor from which a mount's process reads the volume's key. A plain volume has none."""
    key = store.keyring.volume_key()
    return [_in_memory(key.secret)] if key else []


@cache
def _in_memory(secret: bytes) -> int:
    os.write(fd := memory_file("ckptfs-key"), secret)
    return fd


def _take_key(fds: list[int]) -> bytes | None:
    for fd in fds:
        secret = os.pread(fd, 1024, 0)
        os.close(fd)
        return secret
    return None


def spawn(role: str, store: Store, fds: Sequence[int], **arguments: object) -> subprocess.Popen[bytes]:
    """Start a child of the relay. Its standard input ends when the relay does.

    It begins with the job's signals blocked, since it can ignore them only once its imports are done.
    """
    fds, words = [*fds, *key_fds(store)], command(role, store, **arguments)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        return subprocess.Popen(words, pass_fds=fds, stdin=subprocess.PIPE, cwd="/")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def start(role: str) -> tuple[Store, dict[str, Any]]:
    """Set up this process, and return its store and its arguments.

    It ignores the job's signals: a scheduler signals every process of a job, and the mount must outlast it.
    """
    for number in (*JOB_SIGNALS, signal.SIGIO):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    os.umask(0o077)
    expect_rotation()
    arguments = json.loads(sys.argv[1])
    path = Path(arguments["store"])
    sys.excepthook = partial(_report, sys.excepthook)
    store = Store(path, arguments["flags"], config=path / MOUNTED_CONFIG)
    store.keyring.inherit(_take_key(arguments.get("key", [])))
    if store.catalog.shared:
        store.catalog.nodes.act_as_member(role != "relay")
    start_log(role, store.settings.log_format)
    threading.excepthook = _end_process
    return store, arguments


def _report(
    otherwise: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    """Say in one sentence why this process ends, if it is a known fault such as a failing disk."""
    if isinstance(error, CkptfsError):
        print(escaped(str(error)), file=sys.stderr)
    else:
        otherwise(kind, error, trace)


def _end_process(death: threading.ExceptHookArgs) -> None:
    """End the process when one of its threads dies, so that it does not live on with a job undone."""
    log.critical("A thread died, so this process ends.", exc_info=death.exc_value)
    os._exit(1)


def open_log(store: Store) -> int:
    if store.log_path.exists() and store.log_path.stat().st_size > _LOG_BYTES:
        store.log_path.replace(store.log_path.with_suffix(".log.1"))
    return os.open(store.log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
