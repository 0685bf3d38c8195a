"""Every setting: a flag, a CKPTFS_* variable or a key in config.toml, in that order of precedence."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from ckptfs.catalog.address import parse_catalog
from ckptfs.config import catalog_address, monitor_values, retention
from ckptfs.config.key_source import KeySource, choose_source, parse_key_command, parse_key_file
from ckptfs.config.paths import named_config
from ckptfs.config.retention import Policy, make_policy, policy_in_file
from ckptfs.config.toml_file import checked_keys, read_config
from ckptfs.errors import UsageError
from ckptfs.linux.capacity import usable_cpus, usable_memory
from ckptfs.remote.spec import RemoteSpec, normal_url
from ckptfs.text import units
from ckptfs.text.units import HOUR, MINUTE, parse_duration, parse_named, parse_size

T = TypeVar("T")
Parser = Callable[[object], object]


@dataclass(frozen=True)
class CustomLayout:
    """How to recognise the checkpoints of a framework that is not built in."""

    name: str
    pattern: str
    """A regular expression for the checkpoint's name."""
    required: tuple[str, ...] = ()
    marker: str | None = None
    path: str = "*"
    """A glob for the runs that it applies to."""


Source = Literal["flag", "variable", "file", "volume"]


class Origin(NamedTuple):
    """A value as it was written, and where. Each remote, policy and layout has its own."""

    name: str
    written: Any
    source: Source


def _setting(default: T, parse: Parser) -> T:
    return field(default=default, metadata={"parse": parse})


def _between(parse: Callable[[object], float], low: float, high: float, words: str) -> Parser:
    def checked(value: object) -> float:
        if not low <= (number := parse(value)) <= high:
            raise UsageError(f"{value!r} is out of range. It must be {words}.")
        return number

    return checked


def _limit(value: object) -> int | None:
    return None if str(value).strip().lower() in ("none", "unlimited") else parse_size(value)


_wait = _between(parse_duration, 0, 1e9, "under 30 years")
_period = _between(parse_duration, 0.001, 1e9, "above zero and under 30 years")
_buffer = _between(parse_size, 1 << 20, 1 << 50, "from 1MiB to 1PiB")


def _schedule(value: object) -> object:
    return 0.0 if str(value).strip().lower() in ("off", "never", "false") else _wait(value)


