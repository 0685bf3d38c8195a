"""Copy files out of a volume as plain objects, with no local copy.

A bucket cannot rename a draft into place, so order stands in for that: whatever tells a loader that a
checkpoint is there comes last. No object is ever replaced. One that already has the right bytes is left, so
an export that was cut short can be run again, and any other stops the export before it writes anything.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from itertools import groupby, takewhile
from typing import NamedTuple

from ckptfs.catalog.state import ENCRYPTED
from ckptfs.data.read.spans import groups
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import Entry, join, lineage, show, split
from ckptfs.progress import Notify, Progress, counting
from ckptfs.remote import AlreadyExists, RemoteSpec
from ckptfs.remote.plain import PART_BYTES, NewObject, Plain, part_size
from ckptfs.repository.chunks import MAX_CHUNK, Extent
from ckptfs.repository.keys import MARKER
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store
from ckptfs.store.version_stream import VersionStream
from ckptfs_accel import digest
from ckptfs_lifecycle.layouts import Layouts, contents
from ckptfs_lifecycle.transfer.places import above, plain_spec, refuse_volumes, require_outside
from ckptfs_lifecycle.transfer.selection import (
    EVERYTHING,
    Entries,
    Selection,
    entry_at,
    link_target,
    selected,
    without_links,
)

_COMMITS = re.compile(
    r"(__\d+)?\.metadata|trainer_state\.json|metadata\.json|_CHECKPOINT_METADATA|commit_success\.txt"
    r"|meta\.pt|data\.pt|random_states_\d+\.pkl"
)
"""The files with which the frameworks end a save."""


class Destination(NamedTuple):
    url: str
    plaintext: bool = False
    encryption: str | None = None
    kms_key: str | None = None


class Exported(NamedTuple):
    files: int
    size: int
    skipped: int
    """How many of the files were there already."""


def turn_of(key: str, size: int, markers: Sequence[str] = ()) -> tuple[int, int]:
    """Say when an object is written: after all those with an earlier turn. `markers` are the user's globs."""
    name, depth = contents.base(key), key.count("/")
    if Layouts.is_pointer_name(name):
        return 4, -depth
    if contents.is_done_marker(name) or any(fnmatchcase(f"/{key}", f"*/{glob}") for glob in markers):
        return 3, -depth
    if _COMMITS.fullmatch(name):
        return 2, -depth
    return int(not contents.holds_tensors(key, size)), 0


def export(
    store: Store,
    path: bytes,
    destination: Destination,
    tell: Notify,
    progress: Progress | None = None,
    selection: Selection = EVERYTHING,
) -> Exported:
    """Make the URL the copy of `path`: a prefix for a directory, and an object for a file."""
    spec = plain_spec(store, destination.url, destination.encryption, destination.kms_key)
    if store.catalog.get(ENCRYPTED) and not destination.plaintext:
        raise UsageError(
            f"This volume is encrypted, and the objects in {spec.url} would not be. "
            "Add --plaintext to allow that."
        )
    if doubt := not (spec.encryption or spec.kms_key) and spec.of_volume().doubt:
        raise UsageError(doubt)
    path = link_target(store.catalog, path)
    with (
        selected(store, path, selection, tell) as entries,
        closing(open_reader(store, store.settings.read_timeout)) as reader,
    ):
        versions = _files(store, path, entries, tell)
        if is_file := b"" in versions:
            place = None if destination.url.endswith("/") else above(spec)
            spec, name = place or (spec, os.fsdecode(split(path)[1]))
            versions = {os.fsencode(name): versions[b""]}
        files = {
            _key(spec, name): VersionStream(store, reader, version, path if is_file else join(path, name))
            for name, version in versions.items()
        }
        require_outside(store, (f"{spec.url.rstrip('/')}/{key}" for key in files))
        if spec.is_directory:
            os.makedirs(spec.url, exist_ok=True)
        total = sum(file.size for file in files.values())
        plain = Plain(spec, store.settings.read_timeout)
        run = _Export(plain, files, store.settings.memory, counting(progress, total))
        markers = [layout.marker for layout in store.settings.layouts if layout.marker]
        return Exported(len(files), total, run.run(markers))


def _files(store: Store, top: bytes, entries: Entries, tell: Notify) -> dict[bytes, int]:
    """Return each file's version. A link to a file stands for a copy of it."""
    inside = {join(top, name): entry for name, entry in entries.items()}
    found, left_out = {}, []

    def lookup(path: bytes) -> Entry | None:
        return inside.get(path) or entry_at(store.catalog, path)

    for name, entry in entries.items():
        real = without_links(lookup, join(top, name)) if entry.target else None
        target = entry if real is None else lookup(real)
        if target and target.version:
            found[name] = target.version
        elif not stat.S_ISDIR(entry.mode):
            left_out.append(join(top, name))
    if not found:
        raise UsageError(f"There is no file in {show(top)} to export. `ckptfs ls` lists the checkpoints.")
    if left_out:
        others = f" and {len(left_out) - 1} more" if left_out[1:] else ""
        tell(f"Left out {show(left_out[0])}{others}. An object can hold only a file, or a link to a file.")
    return found


