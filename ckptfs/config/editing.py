"""Changes to a volume's settings. Each takes a table and returns a new one, which is yet to be checked."""

import copy
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckptfs.config import retention, volume
from ckptfs.config.settings import CustomLayout, Origin, Settings
from ckptfs.config.toml_file import normal_key
from ckptfs.config.volume import PLAIN, STORAGE, TABLES, Table
from ckptfs.errors import UsageError
from ckptfs.remote.spec import RemoteSpec
from ckptfs.text.units import parse_named, unknown_key

RULES = tuple(name for name in retention.PARSERS if name != "path")
_LAYOUT_KEYS = tuple(each.name for each in fields(CustomLayout) if each.name != "name")
_OF_A_NODE = {"store", "config", "remote", *(each.name for each in (*fields(Settings), *fields(RemoteSpec)))}


class Scope(NamedTuple):
    """Which policy or layout a change is about."""

    runs: str | None = None
    layout: str | None = None

    def key(self, written: str, *, whole_tables: bool = False) -> str:
        """Return a key in its one spelling, or refuse one that cannot be kept here."""
        key = normal_key(written)
        known = _LAYOUT_KEYS if self.layout else RULES if self.runs else (*RULES, *PLAIN, *STORAGE)
        if key in known or (whole_tables and key == "retention" and not self.layout):
            return key
        if key in (*RULES, *PLAIN, *STORAGE):
            flag = "--layout" if self.layout else "--path"
            raise UsageError(f"{key} cannot be given with {flag}. Leave that out, or use a second command.")
        if key in (*TABLES, *_LAYOUT_KEYS):
            raise UsageError(
                f"{key} belongs to a policy or a layout. Give a rule, as in `keep_last 3 --path 'sweeps/*'`, "
                "or name a layout with --layout."
            )
        if key in _OF_A_NODE:
            raise UsageError(
                f"{key} is a setting of one node, and is never taken from a volume. "
                "Give it as a flag, as a variable or in config.toml."
            )
        raise unknown_key(key, known)


def identity(kind: str, entry: Mapping[str, object]) -> str:
    """Return what tells one policy or layout from the others: its runs, or its name."""
    if kind == "layout":
        return str(entry["name"]).strip()
    return str(parse_named("--path", retention.PARSERS["path"], entry.get("path", "*")))


def with_values(table: Table, values: Mapping[str, object], scope: Scope) -> Table:
    table = copy.deepcopy(table)
    if scope.layout:
        entry = _entry(table, "layout", {"name": scope.layout})
        entry |= {"path": scope.runs} if scope.runs else {}
        entry |= values
        if isinstance(required := values.get("required"), str):
            entry["required"] = [each.strip() for each in required.split(",")]
    else:
        table |= {key: value for key, value in values.items() if key not in RULES}
        if rules := {key: value for key, value in values.items() if key in RULES}:
            _entry(table, "retention", {"path": scope.runs or "*"}).update(rules)
    return table


def _entry(table: Table, kind: str, new: Table) -> Table:
    """Find or add a policy or a layout. A new policy goes before any that would take its runs."""
    entries: list[Table] = table.setdefault(kind, [])
    name, names = identity(kind, new), [identity(kind, entry) for entry in entries]
    if name in names:
        return entries[names.index(name)]
    wider = (n for n, other in enumerate(names) if kind == "retention" and fnmatchcase(name, other))
    entries.insert(next(wider, len(entries)), new)
    return new


def without_keys(table: Table, keys: Collection[str], scope: Scope) -> Table:
    """Remove keys. `retention` is the whole policy, or all of them; with no keys a layout goes whole."""
    table = {key: value for key, value in copy.deepcopy(table).items() if key not in keys or key in TABLES}
    kind = "layout" if scope.layout else "retention"
    name = identity(kind, {"name": scope.layout, "path": scope.runs or "*"})
    if "retention" in keys and not scope.runs:
        table[kind] = []
    for entry in table.get(kind, ()):
        if identity(kind, entry) == name:
            for key in list(entry) if "retention" in keys or not keys else keys:
                entry.pop(key, None)
    table[kind] = [entry for entry in table.get(kind, ()) if entry.keys() - {"path"}]
    return {key: value for key, value in table.items() if value != []}


def overlaid(table: Table, top: Table) -> Table:
    """Return the settings that are in effect where `top` comes first."""
    hidden = {"encryption", "kms_key"} if "encryption" in top else set()
    hidden |= {"rpo", "rto"} if "tier" in top else set()
    result = {key: value for key, value in table.items() if key not in hidden} | top
    for kind in top.keys() & TABLES:
        names = {identity(kind, entry) for entry in top[kind]}
        result[kind] = top[kind] + [e for e in table.get(kind, ()) if identity(kind, e) not in names]
    return result


def table_from(origins: Iterable[Origin], primary: RemoteSpec | None = None) -> Table:
    """Return those of these values, and of a remote's own options, that a volume can carry."""
    table: Table = {key: value for key in STORAGE if (value := getattr(primary, key, None))}
    for name, written, _ in origins:
        if name in TABLES:
            table.setdefault(name, []).append(written)
        elif name in (*PLAIN, *STORAGE):
            table[name] = written
    return table


def salvaged(text: str) -> Table:
    """Return what this ckptfs can use of the stored settings, each key being taken or left whole."""
    kept: Table = {}
    with suppress(UsageError):
        for key, value in volume.table_of(text).items():
            with suppress(UsageError):
                volume.parse(kept | {key: value})
                kept[key] = value
    return table_from(volume.parse(kept).origins)
