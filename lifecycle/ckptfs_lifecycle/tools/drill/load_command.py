"""Run the user's load command. It is an argv, and no shell ever sees a checkpoint's name."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptfs.text.units import format_duration

_PLACE = re.compile(r"([\w.+-]+=)?\{\}")
_TAIL_BYTES = 4000


class Loaded(NamedTuple):
    problem: str | None
    output: str
    """The end of what it printed."""


def arguments(command: Sequence[str], checkpoint: Path) -> list[str]:
    """Put the path into the command, only at `{}` and `NAME={}`, so it never joins a `-c` script."""
    if not any(_PLACE.fullmatch(word) for word in command[1:]):
        return [*command, str(checkpoint)]
    filled = (word[:-2] + str(checkpoint) if _PLACE.fullmatch(word) else word for word in command[1:])
    return [command[0], *filled]


def load(command: Sequence[str], checkpoint: Path, timeout: float | None) -> Loaded:
    """Run the command to its end, and leave none of its processes behind."""
    problem = None
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                arguments(command, checkpoint),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            return Loaded(f"The load command {command[0]} cannot be run: {error.strerror}.", "")
        try:
            if code := process.wait(timeout):
                ending = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
                problem = f"The load command {ending}."
        except subprocess.TimeoutExpired:
            problem = f"The load command was stopped after {format_duration(timeout or 0)}."
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return Loaded(problem, output.read().decode(errors="replace"))