def _key(spec: RemoteSpec, name: bytes) -> str:
    key = os.fsdecode(name)
    if spec.is_directory or (key.isprintable() and spec.scheme.keeps_name(key)):
        return key
    raise UsageError(
        f"{show(name)} is not a name that {spec.scheme.title} keeps. Rename it, or --exclude it."
    )


def _above(key: str) -> list[str]:
    return [os.fsdecode(place) for place in lineage(os.fsencode(key))[:-1]]


def _pieces(file: VersionStream) -> list[Extent]:
    """Cover a file with its extents, and with pieces that have no hash between them."""
    pieces, position = list[Extent](), 0
    for extent in (*(file.extents or ()), Extent(file.size, 0, b"")):
        gap = range(position, extent.offset, MAX_CHUNK)
        pieces += [*(Extent(at, min(MAX_CHUNK, gap.stop - at), b"") for at in gap), extent]
        position = extent.end
    return pieces[:-1]


class _Export:
    def __init__(
        self, plain: Plain, files: dict[str, VersionStream], memory: int, step: Callable[[int], None]
    ) -> None:
        self._plain, self._files, self._step = plain, files, step
        self._streams = max(2, memory // (2 * max(part_size(file.size) for file in files.values())))

    def run(self, markers: Sequence[str]) -> int:
        """Write what is missing, and return how many objects were there."""
        tops = {"", *(f"{key.partition('/')[0]}/" for key in self._files if "/" in key)}
        markers_there = filter(self._plain.find, (top + MARKER for top in sorted(tops)))
        refuse_volumes(self._plain.url, markers_there, "Export to another prefix.")
        there = self._existing()
        self._require_same(there)
        self._step(sum(there.values()))
        turns = {key: turn_of(key, file.size, markers) for key, file in self._files.items()}
        missing = sorted(self._files.keys() - there.keys(), key=lambda key: (turns[key], key))
        for _, keys in groupby(missing, turns.get):
            self._write(list(keys))
        self._plain.drop_unfinished({key: file.size for key, file in self._files.items()})
        return len(there)

    def _existing(self) -> dict[str, int]:
        """Return the sizes of the objects that have our keys."""
        end, sizes = f"{max(self._files)}0", dict[str, int]()  # "0" comes just after "/".
        directories = {place for key in self._files for place in _above(key)}
        listing = self._plain.list(os.path.commonprefix([*self._files, *directories]))  # noqa: RUF071
        for found in takewhile(lambda each: each.key < end, listing):
            if found.key in directories or not self._files.keys().isdisjoint(_above(found.key)):
                raise self._in_the_way(found.key)
            if found.key in self._files:
                sizes[found.key] = found.size
        return sizes

    def _in_the_way(self, key: str) -> UsageError:
        return UsageError(
            f"{self._plain.url}/{key} already exists with other content, and an export overwrites nothing. "
            "Give a new prefix, or remove that."
        )

    def _require_same(self, sizes: dict[str, int]) -> None:
        """Read objects back, and check them against the files' hashes."""

        def compare(part: tuple[str, list[Extent]]) -> None:
            key, pieces = part
            file, start = self._files[key], pieces[0].offset
            data = memoryview(self._plain.read(key, start, pieces[-1].end - start))
            for piece in pieces:
                theirs = data[piece.offset - start : piece.end - start]
                if digest(theirs) != (piece.hash or digest(file.read(piece.offset, piece.size))):
                    raise self._in_the_way(key)

        for key in (key for key, size in sizes.items() if size != self._files[key].size):
            raise self._in_the_way(key)
        cut = ((key, _pieces(self._files[key])) for key in sizes)
        parts = ((key, each[run.start : run.stop]) for key, each in cut for run in groups(each, PART_BYTES))
        for _ in self._plain.downloads.map(compare, parts, self._streams):
            pass

    def _write(self, keys: list[str]) -> None:
        objects = {key: self._plain.create(key, self._files[key].size) for key in keys}
        taken = set[str]()

        def write(part: tuple[str, int]) -> None:
            key, number = part
            try:
                self._step(objects[key].write(number, self._files[key].read))
            except AlreadyExists:  # Perhaps by an attempt of ours whose answer was lost.
                taken.add(key)

        try:
            for _ in self._plain.uploads.map(write, self._in_turns(objects), self._streams):
                pass
        finally:
            for new in objects.values():
                new.abandon()
        for key in taken:
            if (found := self._plain.find(key)) is None:
                raise CkptfsError(f"The upload of {self._plain.url}/{key} was aborted. Run the export again.")
            self._require_same({key: found.size})

    def _in_turns(self, objects: dict[str, NewObject]) -> Iterator[tuple[str, int]]:
        """Yield the parts of several objects in turn, since some services take one object's only in order."""
        keys = sorted(objects, key=lambda key: -objects[key].parts)
        for start in range(0, len(keys), self._streams):
            batch = keys[start : start + self._streams]
            for number in range(objects[batch[0]].parts):
                yield from ((key, number) for key in batch if number < objects[key].parts)
