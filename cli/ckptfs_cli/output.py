"""What commands print. Results go to standard output; all else goes to standard error.

All output goes through this module, so that no file name or host name can send a terminal its control codes.
"""

import codecs
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime

import click

from ckptfs.model import as_text
from ckptfs.repository.chunks import SAVING_CAUSES
from ckptfs.text.escaping import escaped
from ckptfs.text.savings import CAUSE_LABELS
from ckptfs.text.units import format_size


def say(line: str = "", *, bold: bool = False, err: bool = False) -> None:
    click.echo(click.style(escaped(line), bold=True) if bold else escaped(line), err=err)


def print_for_scripts(line: str) -> None:
    """Print a line with a path in it: byte for byte into a pipe or a file, and escaped at a terminal."""
    click.echo(escaped(line) if sys.stdout.isatty() else os.fsencode(line))


def print_checkpoint_path(path: str, run: str | None, inside: bytes) -> None:
    """Print a checkpoint's path from the volume's root, or an absolute one if `run` is absolute."""
    if run and os.path.isabs(run):
        path = os.path.normpath(os.path.join(run, os.path.relpath(path, as_text(inside))))
    print_for_scripts(path)


def print_document(document: bytes) -> None:
    """Print a document, such as HTML, that is already escaped for its own format."""
    click.echo(document, nl=not document.endswith(b"\n"))


def print_file(blocks: Iterable[bytes | bytearray | memoryview]) -> None:
    """Print a file: byte for byte into a pipe or a file, and escaped at a terminal."""
    if sys.stdout.isatty():
        for text in codecs.iterdecode(map(bytes, blocks), "utf-8", "backslashreplace"):
            click.echo("\n".join(map(escaped, text.split("\n"))), nl=False)
    else:
        sys.stdout.buffer.writelines(blocks)
        sys.stdout.buffer.flush()


def tell(message: str) -> None:
    with suppress(OSError):  # A terminal that has hung up must not stop a final sync.
        say(f"ckptfs: {message}", err=True)


def print_json(value: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(value, indent=indent, default=datetime.isoformat))


def outcome_json(problems: Sequence[object]) -> dict[str, object]:
    """Return `ok` and `problems`, in the same shape as `status` and `verify` do."""
    return {"ok": not problems, "problems": [{"message": str(problem)} for problem in problems]}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[_cell(cell) for cell in row] for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    return "-" if value is None else escaped(str(value))


def local_time(iso: str) -> str:
    return datetime.fromisoformat(iso).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def describe_savings(savings: dict[str, int]) -> str:
    raw, stored = savings["raw"], savings["stored"]
    parts = ", ".join(
        f"{CAUSE_LABELS[name]} {format_size(savings[name])}" for name in SAVING_CAUSES if savings[name] > 0
    )
    saved = f" ({1 - stored / raw:.0%} saved: {parts})" if parts and stored < raw else ""
    return f"{format_size(raw)} stored as {format_size(stored)}{saved}"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback that draws a bar from its first call on, or None if there is no terminal."""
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
