"""The status command."""

import sys
import time
from contextlib import suppress
from typing import Any

import click

from ckptfs.errors import UsageError
from ckptfs.text.units import format_duration, format_size, parse_duration, parse_named
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import describe_savings, print_document, print_json, print_table, say
from ckptfs_cli.target import Target

_MAX_IDLE_RUNS = 20
_NOT_KNOWN = "not known here, only where the volume is written"
_ACTIVITY = {True: "active", False: "idle", None: "not known"}
_RUN_HEADER = (
    "RUN",
    "STATE",
    "DURABLE STEP",
    "AGE",
    "AT RISK",
    "WAITING",
    "SAVE",
    "THROUGHPUT",
    "TO DURABLE",
)


def _span(seconds: float | None) -> str | None:
    if seconds is not None and 0 < seconds < 0.1:
        return f"{max(1, round(seconds * 1000))} ms"
    return None if seconds is None else format_duration(seconds)


def _ago(found: dict[str, Any], moment: float | None) -> str | None:
    return f"{format_duration(max(0, round(found['time'] - moment)))} ago" if moment else None


def _replica(found: dict[str, Any], *, seen: bool) -> str:
    lag, unknown = found["lag"], "not yet copied" if seen else _NOT_KNOWN
    state = unknown if lag is None else f"{format_duration(lag)} behind" if lag else "up to date"
    return f"{found['url']} ({state}) {found['error'] or ''}"


def _mount(found: dict[str, Any]) -> str:
    data_path = "passthrough" if found["passthrough"] else f"no passthrough, as {found['why_no_passthrough']}"
    return f"{found['mount']} ({'read-only, ' * found['read_only']}{data_path})"


def _backlog(found: dict[str, Any]) -> str:
    if found["backlog"] is None:
        return _NOT_KNOWN
    size, eta = format_size(found["backlog"]), found["backlog_eta"]
    if not found["backlog"]:
        return size
    if eta is None:
        return f"{size} (no estimate)"
    return f"{size} (about {format_duration(eta)} at {format_size(found['upload_rate'])}/s)"


def _writer(found: dict[str, Any]) -> str:
    if not (writer := found["writer"]):
        return "not known"
    seen = _ago(found, writer["renewed_at"])
    if writer["released"]:
        return f"none ({writer['host']} released the lease {seen})"
    overdue = found["time"] - writer["renewed_at"] > writer["lease_time"]
    return f"{writer['host']} (last seen {seen}{', so its lease seems to have run out' * overdue})"


def _hot(found: dict[str, Any]) -> str:
    limit = "" if found["hot_size"] is None else f" of {format_size(found['hot_size'])}"
    return f"{format_size(found['hot'])}{limit} ({format_size(found['disk_free'])} free on the disk)"


def _objectives(found: dict[str, Any]) -> str:
    words = {True: "met", False: "MISSED"}
    unknown = {"rpo": "known only where the volume is written", "rto": "not yet measured by `ckptfs drill`"}
    goals = {"rpo": "lose at most {} of work", "rto": "restore within {}"}
    named = [
        f"{goals[kind].format(format_duration(found[kind]))} "
        f"({kind.upper()}, {words.get(found[f'{kind}_met'], unknown[kind])})"
        for kind in unknown
        if found[kind]
    ]
    return ", ".join(named) or "none set"


def _drill(found: dict[str, Any]) -> str:
    drill = found["drill"]
    outcome = f"passed in {format_duration(drill['seconds'])}" if drill["passed"] else "failed"
    return f"{outcome}, {_ago(found, drill['at'])}"


def _rows(found: dict[str, Any]) -> list[tuple[str, object]]:
    warning = "" if found["survives_node"] else " (inside the store: it will not survive the node)"
    has_store, sees_backlog = found["hot"] is not None, found["backlog"] is not None
    counts = ", ".join(f"{count} {state}" for state, count in found["checkpoints"].items())
    return [
        ("Mount", _mount(found) if found["mount"] else has_store and "not mounted"),
        ("Store", has_store and found["store"]),
        ("Catalog", found["catalog"]),
        ("Remote", found["remotes"][0] + warning),
        ("Encryption", found["encrypted"] and "on, with the volume's own key"),
        *(("Replica", _replica(replica, seen=sees_backlog)) for replica in found["replicas"]),
        ("Writer", not sees_backlog and _writer(found)),
        ("Objectives", _objectives(found["objectives"])),
        ("Last drill", found["drill"] and _drill(found)),
        ("Last snapshot", _ago(found, found["snapshot_time"])),
        ("Not yet durable", _backlog(found)),
        ("Being written", ", ".join((found["writing"] or ())[:5])),
        ("Hot files", has_store and _hot(found)),
        (
            "Set aside",
            found["set_aside"] and f"{format_size(found['set_aside'])} in {found['store']}/set-aside",
        ),
        ("Checkpoints", counts or "none"),
        ("Savings", describe_savings(found["savings"])),
        ("No room", found["full"]),
        ("Prune and gc", found["maintenance_error"]),
        ("Monitoring", found["monitor_error"]),
        ("Taken over", found["fenced"]),
        ("Last error", found["error"]),
    ]


