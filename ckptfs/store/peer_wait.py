"""Waiting for a file that only another node of the cluster has."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from ckptfs.catalog.db import retrying
from ckptfs.catalog.events import Topic
from ckptfs.errors import NotUploaded, TimedOut
from ckptfs.model import Inode, Version
from ckptfs.store.deadlines import Deadline
from ckptfs.store.store import Store

P = ParamSpec("P")
T = TypeVar("T")
_POLL_SECONDS = 0.25


def await_upload(store: Store, version: Version) -> None:
    """Ask a version's node to upload it first, and wait until it is stored, lost or deleted."""
    if version.elsewhere:
        versions = store.catalog.versions
        retrying(lambda: versions.want(version.id))
        is_over = _timed(store, version.node, lambda: (now := versions.find(version.id)) and now.elsewhere)
        store.catalog.events.wait_for(Topic.UPLOADED, is_over, poll=_POLL_SECONDS)


def again_once_uploaded(work: Callable[Concatenate[Store, P], T]) -> Callable[Concatenate[Store, P], T]:
    """Have a function that raises NotUploaded start again after that upload. It then waits with no lock."""

    @wraps(work)
    def patient(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            try:
                return work(store, *args, **kwargs)
            except NotUploaded as error:
                for version in store.catalog.versions.among([error.version]):
                    await_upload(store, version)

    return patient


def await_closing(store: Store, inode: Inode) -> None:
    """Wait until the node that has closed a file has made a version of it.

    This polls, because it usually takes milliseconds, and an event would cost every save a round trip a file.
    """

    def is_closing() -> bool:
        now = store.catalog.tree.inode(inode.id)
        return bool(now and now.closing_size is not None and now.closed_at == inode.closed_at)

    started, is_over = time.monotonic(), _timed(store, inode.elsewhere, is_closing)
    while not is_over():
        time.sleep(min(_POLL_SECONDS, 0.003 + (time.monotonic() - started) / 10))


def _timed(store: Store, node: int | None, is_pending: Callable[[], object]) -> Callable[[], bool]:
    """Return a test of whether a wait for `node` is over, which raises TimedOut after `read_timeout`."""
    deadline = Deadline(store.settings.read_timeout)

    def is_over() -> bool:
        pending = retrying(is_pending)
        if pending and deadline.passed():
            raise TimedOut(
                f"A file is only on {store.catalog.nodes.host(node)} after {deadline}. "
                "See `ckptfs status` there, or raise read_timeout."
            )
        return not pending

    return is_over
