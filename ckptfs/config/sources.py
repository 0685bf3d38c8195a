"""Says where each setting comes from, and which of a node's own the volume lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import NamedTuple

from ckptfs.config import editing
from ckptfs.config.settings import Origin, Settings
from ckptfs.config.volume import PLAIN, STORAGE, TABLES, overridden, storage_of
from ckptfs.remote.spec import RemoteSpec
from ckptfs.text.units import format_duration

_SECRET = {each.name for each in fields(Settings) if each.metadata and not each.repr}


class Row(NamedTuple):
    key: str
    value: object
    """As it was written."""
    source: str
    """flag, variable, file, volume or default."""
    scope: str | None = None
    """The runs of a policy, the name of a layout, or the URL of a remote."""
    in_effect: bool = True


def rows(settings: Settings, remotes: Sequence[RemoteSpec]) -> list[Row]:
    """List every value that was given, and the defaults of the others that a volume can carry."""
    found = [Row(key, own, "file", r.url) for r in remotes for key in STORAGE if (own := getattr(r, key))]
    for index, origin in enumerate(settings.origins):
        earlier = [each for each in settings.origins[:index] if each.name == origin.name]
        name, written, source = origin
        if name in TABLES:
            found += _of_table(origin, earlier)
        elif name in STORAGE:
            used = any(_applies(name, written, remote) for remote in remotes)
            found.append(Row(name, written, source, None, used))
        elif name != "remote":
            used = not earlier and not (source == "volume" and name in overridden(settings))
            found.append(Row(name, "(hidden)" if name in _SECRET else written, source, None, used))
    named = {row.key for row in found} | ({"encryption"} if any(r.key == "kms_key" for r in found) else set())
    for name in (name for name in (*PLAIN, *STORAGE) if name not in named):
        default = getattr(Settings, name, None)
        found.append(Row(name, default and format_duration(default), "default"))
    return found


def _applies(name: str, value: object, remote: RemoteSpec) -> bool:
    """Say whether a value of `STORAGE` is for the remote's cloud, and the remote has none of its own."""
    own = remote.storage_class if name == "storage_class" else remote.encryption or remote.kms_key
    return not own and bool(getattr(storage_of({name: value}).for_scheme(remote.scheme.name), name))


def _of_table(origin: Origin, earlier: Sequence[Origin]) -> Iterator[Row]:
    kind, entry, source = origin
    scope, is_layout = editing.identity(kind, entry), kind == "layout"
    used = is_layout or {scope, "*"}.isdisjoint(editing.identity(kind, each.written) for each in earlier)
    for key, value in entry.items():
        if key != ("name" if is_layout else "path"):
            yield Row(f"layout.{key}" if is_layout else key, value, source, scope, used)


def only_in_file(settings: Settings, primary: RemoteSpec) -> list[str]:
    """Return the names of the settings that config.toml has, and that the volume could carry and does not."""
    own = editing.table_from((each for each in settings.origins if each.source == "file"), primary)
    carried = editing.table_from(each for each in settings.origins if each.source == "volume")
    if primary.kms_key or primary.encryption == "none" or "kms_key" in carried:
        own.pop("encryption", None)

    def is_carried(name: str) -> bool:
        if name not in TABLES:
            return name in carried
        there = {editing.identity(name, entry) for entry in carried.get(name, ())}
        return there.issuperset(editing.identity(name, entry) for entry in own[name])

    return [name for name in own if not is_carried(name)]
