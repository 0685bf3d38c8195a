"""Megatron-LM: iter_N holds a distributed checkpoint and then `metadata.json`, or a directory per rank."""

import re

from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import compare, contents, parts
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Fault,
    Layout,
    MissingFiles,
    PointerFile,
)

_RANK = re.compile(r"mp_rank_\d\d(_\d{3}){0,2}(?=/)")
_MODEL = "model_optim_rng.pt"
_OPTIMIZER = "distrib_optim.pt"
_MARKER = "metadata.json"
_TRACKER = "latest_checkpointed_iteration.txt"


def recognize(directory: Directory) -> Evidence:
    name = directory.final_name
    if re.fullmatch(r"iter_\d{7,}", name) or (name == "release" and directory.has(directory.run, _TRACKER)):
        return Evidence.NAME
    return Evidence.NONE


def matches(case: Case) -> bool:
    """Look for Megatron's own files, because other programs name directories iter_N too."""
    return case.found.layout == "megatron" and any(
        name in (_MARKER, "common.pt") or _RANK.match(name) for name in (*case.files, *case.before)
    )


def check(case: Case) -> set[str]:
    ranks = sorted({match[0] for name in case.files if (match := _RANK.match(name))})
    if ranks:
        _check_ranks(case, ranks)
    else:
        contents.require_json(case.files, _MARKER)
        if not any(name.endswith(".distcp") for name in case.files):
            compare.require_as_before(case.files, case.before)
    contents.require_intact(
        case.files, (name for name in case.files if _RANK.match(name) or name == "common.pt")
    )
    return parts.check(case)


def _check_ranks(case: Case, ranks: list[str]) -> None:
    files = case.files
    for rank in ranks:
        if f"{rank}/model_rng.pt" not in files:  # its name in some releases
            contents.require(files, f"{rank}/{_MODEL}")
    arguments = fields(contents.torch_fields(files.get(f"{ranks[0]}/{_MODEL}")).get("args"))
    tensor, pipeline = (
        contents.count(arguments.get(f"{axis}_model_parallel_size")) for axis in ("tensor", "pipeline")
    )
    if not tensor or not pipeline:
        compare.require_as_before(files, case.before)
    elif len(ranks) < tensor * pipeline:
        raise Fault(f"it has the files of {len(ranks)} of {tensor * pipeline} ranks")
    elif arguments.get("use_distributed_optimizer") is True and not arguments.get("no_save_optim"):
        for rank in ranks:
            if f"{rank}/{_OPTIMIZER}" not in files and f"{rank}/{_OPTIMIZER}" in case.before:
                raise MissingFiles(f"{rank}/{_OPTIMIZER} is missing, which the checkpoint before had")


LAYOUT = Layout(
    "megatron",
    recognize,
    matches,
    check,
    pointers=(PointerFile(_TRACKER, required_by="megatron", step_directory="iter_{:07d}"),),
    run_entries=(_TRACKER,),
)
