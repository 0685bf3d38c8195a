"""The status as Prometheus metrics. A figure that is not known has no sample."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ckptfs.model import show
from ckptfs.repository.chunks import SAVING_CAUSES

_STATES = ("writing", "local", "durable", "damaged", "quarantined")
_OF_STORE = {
    "time": ("status_timestamp_seconds", "When these figures were taken."),
    "read_only": ("read_only", "1 if the mount is read-only."),
    "passthrough": ("passthrough", "1 if file data takes kernel passthrough."),
    "survives_node": ("survives_node", "1 if a remote lies outside the store."),
    "ok": ("ok", "1 if status --check passes."),
    "snapshot_time": ("snapshot_timestamp_seconds", "When the last snapshot was written."),
    "backlog": ("backlog_bytes", "Bytes in the tree that are not yet durable."),
    "backlog_eta": ("backlog_eta_seconds", "Expected time until the backlog is durable."),
    "upload_rate": ("upload_bytes_per_second", "Raw bytes made durable a second, in recent uploads."),
    "hot": ("hot_bytes", "Disk taken by hot files."),
    "hot_size": ("hot_limit_bytes", "The setting hot_size."),
    "set_aside": ("set_aside_bytes", "Disk taken by files in set-aside/, which only you delete."),
    "disk_free": ("disk_free_bytes", "Free space on the store's disk."),
}
_FLAGS = {
    "mount": ("mounted", "1 if the store is mounted."),
    "full": ("full", "1 while new files wait for room or are refused."),
    "fenced": ("fenced", "1 if another writer has taken the remote over."),
    "error": ("publish_failing", "1 if the mover has failed since it last published."),
    "maintenance_error": ("maintenance_failing", "1 if the last prune or gc failed."),
    "monitor_error": ("monitor_failing", "1 if the hook, the textfile or the endpoint is failing."),
}
_OF_WRITER = ("full", "fenced", "error", "maintenance_error", "writing", "local", "replica")
"""The flags, states and replicas that only the writer's store knows about."""
_OF_RUN = {
    "active": ("run_active", "1 if the run has work that is not durable."),
    "step": ("run_durable_step", "The step of the newest good durable checkpoint."),
    "time": ("run_recovery_point_timestamp_seconds", "When that checkpoint was saved."),
    "age": ("run_recovery_point_age_seconds", "How long ago that checkpoint was saved."),
    "at_risk": ("run_at_risk_seconds", "Work that losing the node would lose. 0 for an idle run."),
    "rpo_met": ("run_rpo_met", "1 if the run meets the RPO."),
    "waiting": ("run_waiting_checkpoints", "Newer checkpoints that are not yet durable."),
    "last_save": ("run_last_save_timestamp_seconds", "When the last save became whole."),
    "size": ("run_last_save_bytes", "The size of the last save."),
    "interval": ("run_save_interval_seconds", "Median time between recent saves."),
    "save_seconds": ("run_save_duration_seconds", "Median duration of recent saves."),
    "save_rate": ("run_save_bytes_per_second", "Median throughput of recent saves."),
    "seconds_to_durable": ("run_time_to_durable_seconds", "Median time from whole to durable."),
}
_OF_DRILL = {
    "at": ("drill_timestamp_seconds", "When the last drill ended."),
    "passed": ("drill_passed", "1 if the last drill passed."),
    "seconds": ("drill_duration_seconds", "How long the last drill took."),
}


class _Status(Collector):
    def __init__(self, found: Mapping[str, Any]) -> None:
        self._found = found
        self._store = show(found["store"])

    def _one(self, name: str, help: str, value: float | None) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"ckptfs_{name}", help, labels=["store"])
        if value is not None:
            family.add_metric([self._store], value)
        return family

    def _each(
        self, name: str, help: str, label: str, values: Iterable[tuple[str, float | None]]
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"ckptfs_{name}", help, labels=["store", label])
        for key, value in {show(key): value for key, value in values}.items():
            if value is not None:
                family.add_metric([self._store, key], value)
        return family

    def collect(self) -> Iterator[GaugeMetricFamily]:
        found, one, each = self._found, self._one, self._each
        savings, objectives, replicas = found["savings"], found["objectives"], found["replicas"]
        yield from (one(*words, found[key]) for key, words in _OF_STORE.items())
        unseen = _OF_WRITER if found["backlog"] is None else ()

        def known(name: str, value: float) -> float | None:
            """Hide a zero that only means that this store, which is not the writer, cannot see the figure."""
            return None if name in unseen and not value else value

        yield from (one(*words, known(key, bool(found[key]))) for key, words in _FLAGS.items())
        yield from (one(*words, (found["drill"] or {}).get(key)) for key, words in _OF_DRILL.items())
        for key, words in _OF_RUN.items():
            yield each(*words, "run", ((run["run"], run[key]) for run in found["runs"]))
        yield one("raw_bytes", "What is stored, before it was shrunk.", savings["raw"])
        yield one("stored_bytes", "What is stored, after it was shrunk.", savings["stored"])
        yield each("saved_bytes", "Bytes saved, by cause.", "cause", ((c, savings[c]) for c in SAVING_CAUSES))
        counts = ((state, known(state, found["checkpoints"].get(state, 0))) for state in _STATES)
        yield each("checkpoints", "Checkpoints, by state.", "state", counts)
        limits = ((kind, objectives[kind]) for kind in ("rpo", "rto"))
        yield each("objective_seconds", "The objectives that are set.", "objective", limits)
        met = ((kind, objectives[f"{kind}_met"]) for kind in ("rpo", "rto"))
        yield each("objective_met", "1 if the objective is met.", "objective", met)
        lags = ((replica["url"], replica["lag"]) for replica in replicas)
        yield each("replica_lag_seconds", "How far a replica is behind the primary.", "remote", lags)
        errors = ((replica["url"], known("replica", bool(replica["error"]))) for replica in replicas)
        yield each("replica_failing", "1 if the last copy to a replica failed.", "remote", errors)


def registry_of(found: Mapping[str, Any]) -> CollectorRegistry:
    """`found` is what `status` returns."""
    registry = CollectorRegistry()
    registry.register(_Status(found))
    return registry


def exposition(found: Mapping[str, Any]) -> bytes:
    return generate_latest(registry_of(found))


def write_textfile(path: Path, registry: CollectorRegistry) -> None:
    """Replace the file atomically, with a mode that lets another user's exporter read it from the start."""
    with TemporaryDirectory(prefix=".ckptfs-", dir=path.parent) as private:
        draft = Path(private, "metrics")
        write_to_textfile(str(draft), registry)
        draft.chmod(0o644)
        draft.replace(path)
