"""Gather what `status` shows. The metrics and the hook's events are made from the same values."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import (
    ENCRYPTED,
    ERROR,
    FENCED,
    FULL,
    MAINTENANCE_ERROR,
    MONITOR_ERROR,
    MOUNT,
    OBJECTIVES,
    PROGRESS,
    VOLUME,
    WROTE,
)
from ckptfs.errors import CkptfsError, DeclaredDead, Unreachable
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.lease import current_holder
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, open_repository
from ckptfs.store.store import Store
from ckptfs.store.unreadable import unreadable
from ckptfs_lifecycle.checkpoints import drill_history, history, ranking
from ckptfs_lifecycle.checkpoints.reports import Checkpoint, describe_all
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.monitor import problems
from ckptfs_lifecycle.monitor.objectives import Objectives, objectives_of
from ckptfs_lifecycle.monitor.runs import runs, upload_rate
from ckptfs_lifecycle.publish.open_files import still_open
from ckptfs_lifecycle.publish.sync import backlog
from ckptfs_lifecycle.replication.replicator import lags

_IDLE_OR_NOT = dict.fromkeys(("active", "at_risk", "waiting"))
"""What only the writer knows of a run."""


def _disk_taken(top: Path) -> int:
    total = 0
    for directory, _, names in os.walk(top):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(f"{directory}/{name}").st_blocks * 512
    return total


def status(store: Store, *, remote_alone: bool = False, ask_lease: bool = False) -> dict[str, Any]:
    """Return the JSON of `status`. With `remote_alone` the store is temporary, so its disk is left out.

    `ask_lease` costs requests to the remote, which a mount's monitor must not wait for.
    """
    found: dict[str, Any] = {
        **_of_store(store),
        "set_aside": _disk_taken(store.hot_files.set_aside_dir),
        "writer": None,
    }
    if not _sees_backlog(store, found):
        found |= dict.fromkeys(("backlog", "backlog_eta", "writing"))
        found["runs"] = [run if run["active"] else run | _IDLE_OR_NOT for run in found["runs"]]
        found["replicas"] = [{"url": each["url"], "lag": None, "error": None} for each in found["replicas"]]
        found["writer"] = _writer(store) if ask_lease else None
    return found | dict.fromkeys(("hot", "hot_size", "disk_free", "set_aside") if remote_alone else ())


def _sees_backlog(store: Store, found: dict[str, Any]) -> bool:
    """Whether this store knows the backlog: it is the writer, or was one and may still have files."""
    return bool(found["backlog"] or (store.catalog.get(WROTE) and not found["read_only"]))


def _writer(store: Store) -> dict[str, Any] | None:
    """Return who has the primary's lease or had it last, or None if the remote does not say."""
    with suppress(CkptfsError):
        holder = current_holder(
            open_repository(store, store.specs_in_use()[0], retry_timeout=SHORT_RETRY_TIMEOUT)
        )
        if holder and holder.store:
            return {
                "host": holder.host,
                "renewed_at": holder.renewed_at,
                "lease_time": holder.seconds,
                "released": holder.released,
            }
    return None


def _of_store(store: Store) -> dict[str, Any]:
    catalog = store.catalog
    with suppress(Unreachable, OSError):  # In an outage or on a full disk, say what is known.
        survey(store)
    mount = catalog.get(MOUNT) if store.is_mounted else None
    remotes, hot = [spec.url for spec in store.specs_in_use()], _disk_taken(store.hot_files.dir)
    with catalog.read():
        snapshot, saves, waiting = last_snapshot(catalog), history.saves(store), backlog(store)
        every = ranking.checkpoints(catalog.generations.under())
        described = describe_all(store, [g for g in every if g.state is not State.DELETED])
        rate = upload_rate(saves)
        return {
            "time": (now := time.time()),
            "store": str(store.path),
            "volume": catalog.get(VOLUME),
            "encrypted": catalog.get(ENCRYPTED),
            "mount": mount and mount["directory"],
            "pid": mount and mount["pid"],
            "read_only": bool(mount and mount["read_only"]),
            "passthrough": bool(mount and not mount["no_passthrough"]),
            "why_no_passthrough": mount and mount["no_passthrough"],
            "remotes": remotes,
            "survives_node": not all(_is_inside(store, url) for url in remotes),
            "replicas": lags(store),
            "catalog": catalog.server and catalog.server.address,
            "nodes": _nodes(store),
            "snapshot_time": snapshot and snapshot.time,
            "backlog": waiting,
            "backlog_eta": _eta(store, waiting, rate),
            "upload_rate": rate,
            "writing": [os.fsdecode(path) for path in still_open(store)] if mount else [],
            "hot": hot,
            "hot_size": store.settings.hot_size,
            "disk_free": shutil.disk_usage(store.path).free,
            "checkpoints": dict(Counter(checkpoint.state for checkpoint in described.values())),
            "savings": catalog.chunks.savings()._asdict(),
            **_recovery(store, every, described, saves, now),
            "full": catalog.get(FULL),
            "maintenance_error": catalog.get(MAINTENANCE_ERROR),
            "monitor_error": mount and catalog.get(MONITOR_ERROR),
            "fenced": catalog.get(FENCED) or (mount and _declared_dead(store)),
            "error": catalog.get(ERROR),
        }


