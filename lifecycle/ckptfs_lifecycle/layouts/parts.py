"""Check the sharded formats that any layout may hold in any of its directories."""

import re
from contextlib import suppress

from ckptfs.formats.base import Unreadable
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Case, Fault

_INDEX = re.compile(r".*\.(safetensors|bin)\.index\.json")
_NUMBERED = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.(?:safetensors|bin))")


def check(case: Case) -> set[str]:
    """Raise `Fault` if a part lacks a shard. Return the shards that no part uses."""
    wanted = [name for name in case.files if not contents.is_extra(name)]
    leftovers = _check_indexed(case, wanted)
    for shards in case.shard_formats:
        for prefix in contents.directories(wanted, shards.file):
            leftovers |= shards.check(case, prefix)
    return leftovers


def _check_indexed(case: Case, wanted: list[str]) -> set[str]:
    """Check weights that are split as Hugging Face does it: numbered shards, then an index."""
    used: set[str] = set()
    for index in filter(_INDEX.fullmatch, wanted):
        contents.require_json(case.files, index)
        with suppress(Unreadable):
            used |= _named_by(case, index)
    for name in sorted(used):
        contents.require(case.files, name, 1)
    shards = {name: match for name in wanted if (match := _NUMBERED.fullmatch(name))}
    indexed = {shards[name][1] for name in used if name in shards}
    for stem, tail, total in sorted({(match[1], match[3], int(match[4])) for match in shards.values()}):
        have = sum(match[1] == stem and match[3] == tail for match in shards.values())
        if stem not in indexed and have < total:
            raise Fault(f"it has {have} of the files {stem}*{tail}")
    return {name for name, match in shards.items() if match[1] in indexed and name not in used}


def _named_by(case: Case, index: str) -> set[str]:
    """Return the shards that an index names, up to the first that is missing."""
    prefix, shards = index.removesuffix(contents.base(index)), set()
    for name in contents.json_entries(case.files[index], "weight_map"):
        if isinstance(name, str):
            shards.add(prefix + name)
            if prefix + name not in case.files:
                break
    return shards
