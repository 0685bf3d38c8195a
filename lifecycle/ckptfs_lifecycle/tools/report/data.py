"""Gather what the report shows, as plain values."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptfs.catalog.sizes import added_bytes
from ckptfs.errors import CkptfsError
from ckptfs.model import as_text, show
from ckptfs.repository.chunks import Savings
from ckptfs.repository.generation import Generation, State
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drill_history, history, job_history, past_saves, ranking, reports
from ckptfs_lifecycle.checkpoints.drill_history import Drill
from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.checkpoints.metrics import main_metric
from ckptfs_lifecycle.checkpoints.policy import policy_for
from ckptfs_lifecycle.monitor.objectives import Objectives, objectives_of
from ckptfs_lifecycle.retention import pruner
from ckptfs_lifecycle.tools.report.recovery import Curve, Miss, misses, recovery_point

GONE, ROLLED_BACK = "gone", "rolled back"


@dataclass
class Row:
    """One checkpoint, present or past."""

    path: str
    """Escaped for display."""
    step: int | None
    at: float
    size: int
    state: str
    """As in `ls`, or gone, or rolled back."""
    save: Save | None = None
    stored: int | None = None
    """What it added to the remote. None if it is not there."""
    action: str | None = None
    """What `prune` would do: keep, thin, round or delete. None without a policy."""
    kept_by: tuple[str, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Run:
    name: str
    rows: list[Row]
    curves: list[Curve]
    metric: str | None = None
    """The name of its main metric."""

    @property
    def worst_recovery_point(self) -> float | None:
        return max((age for curve in self.curves for _, age in curve), default=None)


@dataclass
class Report:
    top: str
    now: float
    remotes: list[str]
    survives_node: bool
    objectives: Objectives
    savings: Savings
    drill: Drill | None
    runs: list[Run] = field(default_factory=list)
    """The run that saved last comes first."""
    problems: list[str] = field(default_factory=list)

    def missed_in(self, run: Run) -> list[Miss]:
        return misses(run.curves, self.objectives.rpo) if self.objectives.rpo else []


def gather(store: Store, top: bytes) -> Report:
    """Collect the runs at or below `top`. This avoids the remote where it can, to work in an outage."""
    reports.list_checkpoints(store, top)  # This validates what has changed, and refuses a missing path.
    catalog, urls = store.catalog, [spec.url for spec in store.specs_in_use()]
    report = Report(
        show(top),
        time.time(),
        urls,
        not all(Path(url).is_relative_to(store.path) for url in urls),
        objectives_of(store.settings),
        catalog.chunks.savings(),
        drill_history.last_drill(store),
    )
    saves = history.saves(store, top)
    catalog.chunks.load_all()
    with catalog.read():
        generations, added = ranking.checkpoints(catalog.generations.under(top)), added_bytes(catalog)
        found = {g.id: _row(store, g, added) for g in generations}
    rows = defaultdict[str, list[Row]](list)
    # A save that was renamed is a deleted generation and a visible one, with the same files.
    present = {
        _identity(g): found[g.id] for g in sorted(generations, key=lambda g: (g.visible, g.is_archived))
    }
    for save in (*saves, *past_saves.of_other_stores(store, top)):
        past = Row(show(save.path), save.step, save.whole_at, save.size, GONE, metrics=save.metrics)
        row = present.setdefault(save.identity, past)
        row.save, row.at = save, save.whole_at
    for (run, _, _), row in present.items():
        rows[run].append(row)
    _apply_policies(store, generations, found, report.problems)
    live = job_history.live_jobs(store)
    starts = [
        each._replace(ended_at=report.now) if each in live else each for each in job_history.starts(store)
    ]
    waiting = {save.generation for save in saves if present[save.identity].state == "local"}
    curves = recovery_point(saves, waiting, starts, report.now)
    for run, members in rows.items():
        members.sort(key=lambda row: row.at)
        metric = main_metric((row.metrics for row in members), run, store.settings.retention)
        report.runs.append(Run(show(run), members, curves.get(run, []), metric))
    report.runs.sort(key=lambda run: -run.rows[-1].at)
    return report


def _identity(generation: Generation) -> tuple[str, int, int]:
    return as_text(generation.run), generation.mtime, generation.info.size


def _row(store: Store, generation: Generation, added: dict[int, int]) -> Row:
    found = reports.describe(store, generation)
    is_set_aside = found.rolled_back and generation.state is State.QUARANTINED
    state = GONE if found.state == State.DELETED else ROLLED_BACK if is_set_aside else found.state
    row = Row(
        show(generation.path), found.step, generation.changed_at, found.size, state, metrics=found.metrics
    )
    if ranking.health(store.catalog, generation).stored:
        row.stored = sum(added.get(version, 0) for version in set(generation.versions().values()))
    return row


def _apply_policies(
    store: Store, generations: list[Generation], rows: dict[int, Row], problems: list[str]
) -> None:
    policies = store.settings.retention
    if not any(policy_for(os.fsdecode(g.run), policies) for g in generations):
        return
    try:
        pruned = pruner.prune(store, b"", policies, dry_run=True)
    except CkptfsError as error:
        problems.append(f"What retention keeps is not shown. {error}")
        return
    problems += map(str, pruned.problems)
    for decision in pruned.decisions:
        if row := rows.get(decision.generation.id):
            row.action, row.kept_by = decision.action, decision.kept_by
