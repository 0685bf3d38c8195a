"""Ray Train: the user's own files, in a directory named for the time of the save or for its index."""

import re
from contextlib import suppress

from ckptfs.formats.base import Unreadable
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Directory, Evidence, Layout, Node

SNAPSHOT = "checkpoint_manager_snapshot.json"
_NAME = re.compile(r"checkpoint_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6}|0\d{5})")


def recognize(directory: Directory) -> Evidence:
    return Evidence.LIKELY_NAME if _NAME.fullmatch(directory.final_name) else Evidence.NONE


def listed(snapshot: Node) -> list[str]:
    """Return the checkpoints that a run's SNAPSHOT lists. Ray refuses to resume if one of them is gone."""
    found = []
    with suppress(Unreadable):
        for entry in contents.json_entries(snapshot, "checkpoint_results"):
            if isinstance(entry, dict) and isinstance(name := entry.get("checkpoint_dir_name"), str):
                found.append(name)
    return [name for name in found if name.isprintable()]


LAYOUT = Layout("ray", recognize, lambda case: case.found.layout == "ray")
