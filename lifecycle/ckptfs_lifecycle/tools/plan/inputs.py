"""The inputs of a plan. Sizes are bytes, durations seconds and prices dollars."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ckptfs.errors import UsageError
from ckptfs.text import units
from ckptfs.text.units import DAY, HOUR, format_duration, format_size

GIVEN, HISTORY, CONFIG, ASSUMED = "given", "history", "config", "assumed"
_MIN, _MAX = 1e-9, 1e20  # Within these no formula overflows.
_MAX_SECONDS = 30 * 365 * DAY
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


class Value(NamedTuple):
    number: float
    source: str
    detail: str = ""
    """What was measured, for a value from history."""


class Input(NamedTuple):
    unit: str
    help: str
    default: float | None = None
    may_be_zero: bool = False


INPUTS = {
    "gpus": Input("count", "How many GPUs the job uses."),
    "nodes": Input("count", "The nodes that each save a share. --disk-speed and --bandwidth are then one's."),
    "gpu_price": Input("dollars", "The price of one GPU for an hour.", may_be_zero=True),
    "mtbf": Input("seconds", "The mean time between failures of the whole job."),
    "restart": Input("seconds", "From a failure until a node can begin to restore.", may_be_zero=True),
    "size": Input("bytes", "The size of one checkpoint."),
    "parameters": Input("parameters", "Instead of --size: the model's parameters, such as 70B."),
    "bytes_per_parameter": Input("number", "From 8 to 14, with optimizer state.", 14),
    "interval": Input("seconds", "From the start of one save to the next. The default is the best one."),
    "save_time": Input("seconds", "How long one save stalls training."),
    "disk_speed": Input("rate", "Instead of --save-time: how fast a save is written.", 1e9),
    "bandwidth": Input("rate", "The speed of the link to the remote."),
    "ratio": Input("number", "Stored bytes for each raw byte.", 1),
    "rounded_share": Input("number", "A rounded checkpoint's stored size, over an exact one's."),
    "restore_time": Input("seconds", "How long a new node takes to fetch and load one.", may_be_zero=True),
    "outage": Input("seconds", "The outage of the remote to survive.", 4 * HOUR, may_be_zero=True),
    "storage_price": Input("dollars", "The price of one GB for a month.", 0.023, may_be_zero=True),
    "copies": Input("count", "How many remotes hold the data.", 1),
    "duration": Input("seconds", "How long the run lasts.", 30 * DAY),
    "steps_per_save": Input("count", "The steps between saves, for --keep-every."),
    "standby_gpus": Input("count", "The GPUs of a hot standby. The default is --gpus."),
    "standby_price": Input("dollars", "Their price an hour. The default is --gpu-price.", may_be_zero=True),
    "warm_price": Input("dollars", "A warm standby's price an hour, without GPUs.", 1, may_be_zero=True),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _number(value: object) -> float:
    text = str(value).strip().removeprefix("$")
    if not re.fullmatch(r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})(e[+-]?\d{1,2})?", text):
        raise UsageError(f"{value!r} is not a number of zero or more. Write one such as 3.50.")
    return float(text)


def _parameters(value: object) -> float:
    found = re.fullmatch(r"([\d.e+]+) ?([kmbt]?)", str(value).strip().lower())
    if not found:
        raise UsageError(f"{value!r} is not a count of parameters. Write one such as 350M or 70B.")
    return _number(found[1]) * _SUFFIXES[found[2]]


_PARSERS: dict[str, Callable[[object], float]] = {
    "count": units.parse_count,
    "dollars": _number,
    "number": _number,
    "parameters": _parameters,
    "seconds": units.parse_duration,
    "bytes": units.parse_size,
    "rate": units.parse_rate,
}


def parse_given(texts: Mapping[str, object]) -> dict[str, Value]:
    """Parse the inputs on a command line. None means not given."""
    given = {}
    for name, text in texts.items():
        if text is None:
            continue
        known = INPUTS[name]
        number = units.parse_named(flag(name), _PARSERS[known.unit], text)
        if number < _MIN and not known.may_be_zero:
            raise UsageError(f"{flag(name)}: {text!r} is too small. It must be above zero.")
        if number > (_MAX_SECONDS if known.unit == "seconds" else _MAX):
            raise UsageError(f"{flag(name)}: {text!r} is too large. Check its unit.")
        given[name] = Value(number, GIVEN)
    for first, second in (
        ("size", "parameters"),
        ("size", "bytes_per_parameter"),
        ("save_time", "disk_speed"),
    ):
        if first in given and second in given:
            raise UsageError(f"{flag(first)} leaves no use for {flag(second)}. Give only one of them.")
    if "bytes_per_parameter" in given and "parameters" not in given:
        raise UsageError("--bytes-per-parameter has no use by itself. Give --parameters too.")
    return given


def combine(given: Mapping[str, Value], known: Mapping[str, Value]) -> dict[str, Value]:
    """Take each input from the command line, else from the store, else from its default.

    A time that was measured at one size or speed says nothing of another, so it is then worked out afresh.
    """
    outdated = {
        "size": {"save_time", "restore_time"},
        "parameters": {"size", "save_time", "restore_time"},
        "nodes": {"save_time", "restore_time"},
        "disk_speed": {"save_time"},
        "bandwidth": {"restore_time"},
        "ratio": {"restore_time"},
        "interval": {"steps_per_save"},
    }
    dropped = {name for cause in given for name in outdated.get(cause, ())}
    assumed = {name: Value(each.default, ASSUMED) for name, each in INPUTS.items() if each.default}
    return assumed | {name: value for name, value in known.items() if name not in dropped} | dict(given)


def format_value(value: float | str, unit: str) -> str:
    if isinstance(value, str):
        return value
    if unit == "dollars":
        sign, amount = "-" * (value < 0), abs(value)
        return (
            f"{sign}${amount:,.0f}"
            if amount >= 100
            else f"{sign}${amount:{'.2g' if 0 < amount < 0.1 else '.2f'}}"
        )
    if unit == "seconds":
        return f"{value * 1000:.2g} ms" if 0 < value < 0.01 else format_duration(value)
    formats: dict[str, Callable[[float], str]] = {
        "bytes": format_size,
        "rate": lambda rate: f"{format_size(rate)}/s",
        "share": "{:.1%}".format,
        "switch": lambda on: "yes" if on else "no",
        "number": lambda number: f"{number:,.0f}" if number >= 100 else f"{number:.3g}",
    }
    return formats.get(unit, "{:,.0f}".format)(value)
