"""When the mounts and jobs of a store started, and how the jobs ended. Times are seconds since the epoch."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ckptfs.catalog.event_log import EventLog
from ckptfs.catalog.locks import Lock
from ckptfs.linux.locks import is_locked
from ckptfs.store.store import Store

MAX_STARTS = 500


_ONE_START_SECONDS = 60
"""In a cluster, starts this close together are those of one job on its nodes."""


class Start(NamedTuple):
    at: float
    kind: str
    """`mount`, or `job` for the command of `ckptfs run`."""
    ended_at: float | None = None
    """Of a job. None while it runs, and if `ckptfs run` itself was killed."""
    code: int | None = None


def _starts(store: Store) -> EventLog:
    return EventLog(store.catalog, "start", MAX_STARTS)


def starts(store: Store, kind: str | None = None) -> list[Start]:
    """Return when mounts and jobs started, oldest first. `ckptfs run` is a job, and may be a mount too."""
    found: list[Start] = []
    latest: dict[str, float] = {}
    for start in map(Start._make, _starts(store).last()):
        on_another_node = store.catalog.shared and start.at - latest.get(start.kind, 0) < _ONE_START_SECONDS
        latest[start.kind] = start.at
        if kind in (None, start.kind) and not on_another_node:
            found.append(start)
    return found


def live_jobs(store: Store) -> list[Start]:
    """Return the jobs of `ckptfs run` that are running on this node, oldest first. Each holds a lock."""
    numbers = (int(lock.stem[4:]) for lock in store.path.glob("job-*.lock") if is_locked(lock))
    return sorted(Start(*row) for row in map(_starts(store).get, numbers) if row and row[2] is None)


def record_job(store: Store, job: Callable[[], int]) -> int:
    """Run a job, and return its exit code."""
    number = record_start(store, "job")
    lock = Lock.JOB.path_in(store.path, str(number))
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(store.lock(Lock.JOB, part=str(number)))
        stack.callback(lock.unlink, missing_ok=True)
        record_end(store, number, code := job())
    return code


def record_start(store: Store, kind: str) -> int:
    """Record that a mount or a job starts now, and return a number for `record_end`."""
    for lock in store.path.glob("job-*.lock") if kind == "mount" else ():
        lock.unlink(missing_ok=True)  # Its job had another mount, which is over.
    with suppress(OSError), store.catalog.write() as tx:
        _starts(store).put(number := tx.next_id(), Start(time.time(), kind))
        _starts(store).trim()
        return number
    return 0


def record_end(store: Store, number: int, code: int) -> None:
    with suppress(OSError), store.catalog.write():
        if row := _starts(store).get(number):
            _starts(store).put(number, Start(*row)._replace(ended_at=time.time(), code=code))
