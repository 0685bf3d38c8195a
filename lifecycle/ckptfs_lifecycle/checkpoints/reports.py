"""What `ls`, `show` and `latest` say."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from ckptfs.catalog.state import HAD_BAD_CHUNKS
from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.model import Entry, as_text, join, lineage, show, within
from ckptfs.repository import records
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.judgement import Rounding, Verdict
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import metrics, ranking
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of
from ckptfs_lifecycle.checkpoints.finding import no_such_path
from ckptfs_lifecycle.checkpoints.finished import save_of
from ckptfs_lifecycle.checkpoints.losses import is_in_a_remote, is_lost
from ckptfs_lifecycle.checkpoints.resume import resume_point
from ckptfs_lifecycle.checkpoints.survey import survey

_ONLY_HERE = "the remote has lost a part of it; run `ckptfs verify --repair`"


@dataclass(frozen=True)
class Checkpoint:
    path: str
    run: str
    step: int | None
    size: int
    state: str
    """writing, local, durable, damaged, quarantined, archived; or deleted, where those were asked for."""
    layout: str
    saved_at: str
    metrics: dict[str, float]
    nans: int
    pinned: bool
    fault: str | None
    verdict: str = Verdict.FINISHED.value
    """finished, unconfirmed or broken."""
    reason: str = ""
    """Why it has that verdict, in plain words."""
    main_metric: str | None = None
    """The name of the metric that says most about its run."""
    rolled_back: bool = False
    save: int = 0
    """Tells apart the saves that were at one path."""
    rounded_bits: int | None = None
    """The bits of mantissa that retention has left in Adam's moments. None if they are exact."""
    rounded_masters: bool = False
    """Retention has made its fp32 masters equal to their bf16 copy."""

    @property
    def rounding(self) -> str:
        """What was rounded, in words. It is empty for an exact checkpoint."""
        return str(Rounding(self.rounded_bits or 0, self.rounded_masters))


@dataclass(frozen=True)
class File:
    path: str
    size: int
    hot: bool
    durable: bool
    damaged: bool
    nans: int
    sha256: str | None


def describe_all(store: Store, generations: Sequence[Generation]) -> dict[int, Checkpoint]:
    """Describe these generations, by id and in the order given."""
    with store.catalog.read():
        healths = ranking.healths(store.catalog, generations)
        return {g.id: describe(store, g, healths[g.id]) for g in generations}


def describe(store: Store, generation: Generation, known: ranking.Health | None = None) -> Checkpoint:
    info, found = generation.info, known or ranking.health(store.catalog, generation)
    if not generation.visible:
        state = "archived" if generation.is_archived else generation.state.value
    elif found.damaged or code_of(info.fault) is FaultCode.UNREADABLE:
        state = "damaged"
    elif generation.state is State.PARTIAL:
        state = "writing" if _may_be_in_progress(store, generation) else "damaged"
    else:
        state = "durable" if _is_durable(store, generation, found) else "local"
    saved = datetime.fromtimestamp(generation.saved_at / 1e9, UTC).isoformat(timespec="seconds")
    fault = info.fault or (FaultCode.DAMAGED.value if found.damaged else None)
    if generation.is_archived and not (fault or ranking.is_durable(store.catalog, generation, found)):
        fault = "it is not yet uploaded"
    path, run = os.fsdecode(generation.path), as_text(generation.run)
    rounding = generation.rounding or Rounding()
    return Checkpoint(
        path,
        run,
        info.step,
        info.size,
        state,
        info.layout,
        saved,
        info.metrics,
        found.nans,
        info.pinned,
        fault,
        *_verdict(generation, is_damaged=found.damaged),
        metrics.main_metric([info.metrics], run, store.settings.retention),
        bool(info.rolled_back),
        save_of(generation),
        rounding.bits or None,
        rounding.masters,
    )


def _verdict(generation: Generation, *, is_damaged: bool) -> tuple[str, str]:
    known, fault = generation.evidence, generation.info.fault
    if is_damaged or code_of(fault) is FaultCode.UNREADABLE:
        return Verdict.BROKEN.value, FaultCode.DAMAGED.value if is_damaged else str(fault)
    if not known.reason:
        verdict = Verdict.UNCONFIRMED if fault else Verdict.FINISHED
        return verdict.value, fault or "an earlier version of ckptfs found it whole"
    is_slimmed = known.lacks and known.lacks not in known.reason and known.verdict is Verdict.FINISHED
    return known.verdict.value, f"{known.reason}; {known.lacks}" if is_slimmed else known.reason


def _is_durable(store: Store, generation: Generation, found: ranking.Health) -> bool:
    """Whether the remote has the generation, or else equal versions of all its files.

    A file that was published while its close() waited gets a second, equal version when it is released.
    """
    catalog = store.catalog

    def is_published(path: bytes, entry: Entry) -> bool:
        record = catalog.published.get(records.path_key(path))
        there = records.decode_entry(record) if record else None
        if there is None or there.version is None or there.mtime != entry.mtime:
            return False
        old, new = catalog.versions[there.version], catalog.versions[entry.version]
        return old == new or (old.size == new.size and catalog.versions.share_a_file(old.id, new.id))

    with catalog.read():
        return ranking.is_durable(catalog, generation, found) or all(
            is_published(join(generation.path, name), generation.files[name])
            for name in generation.versions()
        )


