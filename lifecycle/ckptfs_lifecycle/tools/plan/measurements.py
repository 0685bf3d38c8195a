"""The inputs of a plan that a store knows: from its history, and from its configuration."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median

from ckptfs.config.retention import Policy
from ckptfs.config.settings import Settings
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drill_history, history, job_history
from ckptfs_lifecycle.checkpoints.history import Save
from ckptfs_lifecycle.checkpoints.job_history import Start
from ckptfs_lifecycle.checkpoints.policy import policy_for
from ckptfs_lifecycle.checkpoints.reports import list_checkpoints
from ckptfs_lifecycle.tools.plan.inputs import ASSUMED, CONFIG, HISTORY, Value

_RECENT = 50
Measured = Iterator[tuple[str, Value]]


def from_settings(settings: Settings) -> dict[str, Value]:
    usual = Settings()
    return {
        name: Value(value := getattr(settings, name), ASSUMED if value == getattr(usual, name) else CONFIG)
        for name in ("grace", "lease_time")
    }


def from_store(
    store: Store, top: bytes, nodes: Value | None = None
) -> tuple[str | None, dict[str, Value], Policy | None]:
    """Return the name, inputs and policy of the run at or below `top` that saved last.

    For a plan with `nodes`, the rates that a cluster reached together are shared out among its nodes.
    """
    list_checkpoints(store, top)  # This validates what has changed, and refuses a missing path.
    everything = history.saves(store, top)
    run = everything[-1].run if everything else None
    saves = [save for save in everything if save.run == run and save.size][-_RECENT:]
    specs, savings = store.specs_in_use(), store.catalog.chunks.savings()
    known = from_settings(store.settings) | {"copies": Value(len(specs), CONFIG, "the store's remotes")}
    if specs[0].bandwidth:
        known["bandwidth"] = Value(specs[0].bandwidth, CONFIG, "the remote's limit")
    if savings.raw and savings.stored:
        known["ratio"] = Value(savings.stored / savings.raw, HISTORY, "all that the volume stores")
    known |= from_saves(saves, known["ratio"].number if "ratio" in known else 1)
    if nodes and store.catalog.shared:
        count = sum(node.is_live and node.mounted for node in store.catalog.nodes.all()) or nodes.number
        for name in ("disk_speed", "bandwidth"):
            if (rate := known.get(name)) and rate.source == HISTORY:
                known[name] = Value(rate.number / count, HISTORY, f"{rate.detail}, over {count:g} nodes")
    alive_at = time.time() if store.is_mounted else everything[-1].whole_at if everything else 0
    known |= from_starts(job_history.starts(store), alive_at)
    drill = drill_history.last_drill(store)
    if drill and drill.passed and run is not None and drill.details.get("run") == run:
        known["restore_time"] = Value(drill.seconds, HISTORY, "the last drill")
    return run, known, policy_for(run or ".", store.settings.retention)


def _median(name: str, numbers: Sequence[float], of: str) -> Measured:
    """Yield an input as the median of its measurements, so that one outage or pause does not distort it."""
    if numbers := [number for number in numbers if number > 0]:
        detail = f"one {of}" if len(numbers) == 1 else f"median of {len(numbers)} {of}s"
        yield name, Value(median(numbers), HISTORY, detail)


def from_saves(saves: Sequence[Save], ratio: float) -> Measured:
    """Measure inputs from saves. Checkpoints of one step, such as `9.ckpt` and `last.ckpt`, are one."""
    steps = [list(same) for _, same in groupby(saves, lambda s: s.step if s.step is not None else s)]
    firsts = [step[0] for step in steps]
    yield from _median("size", [sum(save.size for save in step) for step in steps], "save")
    yield from _median("save_time", [sum(s.save_seconds or 0 for s in step) for step in steps], "save")
    yield from _median("disk_speed", [s.size / s.save_seconds for s in saves if s.save_seconds], "save")
    yield from _median("interval", [b.whole_at - a.whole_at for a, b in pairwise(firsts)], "gap")
    numbers = [save.step for save in firsts if save.step is not None]
    yield from _median("steps_per_save", [b - a for a, b in pairwise(numbers)], "gap")
    rates = [save.size * ratio / save.upload_seconds for save in saves if save.upload_seconds]
    yield from _median("bandwidth", rates, "upload")


def from_starts(starts: Sequence[Start], alive_at: float) -> Measured:
    """Measure failures and restarts from the history of jobs and mounts.

    A job failed if it exited with an error, or never ended and the store was mounted again.
    Where no job went through `ckptfs run`, every mount after the first is taken for a failure.
    """
    jobs = [start for start in starts if start.kind == "job"]
    mounts = [start.at for start in starts if start.kind == "mount"]
    if not jobs:
        if len(mounts) > 1 and (span := max(alive_at, mounts[-1]) - mounts[0]) > 0:
            yield "mtbf", Value(span / (len(mounts) - 1), HISTORY, f"the time between {len(mounts)} mounts")
        return
    running, failures, gaps = 0.0, 0, []
    for job in jobs:
        remounted = next((at for at in mounts if at > job.at), None)
        running += max(0, (job.ended_at or remounted or alive_at) - job.at)
        failures += bool(job.code or (job.ended_at is None and remounted))
        if job.code and job.ended_at:
            gaps += [later.at - job.ended_at for later in jobs if later.at > job.ended_at][:1]
    if failures and running:
        yield "mtbf", Value(running / failures, HISTORY, f"{failures} of {len(jobs)} jobs failed")
    yield from _median("restart", gaps, "restart")
