"""The four plots of a run. They share one time axis."""

from itertools import pairwise
from statistics import median
from xml.etree.ElementTree import Element

from ckptfs.text.units import format_duration, format_size
from ckptfs_lifecycle.tools.report import charts
from ckptfs_lifecycle.tools.report.charts import Axis, Plot
from ckptfs_lifecycle.tools.report.facts import GONE, Row, Run
from ckptfs_lifecycle.tools.report.recovery import Miss

_FATES = {
    "gone": "deleted",
    "delete": "to be pruned",
    "thin": "to be thinned",
    "present": "present",
    "keep": "kept",
    "pending": "not yet durable",
    "bad": "damaged or set aside",
}
_NOT_SEEN = "Only the store that saw this run's saves knows this."


def plots(run: Run, rpo: float | None, missed: list[Miss]) -> list[Element]:
    times = [row.at for row in run.rows] + [at for curve in run.curves for at, _ in curve]
    x = charts.time_axis(min(times), max(times))
    return [
        _checkpoints(run.rows, x),
        _recovery(run, x, rpo, missed),
        _bytes(run.rows, x),
        _times(run.rows, x),
    ]


def fate(row: Row) -> str:
    if row.state in ("damaged", "quarantined"):
        return "bad"
    if row.state in ("local", "writing"):
        return "pending"
    return "gone" if row.state == GONE else row.action or "present"


def _checkpoints(rows: list[Row], x: Axis) -> Element:
    """By step. A checkpoint without one stands at the step before it, and a run without any is counted."""
    stepped = any(row.step is not None for row in rows)
    heights = [0]
    for number, row in enumerate(rows, 1):
        heights.append(max(0, heights[-1] if row.step is None else row.step) if stepped else number)
    places = list(zip(rows, heights[1:], strict=True))
    plot = Plot(f"Checkpoints by {'step' if stepped else 'number'}", x, charts.count_axis(max(heights)))
    for style, label in _FATES.items():
        for row, height in (place for place in places if fate(place[0]) == style):
            why = f" by {', '.join(row.kept_by)}" if style == "keep" else ""
            plot.name(style, label)
            plot.dot(style, row.at, height, f"{row.path}: {label}{why}", 2.5 if style == "gone" else 4.0)
    return plot.figure()


def describe(miss: Miss) -> str:
    return (
        f"RPO missed from {charts.date(miss.start)} for {format_duration(miss.end - miss.start)}. "
        f"The recovery point reached {format_duration(miss.worst)}."
    )


def _recovery(run: Run, x: Axis, rpo: float | None, missed: list[Miss]) -> Element:
    if not run.curves:
        return charts.empty("Recovery point", _NOT_SEEN)
    worst = max(age for curve in run.curves for _, age in curve)
    in_sight = rpo if rpo and rpo < 10 * worst else 0  # A distant objective would flatten the curve.
    plot = Plot("Recovery point", x, charts.duration_axis(max(worst, in_sight * 1.1)))
    plot.name("age", "age of the newest durable save")
    for miss in missed:
        plot.name("missed", "RPO missed")
        plot.band("missed", miss.start, miss.end, describe(miss))
    for curve in run.curves:
        plot.area("age", curve)
    if in_sight:
        plot.limit(in_sight, f"RPO {format_duration(in_sight)}")
    return plot.figure()


def _bytes(rows: list[Row], x: Axis) -> Element:
    plot = Plot("Raw against stored", x, charts.size_axis(max(max(r.size, r.stored or 0) for r in rows)))
    width = 0.7 * median([b.at - a.at for a, b in pairwise(rows)] or [x.high - x.low])
    plot.name("raw", "raw")
    for row in rows:
        plot.bar("raw", row.at, row.size, width, f"{row.path}: {format_size(row.size)}")
    for row in rows:
        if row.stored is not None:
            tip = f"{row.path}: {format_size(row.size)} stored as {format_size(row.stored)}"
            plot.name("stored", "stored, if still in the remote")
            plot.bar("stored", row.at, row.stored, width, tip)
    return plot.figure()


def _times(rows: list[Row], x: Axis) -> Element:
    timed = [(row, row.save) for row in rows if row.save]
    series = {
        ("upload", "whole to durable"): [(r, t) for r, s in timed if (t := s.upload_seconds) is not None],
        ("save", "save"): [(r, t) for r, s in timed if (t := s.save_seconds) is not None],
    }
    if not (every := [seconds for points in series.values() for _, seconds in points]):
        return charts.empty("Save and upload times", _NOT_SEEN)
    plot = Plot("Save and upload times", x, charts.duration_axis(max(every)))
    for (style, label), points in series.items():
        if points:
            plot.name(style, label)
            plot.line(style, [(row.at, seconds) for row, seconds in points])
        for row, seconds in points:
            plot.dot(style, row.at, seconds, f"{row.path}: {label} {format_duration(seconds)}", 2.5)
    return plot.figure()
