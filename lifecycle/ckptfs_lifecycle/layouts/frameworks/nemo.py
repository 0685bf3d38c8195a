"""NeMo 2: Megatron's distributed checkpoint in `weights`, and the configuration in `context`."""

import re
from collections.abc import Iterator

from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Lack, Layout

_NAME = re.compile(r".+--\w+=.*\b(step|epoch)=\d+.*")
_MARKER = "weights/metadata.json"


def recognize(directory: Directory) -> Evidence:
    """Runs have a `weights` directory too, so it takes the name or the `context` beside it."""
    is_named = _NAME.fullmatch(directory.final_name) is not None
    if directory.holds_directory("context") and (is_named or directory.holds_directory("weights")):
        return Evidence.FILES
    return Evidence.LIKELY_NAME if is_named and directory.holds_directory("weights") else Evidence.NONE


def expect(case: Case) -> Iterator[Lack]:
    if "weights/.metadata" in case.files and _MARKER not in case.files:
        yield Lack(f"{_MARKER} is missing", is_commit=True)


LAYOUT = Layout("nemo", recognize, lambda case: case.found.layout == "nemo", expect=expect)
