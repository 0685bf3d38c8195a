"""What `status` says."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptfs.loading import last_snapshot
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints.reports import list_checkpoints
from ckptfs_lifecycle.publishing.open_files import still_open
from ckptfs_lifecycle.replicating import lags
from ckptfs_lifecycle.syncing import backlog


def hot_bytes(store: Store) -> int:
    total = 0
    for entry in os.scandir(store.hot_dir):
        with suppress(FileNotFoundError):
            total += entry.stat().st_blocks * 512
    return total


def status(store: Store) -> dict[str, Any]:
    """The JSON of `status`."""
    catalog = store.catalog
    mount = catalog.get("mount") if store.is_mounted else None
    remotes = [spec.url for spec in store.remote_specs()]
    snapshot = last_snapshot(catalog)
    return {
        "store": str(store.path),
        "volume": catalog.get("volume"),
        "mount": mount and mount["directory"],
        "pid": mount and mount["pid"],
        "read_only": bool(mount and mount["read_only"]),
        "passthrough": bool(mount and not mount["no_passthrough"]),
        "why_no_passthrough": mount and mount["no_passthrough"],
        "remotes": remotes,
        "survives_node": not all(Path(url).is_relative_to(store.path) for url in remotes),
        "replicas": lags(store),
        "snapshot_time": snapshot and snapshot.time,
        "backlog": backlog(store),
        "writing": [os.fsdecode(path) for path in still_open(store)] if mount else [],
        "hot": hot_bytes(store),
        "checkpoints": dict(Counter(checkpoint.state for checkpoint in list_checkpoints(store))),
        "savings": catalog.chunks.savings()._asdict(),
        "full": catalog.get("full"),
        "maintenance_error": catalog.get("maintenance_error"),
        "fenced": catalog.get("fenced"),
        "error": catalog.get("error"),
    }
