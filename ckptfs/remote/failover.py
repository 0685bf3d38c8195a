"""Reads from whichever of several remotes answers first after an outage."""

import time
from collections.abc import Iterator, Sequence

from ckptfs.errors import CkptfsError, Damaged, Unreachable
from ckptfs.remote.base import Body, NoSuchRoot, ObjectInfo, Remote


class FailoverRemote:
    """Tries a read on each remote in turn until one is back. It is a reader's last resort."""

    def __init__(self, remotes: Sequence[Remote], retry_timeout: float) -> None:
        self._remotes, self._retry_timeout = remotes, retry_timeout
        self.url, self._first = remotes[0].url, remotes[0]

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        deadline = time.monotonic() + self._retry_timeout
        while True:
            errors: list[CkptfsError] = []
            for remote in self._remotes:
                try:
                    return remote.get(key, offset, length)
                except CkptfsError as error:
                    errors.append(error)
            transient = any(isinstance(e, Unreachable) and not isinstance(e, NoSuchRoot) for e in errors)
            if not transient or time.monotonic() >= deadline:
                raise min(errors, key=lambda error: isinstance(error, Damaged))

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        self._first.put(key, data, exclusive=exclusive)

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        return self._first.list(prefix, start_after)

    def delete(self, key: str) -> None:
        self._first.delete(key)
