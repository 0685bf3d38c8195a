"""What `ls`, `show` and `latest` say."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from ckptfs.catalog.generations import Generation, State
from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.model import lineage, show
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.guard import follows_newest
from ckptfs_lifecycle.checkpoints.survey import survey


@dataclass(frozen=True)
class Checkpoint:
    path: str
    run: str
    step: int | None
    size: int
    state: str
    """writing, local, durable, damaged, quarantined; or deleted, where those were asked for."""
    layout: str
    time: str
    metrics: dict[str, float]
    nans: int
    pinned: bool
    fault: str | None


@dataclass(frozen=True)
class File:
    path: str
    size: int
    hot: bool
    durable: bool
    damaged: bool
    nans: int
    sha256: str | None


def describe(store: Store, generation: Generation) -> Checkpoint:
    facts, found = generation.facts, ranking.health(store.catalog, generation)
    if not generation.visible:
        state = generation.state.value
    elif found.damaged:
        state = "damaged"
    elif generation.state is State.PARTIAL:
        state = "writing" if facts.writing or facts.staging or _is_fresh(store, generation) else "damaged"
    else:
        state = "durable" if ranking.is_durable(store.catalog, generation) else "local"
    saved = datetime.fromtimestamp(generation.mtime / 1e9, UTC).isoformat(timespec="seconds")
    fault = facts.fault or ("a file in it is damaged" if found.damaged else None)
    path, run = os.fsdecode(generation.path), os.fsdecode(generation.run) or "."
    return Checkpoint(
        path,
        run,
        facts.step,
        facts.size,
        state,
        facts.layout,
        saved,
        facts.metrics,
        found.nans,
        facts.pinned,
        fault,
    )


def _is_fresh(store: Store, generation: Generation) -> bool:
    changed = max((entry.ctime for entry in generation.files.values()), default=0) / 1e9
    return datetime.now(UTC).timestamp() - changed < store.settings.settle_time


def _under(store: Store, path: bytes) -> list[Generation]:
    """The checkpoints at or below `path`, or the one around it."""
    with suppress(Unreachable):  # Then say what is known.
        survey(store)
    generations = store.catalog.generations
    found = generations.under(path) + [g for above in lineage(path)[:-1] for g in generations.at(above)]
    if not found and store.catalog.tree.resolve(path) is None:
        raise UsageError(f"There is no {show(path)} in this volume. `ckptfs ls` lists its checkpoints.")
    return sorted(ranking.checkpoints(found), key=lambda g: (g.run, ranking.by_step(g)))


def list_checkpoints(store: Store, path: bytes = b"", *, deleted: bool = False) -> list[Checkpoint]:
    return [describe(store, g) for g in _under(store, path) if (g.state is State.DELETED) == deleted]


def latest(store: Store, run: bytes = b"") -> Checkpoint:
    """The newest good checkpoint of a run, by step; of several runs or series, the one saved last."""
    good = [g for g in _under(store, run) if g.visible and ranking.is_good(store.catalog, g)]
    heads = [max(series, key=ranking.by_step) for series in ranking.in_series(good)]
    if not heads:
        raise CkptfsError(f"There is no good checkpoint in {show(run)}. `ckptfs ls` says why.")
    # `last.pt` is written just after the numbered file that it copies, and says less.
    numbered = [g for g in heads if not follows_newest(os.path.basename(g.path))]
    newest = max(heads, key=ranking.by_time)
    twins = [g for g in numbered if g.run == newest.run and g.facts.step == newest.facts.step is not None]
    return describe(store, max(twins or [newest], key=ranking.by_time))


def details(store: Store, path: bytes) -> tuple[Checkpoint, list[File]]:
    """One checkpoint with its files: the visible one at `path`, else the last that was there."""
    history = [g for g in _under(store, path) if g.path in lineage(path)]
    if not history:
        raise UsageError(f"{show(path)} is not a checkpoint. `ckptfs ls` lists them.")
    generation = max(history, key=lambda g: (g.visible, g.state_at))
    files = []
    for name, number in sorted(generation.versions().items()):
        v = store.catalog.versions[number]
        flags = bool(v.hot and v.complete), bool(v.durable), bool(v.damaged)
        name = name or os.path.basename(generation.path)
        files.append(File(os.fsdecode(name), v.size, *flags, v.nans, v.sha256.hex() if v.sha256 else None))
    return describe(store, generation), files
