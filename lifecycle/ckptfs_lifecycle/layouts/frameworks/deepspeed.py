"""DeepSpeed: a tag directory of per-rank files. It has no marker, but the files say how many ranks wrote."""

import re
from collections import defaultdict
from collections.abc import Iterator

from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Lack,
    Layout,
    Listing,
    PointerFile,
    ShardFormat,
    Summary,
)

FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_(\d+)_?)?mp_rank_(\d+)_(model|optim)_states\.pt")
_FIRST_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_", "bf16_zero_pp_rank_")

Grid = dict[int, dict[int, str]]
"""File names by model-parallel rank, then by data-parallel rank."""


def recognize(directory: Directory) -> Evidence:
    if any(map(directory.holds, _FIRST_FILES)):
        return Evidence.FILES
    return Evidence.LIKELY_NAME if re.fullmatch(r"global_step\d+", directory.final_name) else Evidence.NONE


def matches(case: Case) -> bool:
    return any(map(FILE.fullmatch, case.files))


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


def check(case: Case, prefix: str) -> set[str]:
    """Return the shards in the directory `prefix` of ranks that the job does not have. No load reads them."""
    files = contents.within(case.files, prefix)
    models, shards = _grid(files, "model"), _grid(files, "optim")
    ranks = _data_ranks(_first(files, models), _first(files, shards))
    rows = (*models.values(), *shards.values())
    return {prefix + name for row in rows for rank, name in row.items() if ranks and rank >= ranks}


def expect(case: Case, prefix: str) -> Iterator[Lack]:
    """Yield the ranks that the files count and that are absent. They may be on another node's volume."""
    files = contents.within(case.files, prefix)
    models, shards = _grid(files, "model"), _grid(files, "optim")
    if any(name.startswith("zero/") for name in files):
        return  # A universal checkpoint has its optimizer there, by parameter and not by rank.
    if 0 not in models.get(0, {}):
        yield Lack(f"the model states of rank 0 are missing from {prefix or 'it'}")
        return
    state = _first(files, models)
    width = max(contents.count(state.get("mp_world_size")) or 1, max(models | shards) + 1)
    if (absent := contents.first_absent(models, width)) is not None:
        yield Lack(f"the model states of model-parallel rank {absent} are missing")
    ranks = _data_ranks(state, _first(files, shards))
    zero = fields(fields(state.get("ds_config")).get("zero_optimization")).get("stage")
    for what, grid, sharded in (
        ("optimizer", shards, bool(shards or contents.count(zero))),
        ("model", models, "zero_pp_rank" in models[0][0]),
    ):
        for row in models if sharded else ():
            have = grid.get(row, {})
            wanted = ranks or max(have, default=0) + 1
            if (absent := contents.first_absent(have, wanted)) is not None:
                yield Lack(f"the {what} shard of rank {absent} of {wanted} is missing")


def _data_ranks(state: dict[object, object], shard: dict[object, object]) -> int | None:
    partitions = fields(shard.get("optimizer_state_dict")).get("partition_count")
    counts = partitions if isinstance(partitions, list) else [partitions]
    return max(filter(None, map(contents.count, counts)), default=contents.count(state.get("dp_world_size")))


LAYOUT = Layout(
    "deepspeed",
    recognize,
    matches,
    describe=describe,
    shards=ShardFormat(FILE, check, expect),
    pointers=(PointerFile("latest", required_by="deepspeed"), PointerFile("latest_universal")),
    series="global_step*",
)


def recognize_universal(directory: Directory) -> Evidence:
    """`ds_to_universal` copies the model states last, and works in `tmp` until it has filled `zero`."""
    if directory.final_name.endswith("_universal") and any(map(directory.holds_directory, ("zero", "tmp"))):
        return Evidence.NAME
    is_converted = directory.holds_directory("zero") and recognize(directory) is Evidence.FILES
    return Evidence.NAME if is_converted else Evidence.NONE


# It is a series of its own, so that it never displaces a tag or takes over `latest`.
UNIVERSAL = Layout(
    "deepspeed-universal", recognize_universal, lambda case: case.found.layout == "deepspeed-universal"
)
