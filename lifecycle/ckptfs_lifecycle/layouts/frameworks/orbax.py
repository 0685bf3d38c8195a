"""Orbax: a rename commits a save, but deletion is in place, so the indexes are checked against the files."""

import re
from collections.abc import Iterator
from string import digits

from ckptfs.formats import ocdbt
from ckptfs.formats.base import Source, Torn, Unreadable
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Fault,
    Has,
    Lack,
    Layout,
    Listing,
    Summary,
)

FILE = re.compile(r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt")
_STEP_METADATA = "_CHECKPOINT_METADATA"
_TREE_METADATA = re.compile("_METADATA")
_OWN_FILES = (_STEP_METADATA, "_METADATA", "manifest.ocdbt")
_ITEMS = ("default", "metrics", "items", "state", "params", "commit_success.txt")
_SIBLING_PROBES = 24


def recognize(directory: Directory) -> Evidence:
    name, holds = directory.final_name, directory.holds
    if ".orbax-checkpoint-tmp" in directory.name:
        return Evidence.CERTAIN
    if holds("_") and any(map(holds, _OWN_FILES)):
        return Evidence.FILES
    # A bare number is as often a job's id. Orbax picks it even when it is empty or half deleted.
    if name.isascii() and name.isdigit() and (not holds("") or any(map(holds, _ITEMS))):
        return Evidence.LIKELY_NAME if _has_step(directory.run, directory.has) else Evidence.NONE
    return Evidence.NONE


def _has_step(run: str, has: Has) -> bool:
    """Whether the run holds an Orbax step. This tries a few directories, finding their names by digit."""
    pending = [""]
    for _ in range(_SIBLING_PROBES):
        if not pending:
            break
        prefix = pending.pop()
        if prefix and has(f"{run}/{prefix}" if run else prefix, _STEP_METADATA):
            return True
        pending += [prefix + digit for digit in digits if has(run, prefix + digit)]
    return False


def matches(case: Case) -> bool:
    return case.found.layout == "orbax" or bool(contents.directories(case.files, FILE))


def describe(case: Case) -> Summary:
    metrics = contents.json_object(case.files.get("metrics/metrics"))
    if not metrics:
        metrics = (contents.json_object(case.files.get(_STEP_METADATA)) or {}).get("metrics")
    step = case.found.step if _STEP_METADATA in case.files else None  # Only a step has that file.
    return Summary("orbax", step, contents.numbers(metrics) if isinstance(metrics, dict) else {})


def check(case: Case) -> set[str]:
    files = case.files
    if staged := [name for name in files if ".orbax-checkpoint-tmp" in name]:
        raise Fault(f"{min(staged).partition('/')[0]} was never committed")
    if _STEP_METADATA in files:
        contents.require_json(files, _STEP_METADATA)
    databases = {name.partition("ocdbt.process_")[0] for name in files if "ocdbt.process_" in name}
    for prefix in sorted(databases):
        if f"{prefix}checkpoint" not in files:  # where older releases describe the tree
            contents.require(files, f"{prefix}_METADATA")
    databases |= {
        name.removesuffix(ocdbt.MANIFEST)
        for name in files
        if contents.base(name) == ocdbt.MANIFEST and "ocdbt.process_" not in name
    }
    for prefix in contents.directories(files, _TREE_METADATA):
        if contents.require_json(files, f"{prefix}_METADATA").get("use_ocdbt"):
            databases.add(prefix)
    for prefix in sorted(databases):
        _check_database(files, prefix)
    return set()


def expect(case: Case) -> Iterator[Lack]:
    present = {name.partition("/")[0] for name in case.files if "/" in name and "commit_success" not in name}
    handlers = (contents.json_object(case.files.get(_STEP_METADATA)) or {}).get("item_handlers")
    for item, handler in handlers.items() if isinstance(handlers, dict) else ():
        if item not in present and re.search(r"\.(Standard|PyTree|Json)CheckpointHandler$", str(handler)):
            yield Lack(f"the item {item} is missing")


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


# Without the optimizer's files, the metadata would name an item that is gone.
LAYOUT = Layout("orbax", recognize, matches, check, expect, describe, optimizer_is_removable=False)
