"""Plots as inline SVG. Colours are classes in the page's style sheet, and each mark has a tooltip."""

import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ckptfs.text.units import DAY, HOUR, LAST_DATE, MINUTE, format_duration, format_size
from ckptfs_lifecycle.tools.report.markup import tag

_WIDTH, _HEIGHT = 540, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 68.0, 524.0, 12.0, 164.0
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
    low: float
    high: float
    ticks: dict[float, str]


def date(time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(min(max(time, 0), LAST_DATE), UTC).strftime(form)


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


def time_axis(first: float, last: float) -> Axis:
    margin = max((last - first) * 0.03, 1)
    low, high = first - margin, last + margin
    step = _clock_step(max((high - low) / 6, 1))
    form = "%H:%M:%S" if step < MINUTE else "%H:%M" if step < 6 * HOUR else "%b %d %H:%M"
    form = form if step < DAY else "%b %d" if step < 60 * DAY else "%b %Y"
    ticks = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return Axis(low, high, {tick: date(tick, form) for tick in ticks})


class Plot:
    def __init__(self, title: str, x: Axis, y: Axis) -> None:
        self._title, self._across, self._up = title, x, y
        self._legend: dict[str, str] = {}
        self._svg = tag("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
        for value, label in y.ticks.items():
            self._svg.append(tag("line.grid", x1=_LEFT, x2=_RIGHT, y1=self._y(value), y2=self._y(value)))
            self._svg.append(tag("text", label, x=_LEFT - 8, y=self._y(value) + 4, text_anchor="end"))
        for value, label in x.ticks.items():
            at = self._x(value)
            self._svg.append(tag("line.grid", x1=at, x2=at, y1=_BOTTOM, y2=_BOTTOM + 4))
            self._svg.append(tag("text", label, x=at, y=_BOTTOM + 18, text_anchor="middle"))

    def _x(self, value: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (value - self._across.low) / (self._across.high - self._across.low)

    def _y(self, value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / self._up.high

    def _points(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self._x(x):.1f},{self._y(y):.1f}" for x, y in points)

    def name(self, style: str, label: str) -> None:
        self._legend[style] = label

    def dot(self, style: str, x: float, y: float, tip: str, radius: float = 3.5) -> None:
        self._svg.append(tag(f"circle.{style}", tag("title", tip), cx=self._x(x), cy=self._y(y), r=radius))

    def line(self, style: str, points: Sequence[tuple[float, float]]) -> None:
        self._svg.append(tag(f"polyline.{style}", points=self._points(points)))

    def area(self, style: str, points: Sequence[tuple[float, float]]) -> None:
        outline = [(points[0][0], 0), *points, (points[-1][0], 0)]
        self._svg.append(tag(f"polygon.{style}", points=self._points(outline)))
        self.line(style, points)

    def bar(self, style: str, x: float, y: float, width: float, tip: str) -> None:
        pixels, top = min(max(self._x(x + width) - self._x(x), 0.5), 28.0), self._y(y)
        box = {"x": self._x(x) - pixels / 2, "y": top, "width": pixels, "height": _BOTTOM - top}
        self._svg.append(tag(f"rect.{style}", tag("title", tip), **box))

    def band(self, style: str, start: float, end: float, tip: str) -> None:
        width = max(self._x(end) - self._x(start), 2.0)
        box = {"x": self._x(start), "y": _TOP, "width": width, "height": _BOTTOM - _TOP}
        self._svg.append(tag(f"rect.band.{style}", tag("title", tip), **box))

    def limit(self, y: float, label: str) -> None:
        self._svg.append(tag("line.limit", x1=_LEFT, x2=_RIGHT, y1=self._y(y), y2=self._y(y)))
        self._svg.append(tag("text.limit", label, x=_LEFT + 4, y=self._y(y) - 5))

    def figure(self) -> Element:
        return tag("figure", tag("figcaption", tag("b", self._title), legend(self._legend)), self._svg)


def legend(labels: dict[str, str]) -> Element:
    return tag("span.legend", *(tag("span", tag(f"i.{style}"), text) for style, text in labels.items()))


def empty(title: str, why: str) -> Element:
    return tag("figure", tag("figcaption", tag("b", title)), tag("p.empty", why))
