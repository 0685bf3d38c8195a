"""List the volumes under a prefix, each with its runs and its writer. This only reads."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from ckptfs.config.settings import load_settings
from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.remote import Remote, RemoteSpec, open_remote
from ckptfs.repository import keys, roles
from ckptfs.repository.encryption import Locked
from ckptfs.repository.lease import current_holder
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import RETRY_TIMEOUT, primary
from ckptfs.store.store import Store
from ckptfs.text.units import as_datetime
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.session import attach, stores

DEPTH = 3
_AT_ONCE = 4
_SKIP_AFTER = 500
"""A listing starts again past a folder after this many of its keys. That costs as much as reading on."""


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    run: str
    path: str | None
    """The checkpoint that a job would resume from. The next five fields describe it."""
    step: int | None = None
    size: int | None = None
    saved_at: datetime | None = None
    metric: str | None = None
    """The name of the run's main metric."""
    value: float | None = None
    checkpoints: int
    """How many are in the tree or archived."""
    total_size: int


@dataclass(frozen=True, kw_only=True)
class VolumeSummary:
    url: str
    state: str
    """writing, idle, expired, replica, locked or unreadable."""
    writer: str | None = None
    """The host that has the lease, or last had it."""
    seen_at: datetime | None = None
    """When it last renewed or released the lease."""
    replica_of: str | None = None
    runs: list[RunSummary] = field(default_factory=list)
    problem: str | None = None


def list_volumes(flags: Mapping[str, object], depth: int = DEPTH) -> list[VolumeSummary]:
    """Describe the volumes in or below the remote that `flags` name. One that is unreadable says why."""
    if depth < 0:
        raise UsageError("The depth cannot be negative. Give 0 or more.")
    top = load_settings(Path(os.devnull), flags).remotes[0]
    if top.is_directory and not os.path.isdir(top.url):
        raise Unreachable(f"{top.url} is not a directory. Check the path.")
    places = _in_directory(Path(top.url), depth) if top.is_directory else _in_bucket(top, depth)
    specs = [replace(top, url=f"{top.url}/{place}" if place else top.url) for place in sorted(places)]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(lambda spec: _summary(spec, flags), specs))


def _in_directory(top: Path, depth: int) -> Iterator[str]:
    """Unlike a listing of the remote, this passes over the directories that belong to other users."""
    for directory, folders, files in os.walk(top):
        parts = Path(directory).relative_to(top).parts
        if keys.MARKER in files and "/".join(parts).isprintable():
            yield "/".join(parts)
        if keys.MARKER in files or len(parts) >= depth:
            folders.clear()


def _in_bucket(top: RemoteSpec, depth: int) -> Iterable[str]:
    return markers_in(open_remote(top, retry_timeout=RETRY_TIMEOUT), depth)


def markers_in(remote: Remote, depth: int) -> Iterator[str]:
    """Yield the folders that have a marker, without listing all of a volume or of a folder too deep."""
    listing, passed, count = remote.list(), None, 0
    while each := next(listing, None):
        *folders, name = each.key.split("/")
        if passed and each.key.startswith(passed):
            if (count := count + 1) == _SKIP_AFTER:
                listing = remote.list("", passed[:-1] + "0")  # "0" is the character after "/".
        elif len(folders) > depth:
            passed, count = "/".join([*folders[: depth + 1], ""]), 0
        elif name == keys.MARKER and each.key.isprintable():
            yield "/".join(folders)
            if not folders:
                return
            passed, count = "/".join([*folders, ""]), 0


def _summary(spec: RemoteSpec, flags: Mapping[str, object]) -> VolumeSummary:
    try:
        with stores.opened(None, {**flags, "remote": [spec]}) as store:
            marker = roles.describe(primary(store), lambda _: None)
            if not (marker and marker.encrypted):  # The key is for the volumes that need one.
                store.keyring.source = None
            attach.catch_up(store, attach.open_volume(store, lambda _: None), lambda _: None)
            return replace(_with_writer(primary(store)), runs=_runs(store))
    except Locked:
        return VolumeSummary(url=spec.url, state="locked")
    except CkptfsError as error:
        return VolumeSummary(url=spec.url, state="unreadable", problem=str(error))


def _with_writer(repository: Repository) -> VolumeSummary:
    if role := roles.replica_role(repository):
        return VolumeSummary(url=repository.url, state="replica", replica_of=role.primary)
    if (holder := current_holder(repository)) is None:
        return VolumeSummary(url=repository.url, state="idle")
    is_live = time.time() < holder.renewed_at + holder.seconds
    state = "idle" if holder.released else "writing" if is_live else "expired"
    return VolumeSummary(
        url=repository.url, state=state, writer=holder.host, seen_at=as_datetime(int(holder.renewed_at))
    )


def _runs(store: Store) -> list[RunSummary]:
    members = defaultdict[str, list[reports.Checkpoint]](list)
    for checkpoint in reports.list_checkpoints(store):
        if checkpoint.state != "quarantined":
            members[checkpoint.run].append(checkpoint)
    found = []
    for run, listed in members.items():
        summary = RunSummary(
            run=run, path=None, checkpoints=len(listed), total_size=sum(c.size for c in listed)
        )
        with suppress(CkptfsError):  # It has no good checkpoint.
            newest = reports.latest(store, b"" if run == "." else os.fsencode(run), nested=False)
            summary = replace(
                summary,
                path=newest.path,
                step=newest.step,
                size=newest.size,
                saved_at=datetime.fromisoformat(newest.saved_at),
                metric=newest.main_metric,
                value=newest.metrics.get(newest.main_metric or ""),
            )
        found.append(summary)
    return found
