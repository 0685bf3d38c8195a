"""What fails `status --check`: a missed objective or a damaged checkpoint."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptfs.model import lineage, show
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.checkpoints.drill_history import Drill
from ckptfs_lifecycle.checkpoints.reports import Checkpoint
from ckptfs_lifecycle.monitor.objectives import Objectives
from ckptfs_lifecycle.monitor.runs import Run


class Problem(NamedTuple):
    kind: str
    """rpo, rto or damaged."""
    message: str
    run: str | None = None
    path: str | None = None


def damage(checkpoints: Iterable[Checkpoint]) -> Iterator[Problem]:
    for each in checkpoints:
        if each.state == "damaged":
            message = f"{show(each.path)} is damaged: {str(each.fault).rstrip('.')}. Run `ckptfs heal`."
            yield Problem("damaged", message, each.run, each.path)


def stuck_files(causes: Mapping[bytes, str], checkpoints: Iterable[Checkpoint]) -> Iterator[Problem]:
    """Report the files that cannot be uploaded, except those in a checkpoint that `damage` reports."""
    reported = {os.fsencode(each.path) for each in checkpoints if each.state == "damaged"}
    for path, cause in sorted(causes.items()):
        if reported.isdisjoint(lineage(path)):
            message = f"{show(path)} is not durable: {cause}. Check the disk; delete or rewrite the file."
            yield Problem("damaged", message, None, os.fsdecode(path))


def missed_by_runs(rpo: float | None, runs: Iterable[Run]) -> Iterator[Problem]:
    for run in runs:
        if rpo and run.at_risk > rpo:
            cause = f"{run.waiting} newer not yet durable" if run.waiting else "no newer good one was saved"
            point = f"Its newest durable checkpoint is {show(run.path)}" if run.path else None
            message = (
                f"RPO missed: {show(run.run)} has {format_duration(run.at_risk)} of work at risk, "
                f"and the objective is {format_duration(rpo)}. "
            )
            detail = f"{point} ({cause})." if point else "It has no good durable checkpoint."
            yield Problem("rpo", message + detail, run.run, run.path)


def missed_by_place(objectives: Objectives, outside: Sequence[Mapping[str, Any]]) -> Iterator[Problem]:
    """Report the misses of a primary that is inside the store. `outside` are the replicas that are not."""
    lags = [replica["lag"] for replica in outside if replica["lag"] is not None]
    for kind, seconds in objectives._asdict().items():
        if seconds and not lags:
            cause = "the remote is inside the store, and will not survive the node"
            advice = "No replica has a copy yet." if outside else "Mount with --remote."
            yield Problem(kind, f"{kind.upper()} missed: {cause}. {advice}")
    if objectives.rpo and lags and min(lags) > objectives.rpo:
        behind = format_duration(min(lags))
        yield Problem(
            "rpo", f"RPO missed: the primary is inside the store, and its replica is {behind} behind."
        )


def missed_by_drill(rto: float | None, drill: Drill | None) -> Iterator[Problem]:
    if rto and drill and not drill.passed:
        yield Problem(
            "rto", "RTO missed: the last drill failed. Repair the remote, and run `ckptfs drill` again."
        )
    elif rto and drill and drill.seconds > rto:
        took, allowed = format_duration(drill.seconds), format_duration(rto)
        yield Problem("rto", f"RTO missed: the last drill took {took}, and the objective is {allowed}.")
