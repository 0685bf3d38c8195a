"""The rollback command."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import click

from ckptfs.errors import UsageError
from ckptfs.text.units import parse_count, parse_named
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import print_json, say, tell
from ckptfs_cli.target import Target

if TYPE_CHECKING:
    from ckptfs_lifecycle.heal.rollback.rollback import Rollback


@click.command(cls=Command)
@click.argument("run")
@click.option("--to", "step", metavar="STEP", help="The step to resume from. It may be archived or deleted.")
@click.option("--undo", is_flag=True, help="Bring back what the last rollback set aside.")
@click.option("--force", is_flag=True, help="Go ahead although a job that saved in RUN is still running.")
@options.dry_run
@options.as_json
@options.with_target(**options.LEASE)
def rollback(
    target: Target, run: str, step: str | None, undo: bool, force: bool, dry_run: bool, as_json: bool
) -> None:
    """Set a run's later checkpoints aside, so that a job resumes from STEP.

    Pointers such as `latest` follow. Nothing is deleted.
    Example: ckptfs rollback /mnt/ckpt/run7 --to 12000 --dry-run
    """
    from ckptfs_lifecycle.heal.rollback import rollback as rolling
    from ckptfs_lifecycle.session.writer import writer

    if (step is None) != undo:
        raise UsageError("Give either --to STEP or --undo. `ckptfs ls RUN` lists the steps.")
    change = rolling.undo if undo else partial(rolling.roll_back, step=parse_named("--to", parse_count, step))
    if dry_run:
        with target.reading(run) as (store, inside):
            done = change(store, inside, dry_run=True, force=force)
    else:
        with target.opened(run) as (store, inside), writer(store, tell, moving=True) as writing:
            done = change(store, inside, force=force)
            writing.publish_soon()
    if as_json:
        print_json(asdict(done))
        return
    for line in _describe(done):
        say(line)
    for note in done.notes:
        tell(note)


def _describe(done: "Rollback") -> Iterator[str]:
    set_aside, brought, pointed, removed, resumes = (
        ("Would set aside", "Would bring back", "Would point", "Would remove", "would resume")
        if done.dry_run
        else ("Set aside", "Brought back", "Pointed", "Removed", "now resumes")
    )
    yield from (f"{set_aside} {path}." for path in done.set_aside)
    for path, source in done.brought_back.items():
        yield f"{brought} {path}{'' if source == path else f', as a copy of {source}'}."
    for path, to in done.pointers.items():
        yield f"{pointed} {path} to {to}." if to else f"{removed} the pointer {path}."
    undo = " `ckptfs rollback --undo` reverses this." if done.set_aside and not done.dry_run else ""
    if done.step is not None:
        yield f"A job in {done.run} {resumes} from step {done.step}.{undo}"
