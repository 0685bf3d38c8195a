"""The volumes command."""

import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckptfs.config.paths import given_remote
from ckptfs.errors import UsageError
from ckptfs.text.units import format_duration, format_size
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import local_time, outcome_json, print_json, print_table, tell
from ckptfs_cli.target import Target

if TYPE_CHECKING:
    from ckptfs_lifecycle.tools.volumes import RunSummary, VolumeSummary


@click.command(cls=Command)
@click.argument("prefix", required=False)
@click.option("--depth", type=int, default=3, metavar="N", help="Look this many folders deep (3).")
@options.as_json
@options.with_target(key_file="The file with a key, which is tried on each encrypted volume.")
def volumes(target: Target, prefix: str | None, depth: int, as_json: bool) -> None:
    """List the volumes under PREFIX, with each run's newest step, metric and size, and who is writing.

    Example: ckptfs volumes s3://team
    """
    from ckptfs_lifecycle.tools.volumes import list_volumes

    flags = target.flags | ({"remote": [given_remote(prefix, tell)]} if prefix else {})
    if not flags.get("remote"):
        raise UsageError("Give the place to look in, such as s3://team or a directory.")
    found = list_volumes(flags, depth)
    problems = [each.problem for each in found if each.problem]
    if as_json:
        print_json({"volumes": [asdict(each) for each in found]} | outcome_json(problems))
    elif found:
        rows = [
            (each.url, *cells, _writer(each))
            for each in found
            for cells in [*map(_cells, each.runs)] or [(None,) * 6]
        ]
        print_table(("VOLUME", "RUN", "STEP", "METRIC", "SIZE", "TOTAL", "SAVED", "WRITER"), rows)
    else:
        tell(f"No volume was found within {depth} folders. Check the prefix, or give a greater --depth.")
    for problem in () if as_json else problems:
        tell(problem)
    sys.exit(1 if problems else 0)


def _cells(run: "RunSummary") -> tuple[object, ...]:
    return (
        run.run,
        run.step,
        None if run.value is None else f"{run.metric} {run.value:.4g}",
        None if run.size is None else format_size(run.size),
        format_size(run.total_size),
        run.saved_at and local_time(run.saved_at.isoformat()),
    )


def _writer(volume: "VolumeSummary") -> str:
    ago = format_duration(max(0, time.time() - (volume.seen_at.timestamp() if volume.seen_at else 0)))
    return {
        "writing": f"{volume.writer}",
        "idle": f"none (last {volume.writer})" if volume.writer else "none",
        "expired": f"{volume.writer} (silent for {ago})",
        "replica": f"replica of {volume.replica_of}",
        "locked": "unknown (it needs its key)",
    }.get(volume.state, "unknown")
