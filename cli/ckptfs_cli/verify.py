"""The verify command."""

import sys
from typing import Any

import click

from ckptfs.config.paths import check_path
from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.repository.judgement import Rounding
from ckptfs.text.units import format_size, parse_named, parse_percent
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import print_json, progress_bar, say, tell
from ckptfs_cli.target import Target

_MAX_LINES = 50


def _share_and_path(read_data: str | None, path: str | None) -> tuple[float, str | None]:
    """Tell a share from a path. In `--read-data run7` the value has no percent sign, so it is the path."""
    if read_data is None:
        return 0, path
    if path is None and not read_data.endswith("%"):
        check_path("PATH", read_data)
        return 1, read_data
    percent = parse_named("--read-data", parse_percent, read_data)
    if not percent:
        raise UsageError("--read-data 0% would read nothing. Give a share such as 5%, or leave it out.")
    return percent / 100, path


def _print(report: dict[str, Any]) -> None:
    lines = [[f"{'Repaired: ' * each['repaired']}{each['message']}." for each in report["problems"]]]
    for kind in ("checkpoints", "files"):
        lines.append([f"{kind[:-1].title()} {show(each['path'])}: {each['state']}." for each in report[kind]])
    rounded = {each["path"]: Rounding(each["bits"] or 0, each["masters"]) for each in report["rounded"]}
    lines.append([f"Checkpoint {show(path)}: {how}." for path, how in rounded.items()])
    for group in lines:
        for line in group[:_MAX_LINES]:
            say(line)
        if len(group) > _MAX_LINES:
            say(f"And {len(group) - _MAX_LINES} more, which --json lists.")
    checked = report["checked"]
    read = f", and read {format_size(checked['read'])}" if checked["read"] else ""
    say(f"Checked {checked['files']} files and {checked['objects']} objects{read}. {_verdict(report)}")


def _verdict(report: dict[str, Any]) -> str:
    if all(each["repaired"] for each in report["problems"]):
        verdict = "All damage is repaired" if report["problems"] else "No damage"
        return verdict + (", but not every remote answered." if report["unreachable"] else ".")
    states = {each["state"] for each in report["files"]}
    advice = ["`ckptfs verify --read-data --repair` rebuilds what has a good copy."] * (states != {"lost"})
    advice += ["`ckptfs heal` sets lost checkpoints aside."] * ("lost" in states)
    return " ".join(["There is damage.", *advice])


@click.command(cls=Command)
@click.argument("path", required=False)
@click.option(
    "--read-data",
    metavar="[SHARE]",
    is_flag=False,
    flag_value="100%",
    help="Read and hash all data, local and remote; or a share such as 5%, a new one each time.",
)
@click.option("--repair", is_flag=True, help="Rebuild what is damaged from any good copy.")
@options.as_json
@options.with_target(
    take_expired=options.TAKE_EXPIRED, takeover="With --repair, take over now from the node that is writing."
)
def verify(target: Target, path: str | None, read_data: str | None, repair: bool, as_json: bool) -> None:
    """Check that everything is there, on every remote. Exit 1 on damage, 3 if a remote does not answer.

    Example: ckptfs verify /mnt/ckpt --read-data 5% --repair
    """
    from ckptfs_lifecycle.tools.verify import report

    share, path = _share_and_path(read_data, path)
    opened, run = (target.opened, report.verify_and_repair) if repair else (target.reading, report.verify)
    with opened(path) as (store, inside), progress_bar("Verifying") as progress:
        outcome = run(store, inside, share, tell, progress)
    for error in outcome.left.unreachable.values():
        tell(error)
    (print_json if as_json else _print)(outcome.as_json())
    sys.exit(outcome.exit_code)
