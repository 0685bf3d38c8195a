"""Restore the newest checkpoint as a new node would: from one remote, with no local data.

The remote is only read, and no lease is taken. The store, where there is one, gives its settings, says what
the remote ought to hold, and is told the result.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import VOLUME
from ckptfs.config.settings import Settings, load_settings
from ckptfs.data.read.check import bad_ranges
from ckptfs.errors import CkptfsError, Damaged, KeyRefused, UsageError
from ckptfs.model import show
from ckptfs.progress import Progress
from ckptfs.remote import RemoteSpec
from ckptfs.repository.snapshots import Snapshot
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.checkpoints import drill_history, reports
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.reports import Checkpoint
from ckptfs_lifecycle.monitor.objectives import objectives_of
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.tools.drill import load_command, scratch
from ckptfs_lifecycle.transfer import restorer


@dataclass
class Outcome:
    remote: str
    rto: float | None
    checkpoint: Checkpoint | None = None
    files: int = 0
    phases: dict[str, float] = field(default_factory=dict)
    """Seconds for each of metadata, restore, verify and load that was begun."""
    error: CkptfsError | None = None
    notes: list[str] = field(default_factory=list)
    load_output: str | None = None

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    @property
    def late(self) -> bool:
        return self.rto is not None and self.seconds > self.rto

    @property
    def problem(self) -> str | None:
        if self.error or not self.late:
            return str(self.error) if self.error else None
        return f"It took {format_duration(self.seconds)}, and the RTO is {format_duration(self.rto or 0)}."

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.phases[name] = time.monotonic() - started


def drill(
    own_store: Store | None,
    url: str | None,
    flags: Mapping[str, object],
    top: bytes = b"",
    *,
    scratch_dir: str | None = None,
    command: Sequence[str] = (),
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Drill `url`, by default the primary of `own_store`. Only wrong usage is raised."""
    settings = own_store.settings if own_store else load_settings(Path(os.devnull), flags)
    known = own_store.specs_in_use() if own_store else []
    spec = next((s for s in (*known, *settings.remotes) if url in (None, s.url)), None) or RemoteSpec(
        url or ""
    )
    parent = scratch.choose(scratch_dir, spec.url)
    outcome = Outcome(spec.url, objectives_of(settings).rto)
    ours = own_store if spec in known else None
    expected = ours and last_snapshot(ours.catalog)  # Before the remote is read, as saves may go on.
    try:
        with ExitStack() as stack:
            with outcome.phase("metadata"):
                store = stack.enter_context(_new_node(spec, settings, outcome, expected=bool(expected)))
                if expected:
                    _compare(store, expected, outcome, is_primary=spec == known[0])
                outcome.checkpoint = _newest(store, top, outcome)
            path = os.fsencode(outcome.checkpoint.path)
            copy = stack.enter_context(scratch.space(parent)) / os.path.basename(outcome.checkpoint.path)
            scratch.check_room(parent, outcome.checkpoint.size)
            with outcome.phase("restore"):
                outcome.files, _ = restorer.restore(store, path, copy, outcome.notes.append, progress)
            with outcome.phase("verify"):
                _verify(store, path, copy)
            if command:
                with outcome.phase("load"):
                    problem, outcome.load_output = load_command.load(command, copy, timeout or outcome.rto)
                outcome.error = CkptfsError(problem) if problem else None
    except UsageError:
        raise
    except CkptfsError as error:
        outcome.error = error
    if ours:
        _record(ours, outcome)
    return outcome


@contextmanager
def _new_node(spec: RemoteSpec, settings: Settings, outcome: Outcome, *, expected: bool) -> Iterator[Store]:
    flags = {"remote": [spec], "key": settings.key}  # A new node cannot borrow the key from a mount.
    with ExitStack() as stack:
        try:
            store = stack.enter_context(stores.reading(None, flags, outcome.notes.append))
        except KeyRefused:
            raise
        except UsageError as error:  # If the store has written to this remote, the URL is no typo.
            raise CkptfsError(str(error)) if expected else error from None
        layouts = settings.layouts + store.settings.layouts
        store.settings = replace(store.settings, layouts=layouts, read_timeout=settings.read_timeout)
        outcome.rto = outcome.rto or objectives_of(store.settings).rto
        yield store


def _compare(store: Store, expected: Snapshot, outcome: Outcome, *, is_primary: bool) -> None:
    """Fail if the remote has lost a snapshot. An older one restores well, so only the store can tell."""
    found = last_snapshot(store.catalog)
    if store.catalog.get(VOLUME) != expected.volume:
        raise Damaged("It holds another volume than the store's. Check the remote's address.")
    if found and found.key >= expected.key:
        return
    if is_primary:
        raise Damaged(f"It has lost {expected.key}. Run `ckptfs verify --repair` to write that again.")
    lag = f" by {format_duration(expected.time - found.time)}" if found else ""
    outcome.notes.append(f"The replica is behind the store{lag}.")


def _newest(store: Store, top: bytes, outcome: Outcome) -> Checkpoint:
    """Return the checkpoint that a job would resume from. Fail if a newer one has lost data."""
    bad = [c for c in reports.list_checkpoints(store, top) if c.state == "damaged" or c.nans]
    newest = reports.latest(store, top)
    for later in (c for c in bad if c.run == newest.run and _order(c) >= _order(newest)):
        name = show(later.path)
        if code_of(later.fault) is FaultCode.DAMAGED:
            raise Damaged(f"{name} is known to be damaged. Run `ckptfs verify --repair`, or `ckptfs heal`.")
        outcome.notes.append(f"{name} was passed over: {(later.fault or 'it has NaNs').rstrip('.')}.")
    return newest


def _order(checkpoint: Checkpoint) -> tuple[int, str]:
    return checkpoint.step or 0, checkpoint.saved_at


def _verify(store: Store, path: bytes, copy: Path) -> None:
    """Check the restored files. Their chunks were already checked as they arrived."""
    catalog = store.catalog
    generation = next(g for g in catalog.generations.at(path) if g.visible)
    for name, number in generation.versions().items():
        size = catalog.versions[number].size
        with (copy / os.fsdecode(name)).open("rb") as file:
            whole = os.fstat(file.fileno()).st_size == size
            if not whole or bad_ranges(file.fileno(), size, catalog.chunks.extents(number)):
                raise Damaged(
                    f"The copy of {show(name or path)} does not match its hashes. Check the scratch disk."
                )


def _record(store: Store, outcome: Outcome) -> None:
    found = outcome.checkpoint
    details = {
        "remote": outcome.remote,
        "path": found and found.path,
        "run": found and found.run,
        "error": outcome.error and str(outcome.error),
    }
    if outcome.remote.startswith(f"{store.path}/"):
        outcome.notes.append("The remote is inside the store, and would be lost with the node.")
    with suppress(OSError):  # The store's disk may be full, which is no fault of the remote.
        drill_history.record_drill(
            store, passed=outcome.error is None, seconds=outcome.seconds, details=details
        )
