"""The outcome of a store's last drill."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptfs.catalog.state import DRILL
from ckptfs.store.store import Store


class Drill(NamedTuple):
    at: float
    passed: bool
    """Whether the checkpoint was restored, verified and loaded, however long that took."""
    seconds: float
    details: dict[str, Any]


def record_drill(
    store: Store, *, passed: bool, seconds: float, details: Mapping[str, object] | None = None
) -> None:
    """Record a drill. `status` compares `seconds` with the RTO. `details` is any JSON."""
    store.catalog.set(DRILL, Drill(time.time(), passed, seconds, dict(details or {})))


def last_drill(store: Store) -> Drill | None:
    row = store.catalog.get(DRILL)
    return Drill(*row) if row else None
