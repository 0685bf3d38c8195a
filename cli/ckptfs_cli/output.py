"""What commands print. Results go to standard output; all else goes to standard error."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import click

from ckptfs.chunks import SAVING_CAUSES
from ckptfs.units import format_size


def tell(message: str) -> None:
    with suppress(OSError):  # A terminal that has hung up must not stop a final sync.
        click.echo(f"ckptfs: {message}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def outcome_json(problems: Sequence[object]) -> dict[str, object]:
    """`ok` and `problems`, in the shape that `status` and `verify` give them too."""
    return {"ok": not problems, "problems": [{"message": str(problem)} for problem in problems]}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[_cell(cell) for cell in row] for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def describe_savings(savings: dict[str, int]) -> str:
    raw, stored = savings["raw"], savings["stored"]
    parts = ", ".join(f"{name} {format_size(savings[name])}" for name in SAVING_CAUSES if savings[name] > 0)
    saved = f" ({1 - stored / raw:.0%} saved: {parts})" if parts and stored < raw else ""
    return f"{format_size(raw)} stored as {format_size(stored)}{saved}"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A bar that appears, on a terminal, when there is first something to show."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    bar = progress.Progress(
        label, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    )
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield update
    finally:
        bar.stop()
