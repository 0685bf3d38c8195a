"""The drill command. It prints nothing when all is well, unless at a terminal."""

import signal
import sys
from contextlib import nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, cast

import click

from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.text.units import format_duration, format_size
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import outcome_json, print_json, progress_bar, say, tell
from ckptfs_cli.target import Target
from ckptfs_lifecycle.session import stores

if TYPE_CHECKING:
    from ckptfs_lifecycle.tools.drill.drill import Outcome


class _WithCommand(Command):
    """Split the arguments at `--`. click drops it, and then cannot tell an optional PATH from CMD."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        command = args[end + 1 :]
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = command
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- CMD...]"]


@click.command(cls=_WithCommand)
@click.argument("path", required=False)
@click.option("--scratch", metavar="DIR", help="Where to restore to ($TMPDIR, else /var/tmp).")
@options.timeout
@options.as_json
@options.verbose
@options.with_target(rto="Recovery time objective: fail if the drill takes longer than this.")
def drill(
    target: Target,
    path: str | None,
    command: list[str],
    scratch: str | None,
    timeout: float | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Rehearse a recovery: restore the newest checkpoint in PATH from one remote, verify it and time it.

    CMD is then run on the copy, whose path replaces {} or else comes last. It is stopped after --timeout, by
    default --rto. Example: ckptfs drill /mnt/ckpt/run7 --remote s3://backup/run7 -- python load.py {}
    """
    from ckptfs_lifecycle.tools.drill import drill as recovery_drill

    urls = target.flags.get("remote")
    urls = urls if isinstance(urls, list) else []
    if len(urls) > 1 and not target.default_remote:
        raise UsageError("A drill reads one remote alone. Give --remote once, and drill each in turn.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the scratch space is removed.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    store_path, top = target.locate(path)
    if standing_in := stores.remote_alone(store_path, target.flags):
        store_path, urls = None, urls or cast(list[str], standing_in["remote"])
    flags = {name: value for name, value in (standing_in or target.flags).items() if name != "remote"}
    with (
        stores.open_store(store_path, flags) if store_path else nullcontext() as home,
        progress_bar("Restoring") as progress,
    ):
        url = urls[0] if urls else None
        outcome = recovery_drill.drill(
            home, url, flags, top, scratch_dir=scratch, command=command, timeout=timeout, progress=progress
        )
    if as_json:
        print_json(_as_json(outcome))
    elif outcome.problem or verbose or sys.stdout.isatty():
        _print(outcome)
    if outcome.problem:
        tell(f"The drill of {outcome.remote} failed. {outcome.problem}")
        sys.exit(outcome.error.exit_code if outcome.error else 1)


def _as_json(outcome: "Outcome") -> dict[str, object]:
    return {
        **outcome_json([outcome.problem] if outcome.problem else []),
        "remote": outcome.remote,
        "checkpoint": outcome.checkpoint and asdict(outcome.checkpoint),
        "files": outcome.files,
        "seconds": outcome.seconds,
        "phases": outcome.phases,
        "rto": outcome.rto,
        "rto_met": None if outcome.rto is None else outcome.problem is None,
        "load_output": outcome.load_output,
        "notes": outcome.notes,
    }


def _print(outcome: "Outcome") -> None:
    for line in (outcome.load_output or "").splitlines():
        say(line.expandtabs(), err=True)
    for note in outcome.notes:
        tell(note)
    if outcome.error or not (found := outcome.checkpoint):
        return
    say(
        f"Restored and verified {show(found.path)} from {outcome.remote}: "
        f"{outcome.files} file{'s' * (outcome.files != 1)}, {format_size(found.size)}, "
        f"saved {found.saved_at}."
    )
    phases = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in outcome.phases.items())
    against = "No RTO is set: --rto puts a limit on that time."
    if outcome.rto is not None:
        limit = format_duration(outcome.rto)
        against = f"That is {'over' if outcome.late else 'within'} the time limit (RTO) of {limit}."
    say(f"It took {format_duration(outcome.seconds)} ({phases}). {against}")
