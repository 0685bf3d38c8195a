"""A directory of the user's own making. It is whole when its files are, and it has what the last one had."""

from ckptfs_lifecycle.layouts import compare, contents, dcp, deepspeed, hf, names, parts
from ckptfs_lifecycle.layouts.model import Case, Facts, Fault


def describe(case: Case) -> Facts:
    if case.found.layout == "lightning":
        return Facts("lightning")
    return Facts("dcp" if contents.directories(case.files, dcp.FILE) else "directory")


def _begins_next_save(case: Case, temporary: str) -> bool:
    """`model.pt.tmp` takes nothing from a save that has written its own `model.pt`."""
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
