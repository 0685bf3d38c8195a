"""Orbax: a rename commits it, but it is deleted in place, so its indexes are checked against its files."""

import re

from ckptfs.formats import ocdbt
from ckptfs.formats.base import Source, Torn, Unreadable
from ckptfs_lifecycle.layouts import compare, contents
from ckptfs_lifecycle.layouts.model import Case, Facts, Fault, Listing, MissingFiles

FILE = re.compile(r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt")
_STEP_METADATA = "_CHECKPOINT_METADATA"
_TREE_METADATA = re.compile("_METADATA")


def describe(case: Case) -> Facts:
    metrics = contents.json_object(case.files.get("metrics/metrics"))
    if not metrics:
        metrics = (contents.json_object(case.files.get(_STEP_METADATA)) or {}).get("metrics")
    return Facts("orbax", metrics=contents.numbers(metrics) if isinstance(metrics, dict) else {})


def check(case: Case) -> set[str]:
    files = case.files
    if staged := [name for name in files if ".orbax-checkpoint-tmp" in name]:
        raise Fault(f"{min(staged).partition('/')[0]} was never committed")
    _check_items(case)
    databases = {name.partition("ocdbt.process_")[0] for name in files if "ocdbt.process_" in name}
    databases |= {
        name.removesuffix(ocdbt.MANIFEST)
        for name in files
        if contents.base(name) == ocdbt.MANIFEST and "ocdbt.process_" not in name
    }
    for prefix in contents.directories(files, _TREE_METADATA):
        if contents.require_json(files, f"{prefix}_METADATA").get("use_ocdbt"):
            databases.add(prefix)
    for prefix in sorted(databases):
        if f"{prefix}checkpoint" not in files:  # where older releases describe the tree
            contents.require(files, f"{prefix}_METADATA")
        _check_database(files, prefix)
    if not databases:
        compare.require_as_before(files, case.before)
    return set()


def _check_items(case: Case) -> None:
    present = {name.partition("/")[0] for name in case.files if "/" in name and "commit_success" not in name}
    if _STEP_METADATA not in case.files:
        if (
            lacking := {name.partition("/")[0] for name in case.before if name.endswith("/_METADATA")}
            - present
        ):
            raise MissingFiles(f"the item {min(lacking)} is missing, which the checkpoint before had")
        return
    handlers = contents.require_json(case.files, _STEP_METADATA).get("item_handlers")
    for item, handler in handlers.items() if isinstance(handlers, dict) else ():
        if item not in present and re.search(r"\.(Standard|PyTree|Json)CheckpointHandler$", str(handler)):
            raise Fault(f"the item {item} is missing")


def _check_database(files: Listing, prefix: str) -> None:
    opened = []

    def open_file(name: str) -> Source:
        opened.append(prefix + name)
        return contents.source(contents.require(files, prefix + name))

    try:
        sizes = ocdbt.needed_sizes(open_file)
    except Torn as error:
        raise Fault(f"{opened[-1]} {error}") from error
    except Unreadable:
        return
    for name, size in sorted(sizes.items()):
        contents.require(files, prefix + name, size)
