"""The report command."""

import os
import sys
import uuid
from pathlib import Path

import click

from ckptfs.errors import UsageError
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import print_document, print_json, say
from ckptfs_cli.target import Target


@click.command(cls=Command)
@click.argument("path", required=False)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="ckptfs-report.html",
    help="The page (ckptfs-report.html), or - for standard output.",
)
@options.as_json
@options.with_target(rpo="Recovery point objective: mark where more training than this was at risk.")
def report(target: Target, path: str | None, output: str, as_json: bool) -> None:
    """Write one self-contained HTML page with plots of the runs at or below PATH.

    Example: ckptfs report /mnt/ckpt/run7 --output run7.html
    """
    from ckptfs_lifecycle.tools.report import data

    if output == "-" and as_json:
        raise UsageError("The page and the JSON cannot both go to standard output. Give --output a file.")
    if output != "-" and (Path(output).is_dir() or not Path(output).parent.is_dir()):
        raise UsageError(f"{output} is not a file in a directory that exists. Give another --output.")
    with target.reading_or_cached(path) as (store, top):
        found = data.gather(store, top)
    from ckptfs_lifecycle.tools.report import page  # Last: pygal's import hook warns of later imports.

    if output == "-":
        print_document(page.render(found))
        return
    _write(Path(output), page.render(found))
    if as_json:
        runs = [
            {
                "run": run.name,
                "saves": len(run.rows),
                "worst_recovery_point": run.worst_recovery_point,
                "misses": [miss._asdict() for miss in found.missed_in(run)],
                "metric": run.metric,
                "values": [
                    {"at": row.at, "step": row.step, "value": row.metrics[run.metric]}
                    for row in run.rows
                    if run.metric and run.metric in row.metrics
                ],
            }
            for run in found.runs
        ]
        print_json({"output": os.path.abspath(output), "rpo": found.objectives.rpo, "runs": runs})
    elif sys.stdout.isatty():
        say(f"Wrote {output}.")


def _write(path: Path, data: bytes) -> None:
    """Replace the page atomically, because a web server may be showing the last one."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)
        return
    path = path.resolve()
    draft = path.with_name(f".ckptfs-report-{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        draft.unlink(missing_ok=True)