@dataclass(frozen=True)
class Settings:
    """Sizes are bytes and durations are seconds. docs/reference/configuration.md says what each does."""

    remotes: tuple[RemoteSpec, ...] = ()
    layouts: tuple[CustomLayout, ...] = ()
    retention: tuple[Policy, ...] = ()
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The names of the settings that came from a flag, a variable or the file."""
    origins: tuple[Origin, ...] = field(default=(), compare=False, repr=False)
    """Of several with one name, the first has precedence."""

    catalog: str | None = field(default=None, repr=False, metadata={"parse": parse_catalog})
    catalog_address: str | None = _setting(None, catalog_address.parse)
    catalog_port: int = _setting(0, _between(units.parse_count, 0, 65535, "a port, or 0 for any"))
    hot_size: int | None = _setting(None, _limit)
    passthrough: bool = _setting(True, units.parse_switch)
    fuse: bool = _setting(True, units.parse_switch)
    fetch: str = _setting("needed", units.one_of("needed", "all"))
    allow_other: bool = _setting(False, units.parse_switch)
    read_only: bool = _setting(False, units.parse_switch)
    whole_only: bool = _setting(False, units.parse_switch)
    must_exist: bool = _setting(False, units.parse_switch)
    takeover: bool = _setting(False, units.parse_switch)
    take_expired: bool = _setting(False, units.parse_switch)
    foreground: bool = _setting(False, units.parse_switch)
    prefetch: bool = _setting(False, units.parse_switch)
    durability: str = _setting("local", units.one_of("local", "remote"))
    sha256: bool = _setting(False, units.parse_switch)

    key_file: str | None = _setting(None, parse_key_file)
    key_command: tuple[str, ...] = field(default=(), repr=False, metadata={"parse": parse_key_command})
    key: KeySource | None = field(default=None, compare=False, repr=False)
    """Whichever of those two and CKPTFS_KEY takes precedence."""

    accel: str = _setting("cpu", units.one_of("cpu", "cuda", "auto"))
    gpu_device: int = _setting(0, units.parse_count)
    gpu_memory: int = _setting(256 << 20, _buffer)
    threads: int = _setting(min(16, usable_cpus()), _between(units.parse_count, 1, 1024, "from 1 to 1024"))
    memory: int = _setting(min(8 << 30, max(192 << 20, usable_memory() // 16)), _buffer)

    lease_time: float = _setting(30.0, _period)
    catalog_timeout: float = _setting(120.0, _wait)
    read_timeout: float = _setting(120.0, _wait)
    drain_timeout: float = _setting(10 * MINUTE, _wait)
    term_wait: float = _setting(10.0, _wait)
    capture_interval: float = _setting(MINUTE, _period)
    recheck_after: float = _setting(24 * HOUR, _wait)
    settle_time: float = _setting(10.0, _wait)
    space_wait: float = _setting(5 * MINUTE, _wait)
    grace: float = _setting(HOUR, _wait)
    max_unused: float = _setting(10.0, units.parse_percent)
    maintenance_interval: float = _setting(15 * MINUTE, _schedule)
    follow_interval: float = _setting(5.0, _period)

    tier: str | None = _setting(None, units.one_of("bronze", "silver", "gold", "platinum", "active"))
    rpo: float | None = _setting(None, _period)
    rto: float | None = _setting(None, _period)
    metrics_address: tuple[str, int] | None = _setting(None, monitor_values.parse_address)
    metrics_file: str | None = _setting(None, monitor_values.parse_file)
    monitor_interval: float = _setting(5.0, _period)
    hook: tuple[str, ...] = _setting((), monitor_values.parse_command)
    hook_timeout: float = _setting(MINUTE, _period)
    log_format: str = _setting("text", units.one_of("text", "json"))


_PARSERS: dict[str, Parser] = {
    each.name: each.metadata["parse"] for each in fields(Settings) if each.metadata
}


def load_settings(
    config_path: Path,
    flags: Mapping[str, object],
    environ: Mapping[str, str] = os.environ,
    *,
    is_copy: bool = False,
) -> Settings:
    """Merge flags, variables and the file. A flag that is None, () or no setting is ignored.

    A file that `--config` names takes the place of `config_path`, unless that `is_copy` of it.
    """
    named = named_config(flags, environ)
    path = named if named and not is_copy else config_path
    values, in_file = parse_named(
        str(path),
        lambda _: parse_table(read_config(path, required=path == named), named or path, "file"),
        None,
    )
    origins: list[Origin] = []
    if isinstance(rules := flags.get("retention"), dict):
        values["retention"] = (make_policy(rules), *values["retention"])
        origins.append(Origin("retention", rules, "flag"))
    parsers = _PARSERS | {"remote": partial(_named_remotes, values["remote"])}
    flags = {"remote": flags.get("remotes"), **flags}
    for name, parse in parsers.items():
        variable = f"CKPTFS_{name.upper()}"
        if flags.get(name) not in (None, (), []):
            values[name] = parse_named(f"--{name.replace('_', '-')}", parse, flags[name])
            origins.append(Origin(name, flags[name], "flag"))
        elif text := environ.get(variable, "").strip():
            value = re.split(r"\s*[,\n]\s*", text.strip(",")) if name == "remote" else text
            values[name] = parse_named(variable, parse, value)
            origins.append(Origin(name, value, "variable"))
    key = choose_source(values, flags, environ, named or path)
    return Settings(
        remotes=values.pop("remote"), given=frozenset(values), origins=(*origins, *in_file), key=key, **values
    )


def parse_table(
    table: Mapping[str, object], path: Path, source: Source
) -> tuple[dict[str, Any], list[Origin]]:
    """Check all that the file at `path` has, even the values that a flag will override."""
    table = checked_keys(dict(table), [*_PARSERS, "remote", "layout", "retention"])
    origins: list[Origin] = []

    def each(key: str, known: Collection[str], build: Callable[[dict[str, object]], T]) -> tuple[T, ...]:
        def parse(entry: object) -> T:
            if key == "remote" and isinstance(entry, str):
                entry = {"url": entry}
            if not isinstance(entry, dict):
                raise UsageError(f"It is not a table. Start it with the line [[{key}]].")
            origins.append(Origin(key, checked_keys(entry, known, top=_PARSERS), source))
            return build(dict(origins[-1].written))

        entries = enumerate(_listed(table.pop(key, [])), 1)
        return tuple(parse_named(f"{key} {number}", parse, entry) for number, entry in entries)

    values: dict[str, Any] = {
        "remote": _distinct(each("remote", _keys(RemoteSpec), partial(_remote, str(path.parent)))),
        "layouts": each("layout", _keys(CustomLayout), _layout),
        "retention": each(
            "retention", retention.PARSERS, policy_in_file if source == "file" else make_policy
        ),
    }
    values |= {name: parse_named(name, _PARSERS[name], value) for name, value in table.items()}
    if values.get("takeover"):
        raise UsageError("takeover here would make every mount fence the live writer. Pass --takeover once.")
    return values, origins + [Origin(name, value, source) for name, value in table.items()]


def _keys(kind: type) -> list[str]:
    return [each.name for each in fields(kind) if each.compare]


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _remote(directory: str, table: dict[str, object]) -> RemoteSpec:
    options: dict[str, Any] = {
        name: parse_named(name, units.parse_rate if name == "bandwidth" else units.parse_text, value)
        for name, value in table.items()
    }
    if "url" not in options:
        raise UsageError('It has no url. Add one, such as url = "s3://bucket/prefix".')
    return RemoteSpec(normal_url(options.pop("url"), directory), **options)


def _named_remotes(configured: tuple[RemoteSpec, ...], value: object) -> tuple[RemoteSpec, ...]:
    """Return the remotes with these URLs, each with the options that config.toml has for it."""
    options = {spec.url: spec for spec in configured}
    specs = [each if isinstance(each, RemoteSpec) else RemoteSpec(str(each)) for each in _listed(value)]
    return _distinct(tuple(options.get(spec.url, spec) for spec in specs))


def _distinct(specs: tuple[RemoteSpec, ...]) -> tuple[RemoteSpec, ...]:
    for index, first in enumerate(specs):
        for second in specs[index + 1 :]:
            outer, inner = sorted((first.url, second.url))
            if outer == inner:
                raise UsageError(f"The remote {outer} is given twice. Give each its own bucket or prefix.")
            if inner.startswith(f"{outer}/") and first.endpoint == second.endpoint:
                raise UsageError(f"The remote {inner} lies inside {outer}. Give each a place of its own.")
    return specs


def _layout(table: dict[str, object]) -> CustomLayout:
    required = tuple(
        parse_named("required", units.parse_text, each) for each in _listed(table.pop("required", []))
    )
    texts = {name: parse_named(name, units.parse_text, value) for name, value in table.items()}
    if missing := [name for name in ("name", "pattern") if name not in texts]:
        raise UsageError(f"It has no {missing[0]}. Add one.")
    try:
        re.compile(texts["pattern"])
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"pattern is not a regular expression: {error}. Write one such as 'step-(\\d+)'."
        ) from None
    return CustomLayout(required=required, **texts)
