"""Parse and check a retention policy. A value that could be misread into deleting more is refused."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckptfs.errors import UsageError
from ckptfs.text import units

ALL = -1
"""As a count: no limit."""

ROUND_BITS = 3
_MAX_ROUND_BITS = 22

PRESETS: dict[str, dict[str, Any]] = {
    "standard": {"keep_within": units.DAY, "keep_daily": 7, "keep_weekly": ALL},
}


@dataclass(frozen=True)
class Policy:
    """Rules add up. Zero turns a `keep_` rule off. Durations are seconds."""

    path: str = "*"
    keep_last: int = 0
    keep_within: float = 0
    keep_hourly: int = 0
    keep_daily: int = 0
    keep_weekly: int = 0
    keep_monthly: int = 0
    keep_every: int = 0
    keep_best: int = 0
    metric: str | None = None
    mode: str | None = None
    max_size: int | None = None
    weights_only_after: float | None = None
    round_optimizer_after: float | None = None
    round_bits: int | None = None
    """None means ROUND_BITS."""
    round_masters: bool = False
    archive: bool = False
    """The `keep_` rules also keep, in the remote, what a job deletes."""
    preset: str | None = None
    """The preset that `make_policy` has already expanded into the rules above."""

    @property
    def selects(self) -> bool:
        """Whether any `keep_` rule is on. Without one, only `max_size` deletes."""
        return any(value for name, value in vars(self).items() if name.startswith("keep_"))


def _count(value: object) -> int:
    return ALL if str(value).strip().lower() in ("-1", "all", "unlimited") else units.parse_count(value)


def _age(value: object) -> float:
    seconds, text = units.parse_duration(value), str(value).strip().lower()
    if seconds and not isinstance(value, float) and not text[-1].isalpha():
        raise UsageError(f"{value!r} has no unit. Write {text}h or {text}d.")
    if re.search(r"\d\s*m(?![a-z])", text) and not re.search(r"h.*m|m.*\d\s*s", text):
        raise UsageError(f"In {value!r}, m could be minutes or, as in restic, months. Write min or mo.")
    return seconds


def _budget(value: object) -> int:
    size = units.parse_size(value)
    if size < 1000:
        raise UsageError(f"{value!r} is only {size} bytes. Write a size with a unit, such as 500GB.")
    return size


def _bits(value: object) -> int:
    bits = units.parse_count(value)
    if not 1 <= bits <= _MAX_ROUND_BITS:
        raise UsageError(f"A mantissa cannot be rounded to {bits} bits. Give 1 to {_MAX_ROUND_BITS}.")
    return bits


def _pattern(value: object) -> str:
    return posixpath.normpath(units.parse_text(value).strip("/"))


PARSERS: dict[str, Callable[[object], object]] = {
    "path": _pattern,
    "keep_last": _count,
    "keep_within": _age,
    "keep_hourly": _count,
    "keep_daily": _count,
    "keep_weekly": _count,
    "keep_monthly": _count,
    "keep_every": units.parse_count,
    "keep_best": _count,
    "metric": units.parse_text,
    "mode": units.one_of("min", "max"),
    "max_size": _budget,
    "weights_only_after": _age,
    "round_optimizer_after": _age,
    "round_bits": _bits,
    "round_masters": units.parse_switch,
    "archive": units.parse_switch,
    "preset": units.one_of(*PRESETS),
}


def make_policy(given: Mapping[str, object]) -> Policy:
    """Make a policy from flags or a [[retention]] table. None means not given."""
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in PARSERS:
            raise units.unknown_key(key, PARSERS)
        if value is not None:
            values[name] = units.parse_named(name, PARSERS[name], value)
    policy = Policy(**(PRESETS.get(values.get("preset", ""), {}) | values))
    if policy.keep_best and not (policy.metric and policy.mode):
        raise UsageError("keep_best needs to know what is best. Give a metric, and a mode of min or max.")
    if (policy.metric or policy.mode) and not policy.keep_best:
        raise UsageError("A metric or a mode keeps nothing by itself. Give keep_best too.")
    if policy.archive and not policy.selects:
        raise UsageError("archive needs a rule that says what to keep. Give one, such as keep_every = 1000.")
    if (policy.round_bits or policy.round_masters) and policy.round_optimizer_after is None:
        raise UsageError("round_bits and round_masters do nothing alone. Give round_optimizer_after too.")
    others = policy.max_size, policy.weights_only_after, policy.round_optimizer_after
    if not policy.selects and all(rule is None for rule in others):
        raise UsageError(
            "The policy has no rule that keeps anything, so nothing was deleted. "
            "Give one, such as --keep-last 3 or --preset standard."
        )
    return policy


def policy_in_file(table: Mapping[str, object]) -> Policy:
    """Only in Python is a small float a number of seconds. In config.toml, 1.5 may mean days."""
    return make_policy({key: str(v) if isinstance(v, float) and v < 1000 else v for key, v in table.items()})
