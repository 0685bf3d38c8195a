"""verl: global_step_N holds a directory for each model, and then the data loader's state."""

import re
from collections import defaultdict
from collections.abc import Iterator

from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.frameworks import megatron
from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Lack, Layout, PointerFile

_SHARD = re.compile(r"(.*_world_size_(\d{1,6})_rank_)(\d{1,6})\.pt")
_LOADER = re.compile(r"data(_\d+)?\.pt")


def recognize(directory: Directory) -> Evidence:
    if not re.fullmatch(r"global_step_\d+", directory.final_name):
        return Evidence.NONE
    is_own = directory.holds_directory("actor") or any(map(directory.holds, ("data.pt", "model_world_size_")))
    return Evidence.FILES if is_own else Evidence.NONE


def expect(case: Case) -> Iterator[Lack]:
    if not any(map(_LOADER.fullmatch, case.files)):
        yield Lack("data.pt is missing", is_commit=True)
    elif all(map(_LOADER.fullmatch, case.files)):  # Its own rotation deletes only the models.
        yield Lack("the model's weights are missing")
    ranks = defaultdict[tuple[str, int], set[int]](set)
    for match in filter(None, map(_SHARD.fullmatch, case.files)):
        ranks[match[1], int(match[2])].add(int(match[3]))
    for (stem, world), present in sorted(ranks.items()):
        if (absent := contents.first_absent(present, world)) is not None:
            yield Lack(f"{stem}{absent}.pt is missing")


LAYOUT = Layout(
    "verl",
    recognize,
    lambda case: case.found.layout == "verl",
    expect=expect,
    pointers=(PointerFile(megatron.TRACKER, required_by="verl", step_directory="global_step_{}"),),
)
