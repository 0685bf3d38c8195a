"""Composer: a torch file for each rank, or a DCP directory, named for the epoch and the batch."""

import re

from ckptfs.formats.base import Source
from ckptfs.formats.pickles import fields
from ckptfs.formats.torch_files import TorchZip
from ckptfs_lifecycle.layouts.model import Directory, Evidence, Layout, Summary


def recognize(directory: Directory) -> Evidence:
    return Evidence.NAME if re.fullmatch(r"ep\d+-ba\d+", directory.final_name) else Evidence.NONE


def describe_file(_source: Source, file: TorchZip) -> Summary | None:
    state = fields(fields(file.value).get("state"))
    if "timestamp" not in state or "run_name" not in state:
        return None
    return Summary("composer", has_optimizer=bool(state.get("optimizers")))


LAYOUT = Layout(
    "composer", recognize, lambda case: case.found.layout == "composer", describe_file=describe_file
)