def _run(run: dict[str, Any]) -> tuple[object, ...]:
    return (
        run["run"],
        "RPO missed" if run["rpo_met"] is False else _ACTIVITY[run["active"]],
        run["step"] if run["step"] is not None else run["path"] and run["path"].rpartition("/")[2],
        _span(run["age"]),
        _span(run["at_risk"]) if run["active"] else None,
        run["waiting"],
        _span(run["save_seconds"]),
        run["save_rate"] and f"{format_size(run['save_rate'])}/s",
        _span(run["seconds_to_durable"]),
    )


def _node(node: dict[str, Any]) -> tuple[object, ...]:
    name, heard = f"{node['id']}{' (this)' * node['self']}", format_duration(max(0, round(node["silent"])))
    return name, node["host"], node["state"], f"{heard} ago", format_size(node["backlog"]), node["error"]


def _print(found: dict[str, Any]) -> None:
    print_table((), [row for row in _rows(found) if row[1]])
    if found["nodes"]:
        say()
        print_table(
            ("NODE", "HOST", "STATE", "HEARD", "TO UPLOAD", "ERROR"), list(map(_node, found["nodes"]))
        )
    idle = sorted((run for run in found["runs"] if not run["active"]), key=lambda run: run["time"] or 0)
    hidden = {run["run"] for run in idle[:-_MAX_IDLE_RUNS]}
    if found["runs"]:
        say()
        print_table(_RUN_HEADER, [_run(run) for run in found["runs"] if run["run"] not in hidden])
    if hidden:
        say(f"Older idle runs, which --json lists: {len(hidden)}")
    if found["problems"]:
        say()
    for problem in found["problems"]:
        print_table((), [[problem["message"]]])


def _interval(_context: click.Context, _option: click.Parameter, value: str) -> float:
    if not 0.1 <= (seconds := parse_named("--interval", parse_duration, value)) <= 86400:
        raise UsageError(f"--interval: {value!r} is out of range. It must be from 100ms to 1d.")
    return seconds


@click.command(cls=Command)
@click.argument("path", required=False)
@click.option("--check", is_flag=True, help="Exit 1 if an objective is missed or a checkpoint is damaged.")
@click.option("--watch", is_flag=True, help="Refresh until Ctrl-C or until --check fails.")
@click.option("--interval", metavar="T", default="2s", callback=_interval, help="The pause in --watch (2s).")
@options.as_json
@click.option("--prometheus", is_flag=True, help="Print the metrics, in Prometheus's text format.")
@options.with_target(
    rpo="Recovery point objective: the most training that you can afford to lose, such as 15min.",
    rto="Recovery time objective: the longest that a restore (`ckptfs drill`) may take, such as 4h.",
    tier="A preset for both, from loose to strict: bronze, silver, gold, platinum or active.",
)
def status(
    target: Target,
    path: str | None,
    check: bool,
    watch: bool,
    interval: float,
    as_json: bool,
    prometheus: bool,
) -> None:
    """Show what each run would lose with the node, what is left to upload, and the space saved.

    PATH only says which mount is meant. Example: ckptfs status /mnt/ckpt --check --tier gold
    """
    from ckptfs_lifecycle.monitor.status import status as gather

    if prometheus and (as_json or watch):
        raise UsageError("--prometheus goes with neither --json nor --watch. Leave one out.")
    with suppress(*([KeyboardInterrupt] if watch else [])):
        while True:
            with target.reading(path) as (store, _):
                found = gather(store, remote_alone=target.locate(path)[0] is None, ask_lease=not prometheus)
            if prometheus:
                from ckptfs_lifecycle.monitor.metrics import exposition

                print_document(exposition(found))
            elif as_json and watch:
                print_json(found, indent=None)
            elif as_json:
                print_json(found)
            else:
                if watch:
                    click.clear()
                _print(found)
            if check and not found["ok"]:
                sys.exit(1)
            if not watch:
                return
            if not (as_json or sys.stdout.isatty()):
                say()
            time.sleep(interval)