def _nodes(store: Store) -> list[dict[str, Any]]:
    catalog = store.catalog
    nodes = catalog.nodes.all()
    backlogs = catalog.nodes.backlogs() if nodes else {}
    leader = next((node for node in nodes if node.is_live and node.mounted), None)
    with catalog.read() as tx:
        return [
            {
                "id": node.id,
                "host": node.host,
                "state": "leading" if node == leader else node.state,
                "self": node.id == catalog.node,
                "silent": node.silent,
                "backlog": backlogs.get(node.id, 0),
                "error": tx.get(ERROR, node=node.id) or tx.get(FULL, node=node.id),
            }
            for node in nodes
        ]


def _declared_dead(store: Store) -> str | None:
    try:
        store.catalog.nodes.check()
    except DeclaredDead as error:
        return str(error)
    return None


def _is_inside(store: Store, url: str) -> bool:
    return Path(url).is_absolute() and Path(url).is_relative_to(store.path)


def _eta(store: Store, waiting: int, rate: float | None) -> float | None:
    """Estimate the seconds until the backlog is durable. None if nothing is uploading, or ever has."""
    if not waiting:
        return 0.0
    if not (rate and store.is_mounted) or store.catalog.get(ERROR) or store.catalog.get(FENCED):
        return None
    done: int = (store.catalog.get(PROGRESS) or [0])[0]
    return max(0, waiting - done) / rate


def _stuck_files(store: Store) -> dict[bytes, str]:
    """Return the files that cannot be uploaded, by path, each with the reason."""
    catalog = store.catalog
    causes = {v.id: "it was lost before it was uploaded" for v in catalog.versions.lost()}
    causes |= dict.fromkeys(unreadable(catalog), "the disk cannot read it")
    return {paths[0]: causes[version] for version, paths in catalog.tree.paths_of_versions(causes).items()}


def _objectives(store: Store) -> Objectives:
    """Return the objectives in force. A mount may have them from variables that this process lacks."""
    own = objectives_of(store.settings)
    mounts = Objectives(*(store.is_mounted and store.catalog.get(OBJECTIVES)) or ())
    return Objectives(own.rpo or mounts.rpo, own.rto or mounts.rto)


def _recovery(
    store: Store,
    generations: Sequence[Generation],
    described: dict[int, Checkpoint],
    saves: Sequence[history.Save],
    now: float,
) -> dict[str, Any]:
    visible = {id: each for id, each in described.items() if each.state != State.QUARANTINED}
    objectives, drill = _objectives(store), drill_history.last_drill(store)
    every = runs(store, generations, visible, saves, now)
    found = [
        *problems.missed_by_runs(objectives.rpo, every),
        *problems.missed_by_drill(objectives.rto, drill),
        *problems.damage(visible.values()),
        *problems.stuck_files(_stuck_files(store), visible.values()),
    ]
    if doubt := store.volume_settings.problem:
        found.append(problems.Problem("damaged", doubt))
    if _is_inside(store, store.specs_in_use()[0].url):
        outside = [replica for replica in lags(store) if not _is_inside(store, replica["url"])]
        found += problems.missed_by_place(objectives, outside)
    missed = {(problem.kind, problem.run) for problem in found}
    kinds = {kind for kind, _ in missed}

    # A store that only reads the remote cannot see the writer's backlog. A mount that has just come up is
    # not recorded in this transaction.
    follows = store.is_mounted and store.catalog.get(MOUNT).get("read_only")
    no_miss = True if objectives.rpo and store.catalog.get(WROTE) and not follows else None

    def rpo_met(run: str) -> bool | None:
        return no_miss if missed.isdisjoint({("rpo", run), ("rpo", None)}) else False

    return {
        "objectives": {
            **objectives._asdict(),
            "rpo_met": False if "rpo" in kinds else no_miss,
            "rto_met": False if "rto" in kinds else True if objectives.rto and drill else None,
        },
        "runs": [asdict(run) | {"rpo_met": rpo_met(run.run)} for run in every],
        "drill": drill and drill._asdict(),
        "unsound": [asdict(each) for each in described.values() if each.state in ("damaged", "quarantined")],
        "problems": [problem._asdict() for problem in found],
        "ok": not found,
    }
