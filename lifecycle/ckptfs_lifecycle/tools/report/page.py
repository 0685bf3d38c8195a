"""Render the report from page.html. The page has no script and loads nothing, so it can be mailed."""

from statistics import median
from typing import NamedTuple

import jinja2

from ckptfs.repository.chunks import SAVING_CAUSES, Savings
from ckptfs.text.savings import CAUSE_LABELS
from ckptfs.text.units import format_duration, format_size
from ckptfs_lifecycle.tools.report import charts, plots
from ckptfs_lifecycle.tools.report.data import GONE, Report, Row

_MAX_ROWS = 500
_MAX_MISSES = 5


class _Tile(NamedTuple):
    label: str
    value: str
    note: str
    bad: bool = False


def render(report: Report) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ckptfs_lifecycle.tools.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"date": charts.date, "size": format_size}
    shares = _shares(report.savings)
    page = templates.get_template("page.html").render(
        report=report,
        tiles=[_recovery_tile(report), _drill_tile(report), _count_tile(report)],
        shares=shares,
        share_labels={name: f"{CAUSE_LABELS.get(name, name)} {share:.0%}" for name, share in shares.items()},
        plots=plots.plots,
        describe=plots.describe,
        summary=_summary,
        cells=_cells,
        max_rows=_MAX_ROWS,
        max_misses=_MAX_MISSES,
    )
    return page.encode(errors="backslashreplace")


def _recovery_tile(report: Report) -> _Tile:
    label, rpo = "Worst recovery point", report.objectives.rpo
    worst = max((age for run in report.runs if (age := run.worst_recovery_point) is not None), default=None)
    if worst is None:
        return _Tile(label, "-", "No save was seen")
    if not rpo:
        return _Tile(label, format_duration(worst), "No RPO is set")
    if not report.survives_node:
        return _Tile(label, format_duration(worst), "RPO missed: nothing has left the node", bad=True)
    count = sum(len(report.missed_in(run)) for run in report.runs)
    times = "once" if count == 1 else f"{count} times"
    verdict = f"RPO missed {times}. The objective is" if count else "Within the RPO of"
    return _Tile(label, format_duration(worst), f"{verdict} {format_duration(rpo)}", bad=bool(count))


def _drill_tile(report: Report) -> _Tile:
    drill, rto = report.drill, report.objectives.rto
    if drill is None:
        return _Tile("Last drill", "-", "None has been run")
    when = charts.date(drill.at, "%b %d %H:%M")
    if not drill.passed:
        return _Tile("Last drill", "Failed", f"{when}. {drill.details.get('error') or ''}", bad=True)
    late = rto is not None and drill.seconds > rto
    verdict = f"{'Over' if late else 'Within'} the RTO of {format_duration(rto)}" if rto else "No RTO is set"
    return _Tile(f"Last drill, {when}", format_duration(drill.seconds), verdict, bad=late)


def _count_tile(report: Report) -> _Tile:
    states = [row.state for run in report.runs for row in run.rows]
    others = [f"{states.count(state)} {state}" for state in sorted(set(states) - {"durable"})]
    below = (
        ", ".join(others).replace(GONE, "deleted")
        or f"In {len(report.runs)} run{'s' * (len(report.runs) != 1)}"
    )
    return _Tile("Durable checkpoints", str(states.count("durable")), below, bad="damaged" in states)


def _shares(savings: Savings) -> dict[str, float]:
    """Split the raw bytes into what is stored and what each technique saved. Slivers are left out."""
    sizes = {name: getattr(savings, name) for name in ("stored", *SAVING_CAUSES)}
    parts = {name: size for name, size in sizes.items() if size > savings.raw / 200}
    return {name: size / sum(parts.values()) for name, size in parts.items()}


def _summary(rows: list[Row]) -> str:
    parts = [f"{len(rows)} save{'s' * (len(rows) != 1)} of {format_size(median(row.size for row in rows))}"]
    saves = [row.save for row in rows if row.save]
    for label, times in (
        ("median save", [save.save_seconds for save in saves]),
        ("to durable", [save.upload_seconds for save in saves]),
    ):
        if known := [seconds for seconds in times if seconds is not None]:
            parts.append(f"{label} {format_duration(median(known))}")
    return " · ".join(parts)


def _cells(row: Row) -> list[str | None]:
    times = (row.save.save_seconds, row.save.upload_seconds) if row.save else (None, None)
    return [
        row.path,
        None if row.step is None else str(row.step),
        charts.date(row.at),
        "deleted" if row.state == GONE else row.state,
        format_size(row.size),
        None if row.stored is None else format_size(row.stored),
        *(None if seconds is None else format_duration(seconds) for seconds in times),
        row.action and ": ".join(filter(None, (row.action, ", ".join(row.kept_by)))),
    ]
