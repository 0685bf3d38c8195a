"""Compare a checkpoint with earlier saves, to find missing files, a deletion, or a mix of two saves."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import pairwise

from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Case, Fault, Listing, MissingFiles

_MARKERS = ("trainer_state.json", ".metadata", "metadata.json")
_SAVE_PAUSE_NS = 600 * 10**9
_RESHARDED = 0.98


def saved_files(files: Listing) -> list[str]:
    """Return the files that the save itself wrote, as opposed to those added long after it."""
    wanted = sorted((name for name in files if not contents.is_extra(name)), key=lambda one: files[one].mtime)
    has_payload = False
    for index, (previous, name) in enumerate(pairwise(wanted), 1):
        has_payload = has_payload or contents.is_payload(previous, files[previous])
        if has_payload and files[name].mtime - files[previous].mtime > _SAVE_PAUSE_NS:
            return wanted[:index]
    return wanted


def _families(files: Listing, wanted: Collection[str]) -> dict[str, list[int]]:
    """Group the sizes of files whose names differ only in their numbers."""
    sizes = defaultdict(list)
    for name in wanted:
        sizes[re.sub(r"\d+", "*", name)].append(files[name].size)
    return sizes


def require_as_before(files: Listing, before: Listing) -> None:
    """Fail if `files` look like the start of a save such as `before`, and not like another kind of save."""
    present = [name for name in files if not contents.is_extra(name)]
    have, had = _families(files, present), _families(before, saved_files(before))
    payload = [name for name in present if contents.is_payload(name, files[name])]
    if not _families(files, payload).keys() <= _families(before, before).keys():
        return
    if missing := sorted(had.keys() - have.keys()):
        raise MissingFiles(f"{missing[0]} is missing, which the checkpoint before had")
    fewer = [family for family in sorted(had) if len(have[family]) < len(had[family])]
    # Fewer ranks write fewer but larger shards.
    resharded = any(
        sum(have[family]) >= _RESHARDED * sum(had[family]) and max(have[family]) > 1.02 * max(had[family])
        for family in fewer
    )
    if fewer and not resharded:
        family = fewer[0]
        raise MissingFiles(
            f"it has {len(have[family])} of the {len(had[family])} files {family} of the one before"
        )


def _rewritten(case: Case) -> list[str]:
    return [
        name
        for name, node in case.files.items()
        if name in case.replaced
        and node.version != case.replaced[name].version
        and contents.is_payload(name, case.replaced[name])
    ]


def require_nothing_deleted(case: Case) -> None:
    """Fail if files of the save have gone and no new state has come."""
    gone = [name for name in saved_files(case.replaced) if name not in case.files]
    added = (name for name in case.files if name not in case.replaced)
    if gone and not _rewritten(case) and not any(contents.is_payload(one, case.files[one]) for one in added):
        raise Fault(f"{min(gone)} was deleted")


def mix(case: Case, leftovers: Collection[str], marker: str | None) -> str | None:
    """Say how the checkpoint mixes two saves, if it does. A new marker alone is an edit: it comes last."""
    old = [
        name
        for name, node in case.files.items()
        if name in case.replaced
        and name not in leftovers
        and node.kind == "file"
        and node.version == case.replaced[name].version
        and (
            contents.is_payload(name, node)
            or contents.base(name) in _MARKERS
            or contents.is_done_marker(name)
            or name == marker
        )
    ]
    new = _rewritten(case) or [
        name
        for name in case.files.keys() - case.replaced.keys()
        if name.endswith(".distcp") and name.removesuffix(contents.base(name)) + ".metadata" in old
    ]
    return f"{min(new)} is from a newer save than {min(old)}" if old and new else None
