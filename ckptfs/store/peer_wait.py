"""Waiting for what only another node of the cluster has."""

import time
from collections.abc import Callable

from ckptfs.catalog.db import retrying
from ckptfs.errors import TimedOut
from ckptfs.model import Inode, Version
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration


def await_upload(store: Store, version: Version) -> None:
    """Have a version's node upload it first. Return once it is stored, lost or gone."""
    if version.elsewhere:
        versions = store.catalog.versions
        retrying(lambda: versions.want(version.id))
        _wait(store, version.node, lambda: bool((now := versions.find(version.id)) and now.elsewhere))


def await_closing(store: Store, inode: Inode) -> None:
    """Return once the node that has closed a file has made a version of it."""

    def is_closing() -> bool:
        now = store.catalog.tree.inode(inode.id)
        return bool(now and now.closing_size is not None and now.closed_at == inode.closed_at)

    _wait(store, inode.elsewhere, is_closing)


def _wait(store: Store, node: int | None, pending: Callable[[], bool]) -> None:
    started, timeout = time.monotonic(), store.settings.read_timeout
    while retrying(pending):
        waited = time.monotonic() - started
        if waited > timeout:
            raise TimedOut(
                f"A file is only on {store.catalog.nodes.host(node)} after {format_duration(timeout)}. "
                "See `ckptfs status` there, or raise read_timeout."
            )
        time.sleep(min(0.25, 0.003 + waited / 10))
