"""DeepSpeed: a tag directory of per-rank files. It has no marker, but the files say how many ranks wrote."""

import re
from collections import defaultdict

from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import compare, contents
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Fault,
    Layout,
    Listing,
    MissingFiles,
    PointerFile,
    ShardFormat,
    Summary,
)

FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_(\d+)_?)?mp_rank_(\d+)_(model|optim)_states\.pt")
_PART = re.compile(r"layer_\d+-model.*_states\.pt|(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt")
_FIRST_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_", "bf16_zero_pp_rank_")

Grid = dict[int, dict[int, str]]
"""File names by model-parallel rank, then by data-parallel rank."""


def recognize(directory: Directory) -> Evidence:
    if any(map(directory.holds, _FIRST_FILES)):
        return Evidence.FILES
    return Evidence.LIKELY_NAME if re.fullmatch(r"global_step\d+", directory.final_name) else Evidence.NONE


def matches(case: Case) -> bool:
    return any(map(FILE.fullmatch, (*case.files, *case.before)))


def _grid(files: Listing, kind: str) -> Grid:
    grid: Grid = defaultdict(dict)
    for name in sorted(files):
        if (match := FILE.fullmatch(name)) and match[3] == kind:
            grid[int(match[2])][int(match[1] or 0)] = name
    return dict(grid)


def _first(files: Listing, grid: Grid) -> dict[object, object]:
    return contents.torch_fields(files.get(grid.get(0, {}).get(0, "?")))


def describe(case: Case) -> Summary:
    return Summary(
        "deepspeed", contents.count(_first(case.files, _grid(case.files, "model")).get("global_steps"))
    )


def check(case: Case, prefix: str = "") -> set[str]:
    """Check the tag in the directory `prefix`, and return the shards of ranks that the job does not have."""
    files, before = contents.within(case.files, prefix), contents.within(case.before, prefix)
    models, shards = _grid(files, "model"), _grid(files, "optim")
    if 0 not in models.get(0, {}):
        raise Fault(f"the model states of rank 0 are missing from {prefix or 'it'}")
    state = _first(files, models)
    width = contents.count(state.get("mp_world_size")) or 1
    for rank in range(max(width, max(models | shards) + 1)):
        if rank not in models:
            raise Fault(f"the model states of model-parallel rank {rank} are missing")
    ranks = _data_ranks(state, _first(files, shards))
    zero = fields(fields(state.get("ds_config")).get("zero_optimization")).get("stage")
    used = {name for name in files if "/" not in name and name.endswith("_states.pt")}
    leftovers: set[str] = set()
    for what, grid, sharded in (
        ("optimizer", shards, bool(shards or contents.count(zero))),
        ("model", models, "zero_pp_rank" in models[0][0]),
    ):
        for row in models if sharded else ():
            have = grid.get(row, {})
            wanted = ranks or max(have, default=0) + 1
            if (lacking := next((rank for rank in range(wanted) if rank not in have), None)) is not None:
                raise Fault(f"the {what} shard of rank {lacking} of {wanted} is missing")
            leftovers |= {name for rank, name in have.items() if rank >= wanted}
    if ranks is None:
        compare.require_as_before(files, before)
    elif models.keys() == _grid(before, "model").keys():
        _require_parts(files, before, bool(shards) or state.get("optimizer") is not None)
    contents.require_intact(case.files, (prefix + name for name in used - leftovers))
    return {prefix + name for name in leftovers}


def _data_ranks(state: dict[object, object], shard: dict[object, object]) -> int | None:
    partitions = fields(shard.get("optimizer_state_dict")).get("partition_count")
    counts = partitions if isinstance(partitions, list) else [partitions]
    return max(filter(None, map(contents.count, counts)), default=contents.count(state.get("dp_world_size")))


def _require_parts(files: Listing, before: Listing, has_optimizer: bool) -> None:
    """Require the layer, expert and bf16 optimizer files that the save before had.

    No file records how many layers and experts there are, or that bf16 without ZeRO shards the optimizer.
    """
    for name in sorted(before.keys() - files.keys()):
        if _PART.fullmatch(name) or (not has_optimizer and name.startswith("bf16_zero_pp_rank_")):
            raise MissingFiles(f"{name} is missing, which the checkpoint before had")


LAYOUT = Layout(
    "deepspeed",
    recognize,
    matches,
    check,
    describe,
    shards=ShardFormat(FILE, check),
    pointers=(PointerFile("latest", required_by="deepspeed"), PointerFile("latest_universal")),
    series="global_step*",
)
