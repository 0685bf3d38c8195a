"""The plots of a run. They share one time axis."""

import math
from itertools import pairwise
from statistics import median

from ckptfs.model import show
from ckptfs.text.units import format_duration, format_size
from ckptfs_lifecycle.tools.report import charts
from ckptfs_lifecycle.tools.report.charts import Axis, BarChart, Figure, XYChart
from ckptfs_lifecycle.tools.report.data import GONE, ROLLED_BACK, Row, Run
from ckptfs_lifecycle.tools.report.recovery import Miss

_MAX_VALUE = 1e100
_STATUS_LABELS = {
    "gone": "deleted",
    "delete": "to be pruned",
    "thin": "to be thinned",
    "round": "to be rounded",
    "archived": "archived",
    "behind": "rolled back",
    "present": "present",
    "keep": "kept",
    "pending": "not yet durable",
    "bad": "damaged or set aside",
}


def plots(run: Run, rpo: float | None, missed: list[Miss]) -> list[Figure]:
    times = [row.at for row in run.rows] + [at for curve in run.curves for at, _ in curve]
    x = charts.time_axis(min(times), max(times))
    return [
        _checkpoints(run.rows, x),
        _recovery(run, x, rpo, missed),
        _bytes(run.rows, x),
        _times(run.rows, x),
        *([_metric(run.rows, run.metric, x)] if run.metric else []),
    ]


def _status(row: Row) -> str:
    if row.state in ("damaged", "quarantined"):
        return "bad"
    if row.state in ("local", "writing"):
        return "pending"
    if row.state == ROLLED_BACK:
        return "behind"
    if row.state == "archived" and row.action != "delete":
        return "archived"
    return "gone" if row.state == GONE else row.action or "present"


def _checkpoints(rows: list[Row], x: Axis) -> Figure:
    """Plot checkpoints by step. One without a step gets the step before; a run without any is counted."""
    stepped = any(row.step is not None for row in rows)
    heights = [0]
    for number, row in enumerate(rows, 1):
        heights.append(max(0, heights[-1] if row.step is None else row.step) if stepped else number)
    places = list(zip(rows, heights[1:], strict=True))
    chart = XYChart(f"Checkpoints by {'step' if stepped else 'number'}", x, charts.count_axis(max(heights)))
    for style, label in _STATUS_LABELS.items():
        points = [(row.at, height, _tooltip(row, style)) for row, height in places if _status(row) == style]
        chart.dots(style, label, points, 2.5 if style == "gone" else 4.0, join=False)
    return chart.figure()


def _metric(rows: list[Row], name: str, x: Axis) -> Figure:
    """Plot the main metric. A rollback shows as a return to an earlier value."""
    shown = show(name.encode(errors="replace"))
    known = [(row, row.metrics[name]) for row in rows if abs(row.metrics.get(name, math.inf)) < _MAX_VALUE]
    if not (values := [value for _, value in known]):
        return Figure(shown, {}, None)
    chart = XYChart(shown, x, charts.value_axis(min(values), max(values)))
    points = [(row.at, value, f"{row.path}: {shown} {value:.4g}") for row, value in known]
    chart.dots("metric", "at each save", points, 2.5, join=True)
    return chart.figure()


def _tooltip(row: Row, style: str) -> str:
    why = f" by {', '.join(row.kept_by)}" if style == "keep" else ""
    return f"{row.path}: {_STATUS_LABELS[style]}{why}"


def describe(miss: Miss) -> str:
    return (
        f"RPO missed from {charts.date(miss.start)} for {format_duration(miss.end - miss.start)}. "
        f"The recovery point reached {format_duration(miss.worst)}."
    )


def _recovery(run: Run, x: Axis, rpo: float | None, missed: list[Miss]) -> Figure:
    if not run.curves:
        return Figure("Recovery point", {}, None)
    worst = max(age for curve in run.curves for _, age in curve)
    in_sight = rpo if rpo and rpo < 10 * worst else 0  # A distant objective would flatten the curve.
    y = charts.duration_axis(max(worst, in_sight * 1.1))
    chart = XYChart("Recovery point", x, y)
    for curve in run.curves:
        chart.line("age", "age of the newest durable save", curve, fill=True)
    for miss in missed:
        chart.line("missed", "RPO missed", [(miss.start, y.high), (miss.end, y.high)], fill=True)
    peaks = [(miss.end, miss.worst, describe(miss)) for miss in missed]
    chart.dots("missed", "RPO missed", peaks, 3.0, join=False)
    if in_sight:
        limit = [(x.low, in_sight), (x.high, in_sight)]
        chart.line("limit", f"RPO {format_duration(in_sight)}", limit, fill=False)
    return chart.figure()


def _bytes(rows: list[Row], x: Axis) -> Figure:
    y = charts.size_axis(max(max(row.size, row.stored or 0) for row in rows))
    width = 0.7 * median([b.at - a.at for a, b in pairwise(rows)] or [x.high - x.low])
    chart = BarChart("Raw against stored", x, y, width)
    chart.bars("raw", "raw", [(row.at, row.size, f"{row.path}: {format_size(row.size)}") for row in rows])
    stored = [
        (row.at, row.stored, f"{row.path}: {format_size(row.size)} stored as {format_size(row.stored)}")
        for row in rows
        if row.stored is not None
    ]
    chart.bars("stored", "stored, if still in the remote", stored)
    return chart.figure()


def _times(rows: list[Row], x: Axis) -> Figure:
    timed = [(row, row.save) for row in rows if row.save]
    series = {
        ("upload", "whole to durable"): [(r, t) for r, s in timed if (t := s.upload_seconds) is not None],
        ("save", "save"): [(r, t) for r, s in timed if (t := s.save_seconds) is not None],
    }
    if not (every := [seconds for points in series.values() for _, seconds in points]):
        return Figure("Save and upload times", {}, None)
    chart = XYChart("Save and upload times", x, charts.duration_axis(max(every)))
    for (style, label), times in series.items():
        points = [(row.at, took, f"{row.path}: {label} {format_duration(took)}") for row, took in times]
        chart.dots(style, label, points, 2.5, join=True)
    return chart.figure()
