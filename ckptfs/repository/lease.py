"""The lease, which allows only one writer for each remote.

A writer claims the next epoch by creating `epochs/N`, which only one can do, and then rewrites that object as
a heartbeat. The writer is fenced, and must stop writing, once a later epoch exists. Clocks only decide how
long a newcomer waits; safety depends on the epochs alone.
"""

import math
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import NamedTuple

from ckptfs.errors import CkptfsError, Fenced, Held
from ckptfs.linux.supervisor import Supervisor
from ckptfs.progress import Notify
from ckptfs.remote import AlreadyExists, NotFound
from ckptfs.repository import schema
from ckptfs.repository.repository import Repository


class Holder(NamedTuple):
    epoch: int
    store: str
    host: str
    renewed_at: float
    seconds: float
    released: bool

    def held_by(self, url: str) -> str:
        seen = max(0, round(time.time() - self.renewed_at))
        return f"{url} is being written by {self.host} (last seen {seen} s ago)."


def current_holder(repository: Repository, after: int = 0) -> Holder | None:
    """Return whoever has the newest epoch, if it is later than `after`."""
    if not (claims := repository.epochs(after)):
        return None
    epoch = max(claims)
    try:
        body = repository.read_epoch(epoch, schema.Lease)
        times = body.renewed_at, body.seconds
        if not (all(map(math.isfinite, times)) and times[1] > 0):
            raise ValueError(times)
        return Holder(epoch, body.store, body.host, *times, body.released)
    except (NotFound, ValueError):
        return Holder(epoch, "", "an unknown host", claims[epoch].modified, 30, False)


class Lease:
    def __init__(self, repository: Repository, store: str, epoch: int, seconds: float) -> None:
        self.repository, self.store, self.epoch, self.seconds = repository, store, epoch, seconds
        self._fresh_until = 0.0
        self._turn, self._is_released = threading.Lock(), False

    def _write(self, *, released: bool = False, exclusive: bool = False) -> None:
        body = schema.Lease(
            format=schema.EPOCH_FORMAT,
            store=self.store,
            host=socket.gethostname(),
            nonce=uuid.uuid4().hex,
            renewed_at=time.time(),
            seconds=self.seconds,
            released=released,
        )
        self.repository.write_epoch(self.epoch, body, exclusive=exclusive)

    def check(self) -> None:
        started = monotonic()
        if holder := current_holder(self.repository, self.epoch):
            raise Fenced(
                f"{self.repository.url} was taken over by {holder.host}, "
                "so this store may no longer write to it. "
                "Unmount; the next mount sets aside what was not published."
            )
        self._fresh_until = 2 * monotonic() - started

    def renew(self) -> None:
        self.check()
        with self._turn:  # A renewal that arrived after the release would undo it.
            if not self._is_released:
                self._write()

    def release(self) -> None:
        if monotonic() > self._fresh_until:  # Else the last check is no older than a check takes.
            self.check()
        with self._turn:
            self._write(released=True)
            self._is_released = True


@contextmanager
def renewed(lease: Lease) -> Iterator[None]:
    """Renew a lease in the background. A writer that is fenced meanwhile finds out at its next commit."""

    def renew() -> float:
        with suppress(CkptfsError):
            lease.renew()
        return lease.seconds / 3

    loop = Supervisor("lease")
    loop.repeat(renew, delay=lease.seconds / 3)
    try:
        yield
    finally:
        loop.stop()


def claim(
    repository: Repository,
    store: str,
    seconds: float,
    *,
    takeover: bool = False,
    wait: Notify | None = None,
    watch: Notify | None = None,
) -> Lease:
    """Become the writer, or raise Held.

    `wait` and `watch` are two ways to get past a lease that was not released. Each is a function that is
    given a message about the delay. With `wait`, this waits for as long as the lease says that it has left.
    With `watch`, it trusts no other machine's clock, and takes the lease only after seeing it go unrenewed
    for its whole length.
    """
    holder = current_holder(repository)
    if holder and not (takeover or holder.released or holder.store == store):
        if watch:
            advice = "Its lease is being renewed, so run this command there."
            _wait_out(repository, holder, holder.seconds, watch, advice)
        elif wait:
            left = min(holder.seconds, holder.renewed_at + holder.seconds - time.time())
            advice = "Stop that mount, add --read-only, or pass --takeover if the node is gone."
            _wait_out(repository, holder, left, wait, advice)
        else:
            raise Held(
                f"{holder.held_by(repository.url)} Run this command there, or pass --take-expired "
                "to go ahead if its lease has run out. --takeover would fence it even if it is alive."
            )
    lease = Lease(repository, store, holder.epoch + 1 if holder else 1, seconds)
    try:
        lease._write(exclusive=True)
        lease.check()
    except (AlreadyExists, Fenced):
        raise Held(
            f"Another writer has just claimed {repository.url}. Stop it, or add --read-only."
        ) from None
    return lease


def _wait_out(repository: Repository, holder: Holder, left: float, tell: Notify, advice: str) -> None:
    if left > 0:
        repository.stop_looking_ahead()
        tell(f"{holder.held_by(repository.url)} Waiting up to {left:.0f} s for its lease to run out.")
    while left > 0:
        time.sleep(pause := min(left, 1))
        left -= pause  # Time in requests does not count: an outage may be holding up the writer's too.
        now = current_holder(repository) or holder
        if now.released and now.epoch == holder.epoch:
            return
        if now != holder:
            raise Held(f"{now.held_by(repository.url)} {advice}")
