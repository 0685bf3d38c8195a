"""Ray Train: the user's own files, in a directory named for the time of the save or for its index."""

import re

from ckptfs_lifecycle.layouts.model import Directory, Evidence, Layout

_NAME = re.compile(r"checkpoint_(\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6}|0\d{5})")


def recognize(directory: Directory) -> Evidence:
    return Evidence.LIKELY_NAME if _NAME.fullmatch(directory.final_name) else Evidence.NONE


LAYOUT = Layout("ray", recognize, lambda case: case.found.layout == "ray")
