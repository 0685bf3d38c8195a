"""Find the checkpoint that is best by a metric, for `latest --best`."""

import math

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import show
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking, reports
from ckptfs_lifecycle.checkpoints.losses import is_lost

_METRICS_NAMED = 20


def best(
    store: Store, run: bytes, metric: str, mode: str | None, tell: Notify, *, archived: bool = False
) -> reports.Checkpoint:
    """Return the good checkpoint with the `min` or `max` value. Of equals, the newer wins.

    An archived one is not in a mount, so it counts only if that is asked for.
    """
    if mode not in ("min", "max"):
        raise UsageError(f"To know which {metric} is best, give a mode of min or max.")
    every = reports.generations_under(store, run)
    at_path = {
        g.path: g for g in sorted(every, key=ranking.by_time) if g.is_archived and not g.info.rolled_back
    }
    at_path |= {g.path: g for g in every if g.visible}  # So that the path that is printed leads to it.
    good = [g for g in at_path.values() if ranking.is_good(store.catalog, g, every) and not is_lost(store, g)]
    scored = [g for g in good if math.isfinite(g.info.metrics.get(metric, math.nan))]
    if not good:
        raise CkptfsError(f"There is no good checkpoint in {show(run)}. `ckptfs ls` says why.")
    if not scored:
        known = ", ".join(sorted({name for g in good for name in g.info.metrics})[:_METRICS_NAMED])
        advice = f"Choose one of {known}." if known else "They record no metrics."
        raise UsageError(f"No good checkpoint in {show(run)} has a value for {metric}. {advice}")

    def score(g: Generation) -> tuple[float, tuple[int, int, int]]:
        return g.info.metrics[metric] * (1 if mode == "max" else -1), ranking.by_time(g)

    first = max(scored, key=score)
    if first.visible or archived:
        return reports.describe(store, first)
    hint = f"The best by {metric}, {show(first.path)}, is archived. With --archived it counts too."
    if not (shown := [g for g in scored if g.visible]):
        raise CkptfsError(hint)
    tell(hint)
    return reports.describe(store, max(shown, key=score))
