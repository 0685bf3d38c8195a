"""torch.distributed.checkpoint: shards, then `.metadata`, which gives each shard's size."""

import re

from ckptfs.formats import pickles
from ckptfs.formats.base import Torn, Unreadable
from ckptfs_lifecycle.layouts import compare, contents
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
_BLOCK = 512


def recognize(directory: Directory) -> Evidence:
    return Evidence.FILES if directory.holds("_") and directory.holds_numbered("__") else Evidence.NONE


def check(case: Case, prefix: str) -> set[str]:
    """Check the checkpoint in the directory `prefix`, and return the shards that it does not use."""
    files = case.files
    inside = contents.within(files, prefix)
    shards = {prefix + name: match[1] for name in inside if (match := _SHARD.fullmatch(name))}
    indexes = {f"{prefix}.metadata"}
    by_rank = {prefix + name for name in inside if re.fullmatch(r"__\d+\.metadata", name)}
    if by_rank and ".metadata" not in inside:  # saved without collectives: nothing says how many ranks
        ranks = max(len(by_rank), len(set(shards.values())))
        indexes = {f"{prefix}__{rank}.metadata" for rank in range(ranks)}
        compare.require_as_before(inside, contents.within(case.before, prefix))
    for index in sorted(indexes):
        contents.require(files, index, 1)
    try:
        sizes = {prefix + name: size for index in indexes for name, size in _sizes(files, index).items()}
    except Unreadable:
        compare.require_as_before(inside, contents.within(case.before, prefix))
        contents.require_intact(files, shards)
        return set()
    for name, size in sorted(sizes.items()):
        node = contents.require(files, name, size)
        # Direct I/O may pad a shard to whole blocks.
        if name in shards and node.kind == "file" and node.size > size and node.size % _BLOCK:
            raise Fault(f"{name} has {node.size} bytes, but its .metadata was written for {size}")
    return shards.keys() - sizes.keys()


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


# The rest of the directory is the user's own, so `plain` validates it and finds the shards there.
LAYOUT = Layout("dcp", recognize, shards=ShardFormat(FILE, check))
