"""The settings that a volume carries, which apply wherever no flag, variable or file says otherwise.

Whoever can write to a remote can write these. So they are a closed list, and nothing on it runs a program or
names a path on a node, an endpoint or a credential.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ckptfs.config.retention import Policy
from ckptfs.config.settings import CustomLayout, Origin, Settings, parse_table
from ckptfs.errors import UsageError
from ckptfs.remote.spec import RemoteSpec
from ckptfs.remote.storage import Storage, scheme_of_key
from ckptfs.text.units import parse_named, parse_text

PLAIN = ("grace", "tier", "rpo", "rto")
STORAGE = ("encryption", "kms_key", "storage_class")
TABLES = ("retention", "layout")
KEYS = (*PLAIN, *STORAGE, *TABLES)

Table = dict[str, Any]
"""Settings as the user wrote them, in the shape of config.toml but with `STORAGE` at the top."""


@dataclass(frozen=True)
class VolumeSettings:
    plain: Mapping[str, Any] = field(default_factory=dict)
    retention: tuple[Policy, ...] = ()
    layouts: tuple[CustomLayout, ...] = ()
    storage: Storage = field(default_factory=Storage)
    origins: tuple[Origin, ...] = ()

    @property
    def problem(self) -> str | None:
        """Why these may not be the settings that the volume's owner wants."""
        return self.storage.doubt


def parse(table: Table) -> VolumeSettings:
    if unknown := [key for key in table if key not in KEYS]:
        raise UsageError(f"{unknown[0][:100]!r} is no setting that this ckptfs takes from a volume.")
    options: Table = {key: parse_named(key, _word, table[key]) for key in STORAGE if key in table}
    storage = storage_of(options)
    values, origins = parse_table({k: v for k, v in table.items() if k not in STORAGE}, Path("/"), "volume")
    return VolumeSettings(
        {key: values[key] for key in PLAIN if key in values},
        values["retention"],
        values["layouts"],
        storage,
        (*origins, *(Origin(key, value, "volume") for key, value in options.items())),
    )


def storage_of(options: Table) -> Storage:
    """Check the values of `STORAGE`, and return their normal spelling."""
    keys = {name: value for name, value in options.items() if name != "storage_class"}
    encrypted = RemoteSpec(f"{scheme_of_key(keys.get('kms_key'))}://any", **keys)
    classed = RemoteSpec("s3://any", storage_class=options.get("storage_class"))  # S3 refuses the fewest.
    return Storage(encrypted.encryption, encrypted.kms_key, classed.storage_class)


def _word(value: object) -> str:
    """Check a value that will be sent as a header."""
    text = parse_text(value)
    if not (text.isascii() and text.isprintable()) or " " in text or len(text) > 2048:
        raise UsageError("The value must be one word, with no spaces or accents. Check it.")
    return text


def table_of(text: str) -> Table:
    """Decode the stored text, or raise UsageError."""
    try:
        table = json.loads(text)
    except (ValueError, RecursionError):
        table = None
    if not isinstance(table, dict):
        raise UsageError("They are not a table.")
    return table


def from_stored(text: str, unreadable: str) -> VolumeSettings:
    """Parse what the volume has. `unreadable` says why a later revision, if any, could not be read."""
    try:
        found = parse(table_of(text))
    except UsageError as error:
        found = VolumeSettings()
        unreadable = unreadable or f"{error} If a newer ckptfs wrote them, upgrade this one."
    if not unreadable:
        return found
    doubt = (
        f"The volume's settings cannot be read. {unreadable} Until they can, nothing is pruned or freed, or "
        "uploaded to S3 or GCS. To go on with what `ckptfs config show` lists, "
        "run `ckptfs config set --force`."
    )
    return replace(found, storage=found.storage._replace(doubt=doubt))


def overridden(settings: Settings) -> frozenset[str]:
    """Return the names for which the volume's value does not count. A tier stands for both objectives."""
    return settings.given | ({"rpo", "rto"} if "tier" in settings.given else set())


def with_volume(settings: Settings, volume: VolumeSettings) -> Settings:
    """Put the volume's settings below the node's own, in place of any that it gave before."""
    earlier = [origin.name for origin in settings.origins if origin.source == "volume"]
    if not (earlier or volume.origins):
        return settings
    plain = {
        name: getattr(Settings, name) for name in earlier if name in PLAIN and name not in settings.given
    }
    plain |= {name: value for name, value in volume.plain.items() if name not in overridden(settings)}
    return replace(
        settings,
        retention=settings.retention[: -earlier.count("retention") or None] + volume.retention,
        layouts=settings.layouts[: -earlier.count("layout") or None] + volume.layouts,
        origins=(*(origin for origin in settings.origins if origin.source != "volume"), *volume.origins),
        **plain,
    )
