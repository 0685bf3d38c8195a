"""What the commands `volumes`, `plan` and `report` show, as Python values."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ckptfs.config.key_source import given_source
from ckptfs.config.paths import given_remote
from ckptfs.config.retention import PARSERS, Policy, make_policy
from ckptfs.config.settings import load_settings
from ckptfs.store.store import Store
from ckptfs.text.units import as_datetime, unknown_key
from ckptfs_api._log import tell
from ckptfs_lifecycle.checkpoints import history
from ckptfs_lifecycle.checkpoints.past_saves import of_other_stores
from ckptfs_lifecycle.monitor.objectives import objectives_of
from ckptfs_lifecycle.tools import volumes
from ckptfs_lifecycle.tools.plan import inputs, measurements
from ckptfs_lifecycle.tools.plan.plan import make_plan
from ckptfs_lifecycle.tools.volumes import VolumeSummary


@dataclass(frozen=True, kw_only=True)
class PastSave:
    """A save in a run's history. Its checkpoint may be long gone."""

    path: str
    run: str
    step: int | None
    size: int
    saved_at: datetime
    metrics: Mapping[str, float]
    """At most three: those that say most about how the run is doing."""


def past_saves(store: Store, under: bytes) -> list[PastSave]:
    known = {save.identity: save for save in (*history.saves(store, under), *of_other_stores(store, under))}
    return [
        PastSave(
            path=save.path,
            run=save.run,
            step=save.step,
            size=save.size,
            saved_at=as_datetime(save.whole_at),
            metrics=save.metrics,
        )
        for save in sorted(known.values(), key=lambda save: save.whole_at)
    ]


def list_volumes(
    prefix: str | os.PathLike[str],
    *,
    depth: int = volumes.DEPTH,
    key_file: str | os.PathLike[str] | None = None,
    key_command: str | list[str] | None = None,
    key: str | bytes | None = None,
) -> list[VolumeSummary]:
    """Describe the volumes under a bucket's prefix or a directory. The key is tried on each encrypted one."""
    given = {"key_file": key_file, "key_command": key_command, "key": key}
    source = given_source({name: value for name, value in given.items() if value is not None})
    url = given_remote(os.fspath(prefix), tell)
    return volumes.list_volumes({"remote": [url], "key": source}, depth)


def plan(**given: str | float) -> dict[str, float | str]:
    """Return the figures of `ckptfs plan --no-history`. The arguments are its flags, as in `size="1TB"`."""
    for name in given.keys() - inputs.INPUTS.keys() - PARSERS.keys():
        raise unknown_key(name, [*inputs.INPUTS, *PARSERS])
    rules = {name: value for name, value in given.items() if name in PARSERS}
    figures = inputs.parse_given({name: value for name, value in given.items() if name not in rules})
    settings = load_settings(Path(os.devnull), {})
    known = inputs.combine(figures, measurements.from_settings(settings))
    made = make_plan(known, make_policy(rules) if rules else Policy(), objectives_of(settings))
    return {name: figure.value for name, figure in made.figures.items()}
