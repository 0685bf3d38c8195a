"""Inspect the sharded formats that any layout may hold in any of its directories."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ckptfs.formats.base import Unreadable
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Case, Lack, ShardFormat

_INDEX = re.compile(r".*\.((safetensors|bin)\.index|weights)\.json")
_NUMBERED = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.(?:safetensors|bin))")
# DCP's Hugging Face writer puts the rank in front, and a rank writes only the files that its layers are in.
_BY_RANK = re.compile(r"shard-\d+-.*")


def check(case: Case) -> set[str]:
    """Raise `Fault` if an index names a shard that is missing. Return the files that need no other check."""
    settled = _check_indexed(case)
    for shards, prefix in _sharded(case):
        settled |= shards.check(case, prefix)
    return settled


def expect(case: Case) -> Iterator[Lack]:
    for shards, prefix in _sharded(case):
        yield from shards.expect(case, prefix)
    if not any(map(_INDEX.fullmatch, case.files)):
        counts = Counter(match.groups() for match in _numbered(case).values())
        for (stem, tail, total), have in sorted(counts.items()):
            if have < int(total) and not _BY_RANK.fullmatch(contents.base(stem)):
                yield Lack(f"it has {have} of the files {stem}*{tail}")


def _wanted(case: Case) -> list[str]:
    return [name for name in case.files if not contents.is_extra(name)]


def _sharded(case: Case) -> Iterator[tuple[ShardFormat, str]]:
    wanted = _wanted(case)
    return ((one, prefix) for one in case.shard_formats for prefix in contents.directories(wanted, one.file))


def _numbered(case: Case) -> dict[str, re.Match[str]]:
    return {name: match for name in _wanted(case) if (match := _NUMBERED.fullmatch(name))}


def _check_indexed(case: Case) -> set[str]:
    """Check weights that are split into shards with an index. Return the shards that no index uses."""
    used: set[str] = set()
    for index in filter(_INDEX.fullmatch, _wanted(case)):
        if not _is_superseded(case, index):
            contents.require_json(case.files, index)
            with suppress(Unreadable):
                used |= _named_by(case, index)
    for name in sorted(used):
        contents.require(case.files, name, 1)
    shards = _numbered(case)
    indexed = {shards[name][1] for name in used if name in shards}
    return {name for name, match in shards.items() if match[1] in indexed and name not in used}


def _is_superseded(case: Case, index: str) -> bool:
    """Whether a loader prefers another file, as it does after the shards were merged or converted."""
    prefix = index.removesuffix(contents.base(index))
    preferred = {index.removesuffix(".index.json")}
    if contents.base(index) == "pytorch_model.bin.index.json":
        preferred |= {f"{prefix}model.safetensors", f"{prefix}model.safetensors.index.json"}
    return any(name in case.files for name in preferred - {index})


def _named_by(case: Case, index: str) -> set[str]:
    """Return the shards that an index names, up to the first that is missing."""
    prefix, shards = index.removesuffix(contents.base(index)), set()
    for name in contents.json_entries(case.files[index], "weight_map"):
        if isinstance(name, str):
            shards.add(prefix + name)
            if prefix + name not in case.files:
                break
    return shards
