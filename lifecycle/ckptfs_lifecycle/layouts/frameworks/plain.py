"""Any other directory. It is whole when its files are intact and it has the files of the save before."""

import re

from ckptfs_lifecycle.layouts import compare, contents, names, parts
from ckptfs_lifecycle.layouts.frameworks import dcp, deepspeed, hf
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Fault,
    Layout,
    Summary,
)

_COUNTER = r"(?:checkpoint|ckpt|chkpt|snapshot|(?:global[-_]?)?step|iter|iteration|epoch|update)[-_=.]?\d+"
_STEP_DIRECTORY = re.compile(
    rf"(?:(?:checkpoint|ckpt|model|best|last)[-_])*{_COUNTER}"
    rf"(?:[-_]{_COUNTER}|[-_][a-z_]*(?:loss|acc|ppl|score)[-_=]?-?\d+\.\d+|-last)*",
    re.IGNORECASE,
)
_PREFIXED = re.compile(r".+[-_](?:checkpoint|ckpt)[-_]\d+")
_REUSED = re.compile(
    r"(?:(?:checkpoint|ckpt)[-_])?(?:last|latest|best)(?:[-_](?:checkpoint|ckpt|model))?"
    r"|(?:checkpoint|ckpt)[-_]final"
)
_WEIGHTS = ("model.", "model-00001-of-", "optim", "pytorch_model", "adapter_model.")


def recognize(directory: Directory) -> Evidence:
    name = directory.final_name
    if _STEP_DIRECTORY.fullmatch(name):
        return Evidence.GENERIC_NAME
    if (_PREFIXED.fullmatch(name) or _REUSED.fullmatch(name)) and any(map(directory.holds, _WEIGHTS)):
        return Evidence.GENERIC_NAME
    return Evidence.NONE


def describe(case: Case) -> Summary:
    if case.found.layout == "lightning":
        return Summary("lightning")
    return Summary("dcp" if contents.directories(case.files, dcp.FILE) else "directory")


def _begins_next_save(case: Case, temporary: str) -> bool:
    """Whether a temporary file is the next save's: `model.pt.tmp`, when this save has its `model.pt`."""
    final = names.without_temporary(temporary)
    now, before = case.files.get(final), case.replaced.get(final)
    return final != temporary and now is not None and (before is None or before.version != now.version)


def check(case: Case) -> set[str]:
    files = case.files
    leftovers = parts.check(case)
    # A temporary file that is older than all else was left by an attempt that was then repeated.
    newest = max(
        (node.version for name, node in files.items() if contents.is_payload(name, node)), default=-1
    )
    marked = any(map(contents.is_done_marker, files))
    for name, node in sorted(files.items()):
        if (
            names.is_temporary(name)
            and node.version > newest
            and not (marked or _begins_next_save(case, name))
        ):
            raise Fault(f"{name} never got its final name")
    sharded = contents.directories(files, dcp.FILE)

    def unindexed(name: str) -> bool:
        return (
            not dcp.FILE.fullmatch(contents.base(name))
            or name.removesuffix(contents.base(name)) not in sharded
        )

    rest = {name: node for name, node in files.items() if unindexed(name)}
    if case.found.layout == "lightning" and "" in sharded:
        contents.require(files, "meta.pt")
    if not marked:
        before = {name: node for name, node in case.before.items() if unindexed(name)}
        if "" in sharded:  # exports are often put beside the shards
            before = {name: node for name, node in before.items() if "/" not in name}
        compare.require_as_before(rest, before)
    wanted = [name for name in rest.keys() - leftovers if not contents.is_extra(name)]
    contents.require_intact(files, (name for name in wanted if not deepspeed.FILE.search(name)))
    for name in wanted:
        if name.endswith(".json") and not files[name].size and not marked:
            raise Fault(f"{name} is empty")
    hf.require_not_first_attempt(case)
    return leftovers


LAYOUT = Layout("directory", recognize, lambda _: True, check, describe)
