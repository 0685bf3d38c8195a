"""Megatron-LM: iter_N holds a distributed checkpoint and then `metadata.json`, or a directory per rank."""

import re
from collections.abc import Iterator

from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Lack, Layout, PointerFile, Summary

_RANK = re.compile(r"mp_rank_\d\d(_\d{3}){0,2}(?=/(model_(optim_)?rng|distrib_optim)\.pt)")
_MODEL = "model_optim_rng.pt"
_MARKER = "metadata.json"
TRACKER = "latest_checkpointed_iteration.txt"


def recognize(directory: Directory) -> Evidence:
    name = directory.final_name
    if re.fullmatch(r"iter_\d{7,}", name) or (name == "release" and directory.has(directory.run, TRACKER)):
        return Evidence.NAME
    return Evidence.NONE


def matches(case: Case) -> bool:
    """Look for Megatron's files, because other programs name directories iter_N too."""
    return case.found.layout == "megatron" and (_has_own_files(case) or ".metadata" in case.files)


def _has_own_files(case: Case) -> bool:
    return any(name in (_MARKER, "common.pt") or _RANK.match(name) for name in case.files)


def describe(case: Case) -> Summary:
    return Summary("megatron" if _has_own_files(case) else "dcp")


def check(case: Case) -> set[str]:
    if _MARKER in case.files:
        contents.require_json(case.files, _MARKER)
    return set()


def expect(case: Case) -> Iterator[Lack]:
    ranks = sorted({match[0] for name in case.files if (match := _RANK.match(name))})
    if not ranks:
        yield from () if _MARKER in case.files else [Lack(f"{_MARKER} is missing", is_commit=True)]
        return
    for rank in ranks:
        if not {f"{rank}/{_MODEL}", f"{rank}/model_rng.pt"} & case.files.keys():  # Releases differ.
            yield Lack(f"{rank}/{_MODEL} is missing")
    arguments = fields(contents.torch_fields(case.files.get(f"{ranks[0]}/{_MODEL}")).get("args"))
    tensor, pipeline = (
        contents.count(arguments.get(f"{axis}_model_parallel_size")) or 1 for axis in ("tensor", "pipeline")
    )
    if len(ranks) < tensor * pipeline:
        yield Lack(f"it has the files of {len(ranks)} of {tensor * pipeline} ranks")


LAYOUT = Layout(
    "megatron",
    recognize,
    matches,
    check,
    expect,
    describe,
    pointers=(PointerFile(TRACKER, required_by="megatron", step_directory="iter_{:07d}"),),
    run_entries=(TRACKER,),
)
