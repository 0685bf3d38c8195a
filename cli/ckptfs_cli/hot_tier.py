"""The prefetch and evict commands."""

import click

from ckptfs.model import show
from ckptfs.text.units import format_size
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import progress_bar, say, tell
from ckptfs_cli.target import Target


@click.command(cls=Command)
@click.argument("path", required=False)
@options.with_target()
def prefetch(target: Target, path: str | None) -> None:
    """Download files to the local disk before they are read.

    Example: ckptfs prefetch /mnt/ckpt/run7/checkpoint-900
    """
    from ckptfs_lifecycle.hot_tier import prefetcher

    with target.caught_up(path) as (store, inside), progress_bar("Fetching") as progress:
        say(f"Fetched {format_size(prefetcher.prefetch(store, inside, progress))}.")


@click.command(cls=Command)
@click.argument("path", required=False)
@options.with_target()
def evict(target: Target, path: str | None) -> None:
    """Drop the local copies of files that are safely uploaded.

    Example: ckptfs evict /mnt/ckpt/run6
    """
    from ckptfs_lifecycle.hot_tier import prefetcher

    with target.caught_up(path) as (store, inside):
        freed, kept = prefetcher.evict(store, inside)
    if kept:
        tell(f"Kept {len(kept)} files that are open or not yet durable, such as {show(kept[0])}.")
    say(f"Freed {format_size(freed)}.")
