"""What commands tell a live mount about jobs, through a socket in the store.

Only the mount can judge its writers, since a command may run in another pid namespace. Each message is one
byte, and is answered once the catalog has the endings that are known by then. If the mount does not answer,
the command goes on without it.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from ckptfs.linux.sockets import short_address
from ckptfs.store.store import Store

SOCKET = "jobs.socket"
SETTLE, RUN, SUCCEEDED, FAILED = b"?", b"r", b"0", b"1"
WAIT_SECONDS = 5.0


def address(store: Path) -> AbstractContextManager[str]:
    return short_address(store / SOCKET)


@contextmanager
def _connected(store: Store) -> Iterator[Callable[[bytes], None]]:
    with socket.socket(socket.AF_UNIX) as mount:
        mount.settimeout(WAIT_SECONDS)
        with suppress(OSError), address(store.path) as name:
            mount.connect(name)

        def say(message: bytes) -> None:
            with suppress(OSError):
                mount.send(message, socket.MSG_NOSIGNAL)
                mount.recv(1)

        yield say


def await_endings(store: Store) -> None:
    """Wait until this node's mount, if any, has recorded the jobs that are over and those that are idle.

    Do not call it in a write transaction, which the mount would be waiting for.
    """
    with _connected(store) as say:
        say(SETTLE)


@contextmanager
def leading_a_job(store: Store) -> Iterator[Callable[[bool], None]]:
    """Make this process's descendants one job, and yield a function that says whether it succeeded.

    If the function is never called, as when this process is killed, the job has failed.
    """
    with _connected(store) as say:
        say(RUN)
        yield lambda succeeded: say(SUCCEEDED if succeeded else FAILED)
