"""Checks a snapshot's records, beyond the types that schema.py declares.

A checksum shows that the bytes are the writer's, not that the writer was right. Each check raises ValueError
with the reason.
"""

import stat
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.limits import MAX_ID
from ckptfs.errors import Damaged
from ckptfs.model import Entry, is_valid_name, join, lineage, show, split
from ckptfs.repository import records
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.repository.snapshots import Snapshot

_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK)
_PATH_MAX = 4096


@contextmanager
def refusing(snapshot: str, key: bytes = b"") -> Iterator[None]:
    """Turn a failed check of a snapshot, or of its record `key`, into a Damaged error of one sentence."""
    try:
        yield
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        is_numbered = key[:1] in (records.VERSION, records.HEAD, records.GENERATION)
        name = records.number_of(key) if is_numbered else show(key[1:])
        what = f"has a bad record for {name!r:.200}" if key else "is malformed"
        raise Damaged(f"{snapshot} {what}: {error}. Move it out of the remote, or use a replica.") from None


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _within(low: int, high: int, *values: object) -> bool:
    return all(isinstance(value, int) and low <= value < high for value in values)


def _all(kind: type | tuple[type, ...], *values: object) -> bool:
    return all(isinstance(value, kind) for value in values)


def check_snapshot(snapshot: Snapshot, key: str) -> None:
    _require(snapshot.key == key, "it has another snapshot's name")
    _require(_within(0, MAX_ID, snapshot.last_id) and _all(float, snapshot.time), "its numbers are wrong")
    for part in snapshot.part_keys():
        check_path(part.encode())
    numbers = {part.number for part in snapshot.parts}
    _require(len(numbers) == len(snapshot.parts), "two parts of its index have one number")
    _require(_within(1, snapshot.last_id + 1, *numbers), "a part of its index has a wrong number")


def check_path(path: bytes) -> None:
    _require(not path or all(map(is_valid_name, path.split(b"/"))), "no file may have that name")


def check_id(number: int, last_id: int) -> None:
    _require(0 < number <= last_id, "its number is out of range")


def check_entry(entry: Entry) -> None:
    _require(_within(0, 1 << 16, entry.mode) and stat.S_IFMT(entry.mode) in _TYPES, "it is of no known type")
    _require(
        _within(0, 1 << 32, entry.uid, entry.gid, entry.rdev)
        and _within(-(1 << 63), 1 << 63, entry.atime, entry.mtime, entry.ctime)
        and _within(0, 1 << 62, entry.link),
        "its attributes are out of range",
    )
    version, target = entry.version, entry.target
    _require(
        _within(1, MAX_ID, version) if stat.S_ISREG(entry.mode) else version is None,
        "its content does not suit its type",
    )
    is_target = isinstance(target, bytes) and 0 < len(target) < _PATH_MAX and b"\0" not in target
    _require(is_target if stat.S_ISLNK(entry.mode) else target is None, "its link target is wrong")


def check_generation(generation: Generation) -> None:
    files = generation.files
    check_path(generation.path)
    _require(generation.path and b"" in files, "it is not a checkpoint")
    for path, entry in files.items():
        check_path(path)
        check_entry(entry)
    for path in filter(None, files):
        above = files.get(split(path)[0])
        _require(above and stat.S_ISDIR(above.mode), "a file of it is not in a directory")
    _check_info(generation.info)


def check_place(catalog: Catalog, torn: Generation) -> None:
    """Refuse a torn checkpoint that is, or may come to be, below a symbolic link.

    Restore puts an earlier save in the place of a torn one, and would write through the link.
    """
    directories = lineage(torn.run)
    links = {path for path in directories if (inode := catalog.tree.resolve(path)) and inode.target}
    for history in map(catalog.generations.at, directories):
        if any(generation.state is State.PARTIAL for generation in history):
            links |= {join(g.path, name) for g in history for name, entry in g.files.items() if entry.target}
    _require(links.isdisjoint(directories), "it is below a symbolic link")


def _check_info(info: CheckpointInfo) -> None:
    _require(
        _all(dict, info.metrics, info.pointers)
        and _all(list, info.best, *info.pointers.values())
        and _all(str, info.layout, info.series, info.fault or "", *info.best)
        and _all((int, float), *info.metrics.values())
        and _all(int, info.size, 0 if info.step is None else info.step),
        "what it says of the checkpoint is malformed",
    )
    for name, pointer in info.pointers.items():
        _require(len(pointer) == 2 and _all(str, *pointer), "a pointer of it is malformed")
        _require(is_valid_name(name.encode(errors="surrogateescape")), "no pointer may have that name")
