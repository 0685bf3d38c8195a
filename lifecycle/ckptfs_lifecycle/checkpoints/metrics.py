"""Choose, among the numbers that a run's checkpoints record, the one to show. These functions are pure."""

from collections.abc import Iterable, Mapping

from ckptfs.config.retention import Policy
from ckptfs_lifecycle.checkpoints.policy import policy_for
from ckptfs_lifecycle.layouts import names

_LOSS = names.words("loss")
_MAX_NAME = 100
_HELD_OUT = names.words("eval|val|valid|validation|dev|test")
_BOOKKEEPING = names.words(
    "epoch|step|steps|lr|learning_rate|norm|runtime|second|time|flos|tokens|scale|best|bs|batch|seed"
)


def ranked(metrics: Iterable[str], run: str, policies: Iterable[Policy]) -> list[str]:
    """Sort names by how well they tell how a run is doing, and leave out those that do not.

    The metric of the run's policy is first. Then come a held-out loss, any loss, and other scores.
    """
    policy = policy_for(run, policies)
    asked = policy and policy.metric
    telling = {
        name for name in metrics if name == asked or not (_BOOKKEEPING.search(name) or name[_MAX_NAME:])
    }
    return sorted(
        telling,
        key=lambda name: (
            name != asked,
            not _LOSS.search(name),
            not _HELD_OUT.search(name),
            not names.METRIC_WORDS.search(name),
            len(name),
            name,
        ),
    )


def main_metric(recorded: Iterable[Mapping[str, float]], run: str, policies: Iterable[Policy]) -> str | None:
    """Return the one metric to show for all of a run's checkpoints, if they record any."""
    return next(iter(ranked((name for metrics in recorded for name in metrics), run, policies)), None)


def format_metric(name: str | None, metrics: Mapping[str, float]) -> str | None:
    return f"{name} {metrics[name]:.4g}" if name in metrics and name else None
