"""Draw charts as inline SVG with pygal. Colours are classes in page.css, and each mark has a tooltip."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import pygal
from markupsafe import Markup

from ckptfs.text.units import DAY, HOUR, MINUTE, as_datetime, format_duration, format_size

_LABEL_WIDTH = 7
"""The labels of the y axis are padded to this, so that the time axes of a run's charts line up."""
_CLOCK_STEPS = [
    unit * count
    for unit, counts in (
        (1.0, (1, 2, 5, 10, 15, 30)),
        (MINUTE, (1, 2, 5, 10, 15, 30)),
        (HOUR, (1, 2, 3, 6, 12)),
        (DAY, (1, 2, 7, 14, 30)),
    )
    for count in counts
]


class Axis(NamedTuple):
    """A range and its labels. pygal's own ticks are not round in minutes, hours or days."""

    low: float
    high: float
    ticks: dict[float, str]


def date(time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return as_datetime(time).strftime(form)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * times for times in (1, 2, 5, 10) if power * times >= least)


def _clock_step(least: float) -> float:
    if least < 1:
        return _round_step(least)
    return next((step for step in _CLOCK_STEPS if step >= least), None) or DAY * _round_step(least / DAY)


def _from_zero(most: float, step: float, label: Callable[[float], str]) -> Axis:
    count = max(1, math.ceil(most / step))
    return Axis(0, count * step, {n * step: label(n * step) if n else "0" for n in range(count + 1)})


def count_axis(most: float) -> Axis:
    return _from_zero(
        most, _round_step(max(most / 4, 1)), "{:,.0f}".format if most < 1e7 else "{:.3g}".format
    )


def size_axis(most: float) -> Axis:
    return _from_zero(most, _round_step(max(most / 4, 1)), format_size)


def duration_axis(most: float) -> Axis:
    return _from_zero(most, _clock_step(max(most / 4, 0.01)), format_duration)


def value_axis(least: float, most: float) -> Axis:
    """Return an axis that need not start at zero, since a loss moves within a small part of its size."""
    step = _round_step(max(most / 4 - least / 4, abs(most) / 1e3, 1e-12))
    first = math.floor(least / step)
    last = max(math.ceil(most / step), first + 1)
    return Axis(first * step, last * step, {n * step: f"{n * step:.4g}" for n in range(first, last + 1)})


def time_axis(first: float, last: float) -> Axis:
    margin = max((last - first) * 0.03, 1)
    low, high = first - margin, last + margin
    step = _clock_step(max((high - low) / 6, 1))
    form = "%H:%M:%S" if step < MINUTE else "%H:%M" if step < 6 * HOUR else "%b %d %H:%M"
    form = form if step < DAY else "%b %d" if step < 60 * DAY else "%b %Y"
    ticks = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return Axis(low, high, {tick: date(tick, form) for tick in ticks})


class Figure(NamedTuple):
    title: str
    legend: dict[str, str]
    """The label of each style that is drawn."""
    svg: Markup | None
    """None if there is nothing to draw."""


class _Chart:
    def __init__(self, kind: Any, title: str, x: Axis, y: Axis) -> None:
        self._title = title
        self._legend: dict[str, str] = {}
        self._styles: list[str] = []
        self._chart = kind(
            width=540,
            height=190,
            margin=4,
            margin_right=16,
            show_legend=False,
            truncate_label=-1,
            xrange=(x.low, x.high),
            range=(y.low, y.high),
            x_labels=[{"value": value, "label": label} for value, label in x.ticks.items()],
            y_labels=[{"value": at, "label": label.rjust(_LABEL_WIDTH)} for at, label in y.ticks.items()],
        )

    def _add(self, style: str, label: str | None, values: Sequence[object], **options: object) -> None:
        if values:
            self._chart.add(style, values, **options)
            self._styles.append(style)
            self._legend |= {style: label} if label else {}

    def figure(self) -> Figure:
        self._chart.add_xml_filter(self._for_page)
        svg = self._chart.render(disable_xml_declaration=True)
        return Figure(self._title, self._legend, Markup(svg))  # The XML serialiser has escaped the text.

    def _for_page(self, svg: Element) -> Element:
        """Drop pygal's script, style sheet and the data for its script, and give each series its style."""
        svg[:] = svg.findall("g")
        svg.attrib.update({"role": "img", "aria-label": self._title})
        for group in svg.findall(".//g"):
            unwanted = ("desc", "title") if group.get("class") == "guides" else ("desc",)
            group[:] = [child for child in group if child.tag not in unwanted]
        for index, style in enumerate(self._styles):
            for group in svg.findall(f".//g[@class='series serie-{index} color-{index}']"):
                group.set("class", f"series {style}")
        return svg


def _mark(style: str, value: tuple[float, ...], tooltip: str) -> dict[str, object]:
    return {"value": value, "tooltip": tooltip, "node": {"class": style}}


class XYChart(_Chart):
    def __init__(self, title: str, x: Axis, y: Axis) -> None:
        super().__init__(pygal.XY, title, x, y)

    def dots(
        self, style: str, label: str, points: Iterable[tuple[float, float, str]], radius: float, *, join: bool
    ) -> None:
        """Each point is x, y and a tooltip."""
        marks = [_mark(style, (x, y), tooltip) for x, y, tooltip in points]
        self._add(style, label, marks, dots_size=radius, stroke=join)

    def line(self, style: str, label: str, points: Sequence[tuple[float, float]], *, fill: bool) -> None:
        self._add(style, label, points, show_dots=False, fill=fill)


class BarChart(_Chart):
    def __init__(self, title: str, x: Axis, y: Axis, width: float) -> None:
        super().__init__(pygal.Histogram, title, x, y)
        span = x.high - x.low
        self._half = min(max(width, span / 1000), span / 18) / 2
        self._add("extent", None, [(0, x.low, x.high)])  # A histogram ignores xrange.

    def bars(self, style: str, label: str, points: Iterable[tuple[float, float, str]]) -> None:
        """Each point is x, y and a tooltip."""
        marks = [_mark(style, (y, x - self._half, x + self._half), tooltip) for x, y, tooltip in points]
        self._add(style, label, marks)