def _may_be_in_progress(store: Store, partial: Generation) -> bool:
    known = partial.evidence
    is_fresh = datetime.now(UTC).timestamp() - partial.changed_at < store.settings.settle_time
    if known.ending is Ending.RUNNING and known.verdict is Verdict.UNCONFIRMED and known.seen:
        return True
    is_over = known.ending in (Ending.WELL, Ending.FAILED, Ending.UNKNOWN)
    return partial.info.writing or partial.info.staging or (is_fresh and not is_over)


def generations_under(store: Store, path: bytes) -> list[Generation]:
    """Survey, and return the checkpoints at or below `path`, or the one around it."""
    with suppress(Unreachable):  # Then say what is known.
        survey(store)
    generations = store.catalog.generations
    found = generations.under(path) + [g for above in lineage(path)[:-1] for g in generations.at(above)]
    if not found and store.catalog.tree.resolve(path) is None:
        raise no_such_path(path)
    return sorted(ranking.checkpoints(found), key=lambda g: (g.run, ranking.by_step(g)))


def list_checkpoints(store: Store, path: bytes = b"", *, deleted: bool = False) -> list[Checkpoint]:
    """Describe the checkpoints under `path`, or the `deleted` ones. Archived ones are in both lists."""
    wanted = [
        g for g in generations_under(store, path) if (g.state is State.DELETED) == deleted or g.is_archived
    ]
    found = _with_main_metrics(store, describe_all(store, wanted))
    has_bad_chunks, lost = store.catalog.get(HAD_BAD_CHUNKS), FaultCode.DAMAGED.value
    for g in wanted:
        state = found[g.id].state
        if (state == "local" or (state == "durable" and has_bad_chunks)) and is_lost(store, g):
            found[g.id] = replace(found[g.id], state="damaged", fault=lost, verdict="broken", reason=lost)
        elif state == "durable" and has_bad_chunks and _is_only_here(store, g):
            found[g.id] = replace(found[g.id], state="local", fault=_ONLY_HERE)
    return list(found.values())


def _with_main_metrics(store: Store, found: dict[int, Checkpoint]) -> dict[int, Checkpoint]:
    """Choose one metric for each run, so that its checkpoints can be compared."""
    recorded = defaultdict[str, list[dict[str, float]]](list)
    for checkpoint in found.values():
        recorded[checkpoint.run].append(checkpoint.metrics)
    main = {run: metrics.main_metric(each, run, store.settings.retention) for run, each in recorded.items()}
    return {id: replace(checkpoint, main_metric=main[checkpoint.run]) for id, checkpoint in found.items()}


def _is_only_here(store: Store, generation: Generation) -> bool:
    marked = store.catalog.chunks.with_bad_extents(set(generation.versions().values()))
    return any(
        store.catalog.versions[version].hot and not is_in_a_remote(store, version) for version in marked
    )


def latest(store: Store, run: bytes = b"", *, nested: bool = True) -> Checkpoint:
    """Return the good checkpoint that a job would resume from.

    Of several runs, the one saved last counts, unless those that are `nested` in this one are left out.
    """
    shown = [
        g
        for g in generations_under(store, run)
        if g.visible and (not ranking.is_thinned(g) or within(run, g.run))
    ]
    shown = [g for g in shown if nested or g.run == run]

    def good(generation: Generation) -> bool:
        return ranking.is_good(store.catalog, generation) and not is_lost(store, generation)

    if (point := resume_point(store, shown, good)) is None:
        raise CkptfsError(f"There is no good checkpoint in {show(run)}. `ckptfs ls` says why.")
    return describe(store, point)


def generation_at(store: Store, path: bytes) -> Generation:
    """Return the visible checkpoint at or around `path`, else the last that was there."""
    history = [g for g in generations_under(store, path) if g.path in lineage(path)]
    if not history:
        raise UsageError(f"{show(path)} is not a checkpoint. `ckptfs ls` lists them.")
    return max(history, key=lambda g: (g.visible, g.is_archived, g.state_at))


def details(store: Store, path: bytes) -> tuple[Checkpoint, list[File]]:
    """Describe the checkpoint at or around `path`, and each of its files."""
    generation, files = generation_at(store, path), []
    for name, number in sorted(generation.versions().items()):
        v = store.catalog.versions[number]
        flags = bool(v.hot and v.complete), bool(v.durable), bool(v.damaged)
        name = name or os.path.basename(generation.path)
        sha256 = v.sha256 if v.size else hashlib.sha256().digest()  # An empty file is never uploaded.
        files.append(File(os.fsdecode(name), v.size, *flags, v.nans, sha256.hex() if sha256 else None))
    return describe(store, generation), files
