"""nanotron: a directory named only by its step, with a folder for the model and one for the optimizer."""

from ckptfs_lifecycle.layouts.model import Directory, Evidence, Layout


def recognize(directory: Directory) -> Evidence:
    """The two folders are not enough, since a run that is named for its seed may keep its saves in them."""
    if not (directory.final_name.isdecimal() and directory.holds_directory("model")):
        return Evidence.NONE
    has_shard = directory.has(f"{directory.path}/optimizer", "optimizer_pp-")
    return Evidence.FILES if has_shard or directory.holds("checkpoint_metadata.json") else Evidence.NONE


LAYOUT = Layout("nanotron", recognize, lambda case: case.found.layout == "nanotron")
