"""SpeechBrain: `CKPT.yaml`, and then a `.ckpt` file for each object, in a directory named for the time."""

import re

from ckptfs_lifecycle.layouts.model import Directory, Evidence, Layout

_DATED = re.compile(r"CKPT\+\d{4}-\d\d-\d\d\+\d\d-\d\d-\d\d\+\d+")


def recognize(directory: Directory) -> Evidence:
    """A recipe may choose what follows the prefix, and then only the first file tells."""
    name = directory.final_name
    fits = _DATED.fullmatch(name) or (name.startswith("CKPT+") and directory.holds("CKPT.yaml"))
    return Evidence.NAME if fits else Evidence.NONE


LAYOUT = Layout("speechbrain", recognize, lambda case: case.found.layout == "speechbrain")
