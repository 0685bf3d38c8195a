"""Accelerate's `save_state`: models, optimizers and schedulers, and last each rank's random states."""

import re
from collections.abc import Iterator

from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Lack, Layout

_RANDOM = re.compile(r"random_states_(\d+)\.pkl")
_OWN = re.compile(r"(optimizer|scheduler|sampler)(_\d+)?\.bin|custom_checkpoint_\d+\.pkl")
_MODEL = re.compile(r"model(_\d+)?\.safetensors|pytorch_model(_\d+)?\.bin")
_AUTOMATIC = re.compile(r"(.*/)?checkpoints/checkpoint_\d+")


def recognize(directory: Directory) -> Evidence:
    """The user names the directory, and may save straight into the run."""
    is_state = any(map(directory.holds, ("optimizer.bin", "random_states_")))
    return Evidence.FILES if is_state and not directory.may_be_run() else Evidence.NONE


def matches(case: Case) -> bool:
    """Look for its own files. Under the name that it gives a save itself, the models alone are enough."""
    wanted = [name for name in case.files if not contents.is_extra(name)]
    if any(_RANDOM.fullmatch(name) or _OWN.fullmatch(name) for name in wanted):
        return True
    return bool(wanted and _AUTOMATIC.fullmatch(case.found.path)) and all(map(_MODEL.fullmatch, wanted))


def expect(case: Case) -> Iterator[Lack]:
    ranks = {int(match[1]) for name in case.files if (match := _RANDOM.fullmatch(name))}
    if (absent := contents.first_absent(ranks, max(ranks, default=0) + 1)) is not None:
        yield Lack(f"random_states_{absent}.pkl is missing", is_commit=not ranks)


LAYOUT = Layout("accelerate", recognize, matches, expect=expect)
