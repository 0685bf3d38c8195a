"""The wait command."""

import os
from contextlib import closing
from dataclasses import asdict

import click

from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import print_checkpoint_path, print_json, tell
from ckptfs_cli.target import Target


@click.command(cls=Command)
@click.argument("run", required=False)
@click.option("--after", metavar="STEP", type=int, help="Take the first checkpoint with a higher step.")
@options.timeout
@options.as_json
@options.with_target(follow_interval="How often to look (5s).")
def wait(target: Target, run: str | None, after: int | None, timeout: float | None, as_json: bool) -> None:
    """Wait for a run's next finished, durable checkpoint, and print its path as `latest` does.

    Neither the run nor the volume need exist yet.
    Example: ckptfs wait run7 --after 900 --timeout 2h --remote s3://team/run7
    """
    from ckptfs_lifecycle.session.watch import Watch
    from ckptfs_lifecycle.transfer.following import Follow

    store, inside = target.locate(run)
    in_full = bool(run and os.path.isabs(run))
    with closing(Watch(store, target.flags, tell)) as watch:
        arrivals = Follow(watch, inside, after, tell).arrivals(timeout)
        found = next(a for a in arrivals if (a.is_in_mount if in_full and a.store.is_mounted else a.has_path))
    if as_json:
        print_json(asdict(found.checkpoint))
        return
    if found.checkpoint.state == "deleted" and not found.is_in_mount:
        tell(f"{found.checkpoint.path} has been deleted since. `ckptfs restore --deleted` fetches it.")
    print_checkpoint_path(found.checkpoint.path, run, inside)
