"""The pruning and garbage collection that a mount does on a schedule."""

import logging
import threading

from ckptfs.catalog.state import MAINTENANCE_ERROR
from ckptfs.errors import Cancelled, CkptfsError, Held
from ckptfs.model import show
from ckptfs.store import plain
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import require_current_policy
from ckptfs.text.units import format_size
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention import pruner
from ckptfs_lifecycle.retention.gc import collector, forecast

log = logging.getLogger(__name__)
_DONE = {"delete": "Pruned", "thin": "Thinned", "round": "Rounded"}


def maintain(
    store: Store, publisher: Publisher, *, prune: bool, cancel: threading.Event | None = None
) -> None:
    """Apply the policies, then collect garbage.

    Errors are logged, and kept in MAINTENANCE_ERROR for `status` until a later round succeeds.
    """
    problems: list[str] = []
    try:
        if prune and store.settings.retention:
            problems += _prune(store, publisher, cancel)
        if forecast.is_worthwhile(store):
            found = collector.collect(store, publisher, cancel)
            problems += found.problems
            if found.expired or found.rewritten_bytes:
                sizes = map(format_size, (found.deleted_bytes, found.rewritten_bytes))
                log.info("gc deleted %s and rewrote %s.", *sizes)
    except Cancelled:
        return
    except Held:
        raise
    except CkptfsError as error:
        problems.append(str(error))
    if (message := " ".join(problems) or None) != store.catalog.get(MAINTENANCE_ERROR):
        store.catalog.set(MAINTENANCE_ERROR, message)
        for problem in problems:
            log.warning("%s", problem)


def _prune(store: Store, publisher: Publisher, cancel: threading.Event | None) -> list[str]:
    require_current_policy(store)
    pruned = pruner.prune(store, b"", store.settings.retention, publisher=lambda: publisher, cancel=cancel)
    if pruned.changed:
        plain.ask(store, plain.Request.TIDY, log.warning)
    for decision in pruned.decisions:
        if decision.action != "keep":
            log.info("%s %s.", _DONE[decision.action], show(decision.generation.path))
    for unsure in pruned.unsure:
        log.info("%s `ckptfs prune --dry-run` says how to settle that.", unsure)
    return [str(problem) for problem in pruned.problems]
