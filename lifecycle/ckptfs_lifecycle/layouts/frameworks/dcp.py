"""torch.distributed.checkpoint: shards, then `.metadata`, which gives each shard's size."""

import re

from ckptfs.formats import pickles
from ckptfs.formats.base import Torn, Unreadable
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Fault,
    Layout,
    Listing,
    ShardFormat,
)

FILE = re.compile(r"__\d+_\d+\.distcp|(__\d+)?\.metadata")
_SHARD = re.compile(r"__(\d+)_\d+\.distcp")


def recognize(directory: Directory) -> Evidence:
    return Evidence.FILES if directory.holds("_") and directory.holds_numbered("__") else Evidence.NONE


def check(case: Case, prefix: str) -> set[str]:
    """Check the checkpoint in the directory `prefix`, and return the shards that its metadata settles."""
    shards = _shards(case, prefix)
    if not shards and (contents.is_optimizer(prefix) or not case.files.get(f"{prefix}.metadata")):
        return set()  # `rm optimizer/*` leaves the hidden file behind.
    try:
        sizes = _needed(case, prefix)
    except Unreadable:
        return set()
    for name, size in sorted(sizes.items()):
        contents.require(case.files, name, size)
    return set(shards)


def _shards(case: Case, prefix: str) -> dict[str, str]:
    """Return each shard's rank, by the shard's name."""
    inside = contents.within(case.files, prefix)
    return {prefix + name: match[1] for name in inside if (match := _SHARD.fullmatch(name))}


def _needed(case: Case, prefix: str) -> dict[str, int]:
    """Return the size of each shard that the metadata names. Without collectives, each rank has its own."""
    ranks = set(_shards(case, prefix).values())
    indexes = {f"{prefix}__{rank}.metadata" for rank in ranks}
    if f"{prefix}.metadata" in case.files or not indexes & case.files.keys():
        indexes = {f"{prefix}.metadata"}
    for index in sorted(indexes):
        contents.require(case.files, index, 1 if ranks else 0)
    return {prefix + name: size for index in indexes for name, size in _sizes(case.files, index).items()}


def _sizes(files: Listing, index: str) -> dict[str, int]:
    source = contents.source(files[index])
    if source.head(1) not in (b"\x80", b"\0"):
        raise Unreadable("it is not a pickle")
    try:
        places = pickles.fields(pickles.walk(source, 0, source.size).value).get("storage_data")
    except Torn as error:
        raise Fault(f"{index} {error}") from error
    sizes: dict[str, int] = {}
    for place in pickles.fields(places).values():
        match pickles.fields(place):
            case {"relative_path": str(name), "offset": int(offset), "length": int(length)}:
                sizes[name] = max(sizes.get(name, 0), contents.count(offset + length) or 0)
    if not sizes:
        raise Unreadable("it names no shards")
    return sizes


# The rest of the directory is the user's own, so it matches `plain`, and `parts` finds the shards.
LAYOUT = Layout("dcp", recognize, shards=ShardFormat(FILE, check))
