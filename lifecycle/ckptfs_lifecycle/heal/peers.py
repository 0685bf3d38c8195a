"""Finding out, before healing, which nodes are alive and what they hold."""

import time

from ckptfs.catalog.db import retrying
from ckptfs.catalog.state import ERROR
from ckptfs.progress import Notify
from ckptfs.store.store import Store
from ckptfs.text.units import format_size

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 3.0


def await_heartbeats(store: Store, tell: Notify) -> None:
    """Return once every other node has been heard from, or declared dead."""
    nodes = store.catalog.nodes
    started, told = nodes.now(), False
    while silent := [node for node in retrying(nodes.others) if node.seen_at < started]:
        retrying(nodes.check)
        if not told and silent[0].silent > _QUIET_SECONDS:
            tell(f"{silent[0].host} is silent. Waiting for it to answer, or for its lease to run out.")
            told = True
        time.sleep(_POLL_SECONDS)


def await_uploads(store: Store, tell: Notify, *, of_ended_jobs: bool) -> None:
    """Wait for what the other nodes hold now, since only a checkpoint that can be read can be judged.

    A node that cannot upload is not waited for, and none for longer than `drain_timeout`.
    """
    catalog, started, told = store.catalog, time.monotonic(), False
    horizon = retrying(catalog.tick)

    def left() -> int:
        with catalog.read() as tx:
            marks = {node.id: node.since for node in catalog.nodes.others()}
            return sum(
                size
                for node, size in catalog.nodes.backlogs(horizon, of_ended_jobs=of_ended_jobs).items()
                if node in marks and not tx.get(ERROR, node=node)
            )

    while (size := retrying(left)) and (waited := time.monotonic() - started) < store.settings.drain_timeout:
        if not told and waited > _QUIET_SECONDS:
            tell(f"Waiting for other nodes to upload {format_size(size)}.")
            told = True
        time.sleep(_POLL_SECONDS)
