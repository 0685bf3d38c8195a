"""status."""

import time
from typing import Any

import click

from ckptfs.units import format_duration, format_size
from ckptfs_cli import options
from ckptfs_cli.options import Target
from ckptfs_cli.output import describe_savings, print_json, print_table


def _replica(found: dict[str, Any]) -> str:
    lag = found["lag"]
    state = "not yet copied" if lag is None else f"{format_duration(lag)} behind" if lag else "up to date"
    return f"{found['url']} ({state}) {found['error'] or ''}"


def _rows(found: dict[str, Any]) -> list[tuple[str, object]]:
    data_path = "passthrough" if found["passthrough"] else f"no passthrough, as {found['why_no_passthrough']}"
    mount = (
        f"{found['mount']} ({'read-only, ' * found['read_only']}{data_path})"
        if found["mount"]
        else "not mounted"
    )
    warning = "" if found["survives_node"] else " (inside the store: it will not survive the node)"
    age = (
        found["snapshot_time"]
        and f"{format_duration(max(0, round(time.time() - found['snapshot_time'])))} ago"
    )
    return [
        ("Mount", mount),
        ("Store", found["store"]),
        ("Remote", found["remotes"][0] + warning),
        *(("Replica", _replica(replica)) for replica in found["replicas"]),
        ("Last snapshot", age),
        ("Not yet durable", format_size(found["backlog"])),
        ("Being written", ", ".join(found["writing"][:5])),
        ("Hot files", format_size(found["hot"])),
        (
            "Checkpoints",
            ", ".join(f"{count} {state}" for state, count in found["checkpoints"].items()) or "none",
        ),
        ("Savings", describe_savings(found["savings"])),
        ("No room", found["full"]),
        ("Prune and gc", found["maintenance_error"]),
        ("Fenced", found["fenced"]),
        ("Last error", found["error"]),
    ]


@click.command()
@click.argument("path", required=False)
@options.as_json
@options.with_target()
def status(target: Target, path: str | None, as_json: bool) -> None:
    """Show the mount, the backlog and the savings.

    PATH only says which mount is meant. Example: ckptfs status /ckpt
    """
    from ckptfs_lifecycle.status import status as gather

    with target.reading(path) as (store, _):
        found = gather(store)
    if as_json:
        print_json(found)
    else:
        print_table((), [row for row in _rows(found) if row[1]])
