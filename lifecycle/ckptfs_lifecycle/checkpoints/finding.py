"""Where the checkpoints are in the catalog's tree."""

import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ckptfs.errors import UsageError
from ckptfs.formats import ReadAt
from ckptfs.model import Entry, Inode, join, show, split
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.repository.judgement import Evidence
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.layouts import Found, Layouts
from ckptfs_lifecycle.layouts.contents import may_be_state


@dataclass
class Sighting:
    """A checkpoint as the tree showed it at one moment."""

    found: Found
    files: dict[bytes, Entry]
    """Each file at its latest sealed version. One that has none yet is left out."""
    writing: set[bytes]
    directories: dict[bytes, Origin]

    def versions(self) -> dict[bytes, int]:
        return {name: entry.version for name, entry in self.files.items() if entry.version}

    def generation(self, number: int, state: State, seen: int) -> Generation:
        """Return it as a generation that has yet to be judged."""
        found, evidence = self.found, Evidence(seen)
        info = CheckpointInfo(
            found.layout, found.series, found.step, staging=found.staging, writing=bool(self.writing)
        )
        evidence.removers = {name: origin.job for name, origin in self.directories.items()}
        if (origin := self.directories.get(b"")) and origin.marks & Mark.RENAMED:
            top = self.files[b""]
            if top.mtime < top.ctime == max(entry.ctime for entry in self.files.values()):
                evidence.renamed_by = origin.job
        return Generation(number, os.fsencode(found.path), self.files, state, time.time(), info, evidence)


def no_such_path(path: bytes) -> UsageError:
    return UsageError(f"There is no {show(path)} in this volume. `ckptfs ls` lists its checkpoints.")


def found_of(generation: Generation) -> Found:
    info = generation.info
    path, run = os.fsdecode(generation.path), os.fsdecode(generation.run)
    return Found(path, run, info.layout, info.series, info.step, info.staging)


class Finder:
    """Finds checkpoints in the tree. It caches its lookups, so use one for only one transaction."""

    def __init__(self, store: Store, layouts: Layouts) -> None:
        self._store = store
        self._tree = store.catalog.tree
        self._layouts = layouts
        self._directories: dict[str, Inode | None] = {}
        self._answers: dict[tuple[str, str], bool] = {}

    def _has(self, directory: str, prefix: str) -> bool:
        if directory not in self._directories:
            self._directories[directory] = self._tree.resolve(os.fsencode(directory))
        if (directory, prefix) not in self._answers:
            inode = self._directories[directory]
            self._answers[directory, prefix] = bool(
                inode and self._tree.has_prefix(inode.id, os.fsencode(prefix))
            )
        return self._answers[directory, prefix]

    def locate(self, path: bytes, inode: Inode | None) -> Found | None:
        """Return the checkpoint that is or contains `path`. `inode` is what the tree has there."""
        if inode is None or not (inode.is_dir or inode.is_file):
            return self._layouts.locate(os.fsdecode(split(path)[0]), True, self._has)
        return self._layouts.locate(os.fsdecode(path), inode.is_dir, self._has)

    def locate_file(self, path: bytes) -> Found | None:
        """Return the checkpoint that a regular file at `path` would be, or would be in."""
        return self._layouts.locate(os.fsdecode(path), False, self._has)

    def is_in_checkpoint(self, path: bytes, inode: Inode) -> bool:
        """Whether `path` is in a checkpoint. A directory of samples that is named for a step is none."""
        if (found := self.locate(path, inode)) is None:
            return False
        if any(own.name == found.layout for own in self._store.settings.layouts):
            return True
        top = self._tree.resolve(os.fsencode(found.path))
        assert top is not None
        files = (name for name, each in self._tree.walk(top) if each.is_file)
        return any(may_be_state(os.fsdecode(name)) for name in files)

    def below(self, path: bytes, top: Inode) -> Iterator[Found]:
        """Yield the checkpoint around `path`, or else all those under it."""
        stack = [(path, top)]
        while stack:
            path, inode = stack.pop()
            if found := self.locate(path, inode):
                yield found
            elif inode.is_dir:
                stack += [(join(path, name), child) for _, name, child in self._tree.children(inode.id)]

    def sight(self, found: Found) -> Sighting:
        top = self._tree.resolve(os.fsencode(found.path))
        assert top is not None
        inodes = dict(self._tree.walk(top))
        files = {name: inode.entry() for name, inode in inodes.items() if inode.version or not inode.is_file}
        writing = {name for name, inode in inodes.items() if self._is_unfinished(inode)}
        directories = {inode.id: name for name, inode in inodes.items() if inode.is_dir}
        origins = self._store.catalog.jobs.origins_of_inodes(directories)
        return Sighting(found, files, writing, {directories[id]: origin for id, origin in origins.items()})

    def _is_unfinished(self, inode: Inode) -> bool:
        """Whether a file may still change. One that was closed and captured whole only awaits RELEASE."""
        if inode.elsewhere:
            return not inode.is_captured_elsewhere
        return inode.work is not None and not (inode.closed_at and is_captured(self._store, inode))


def is_captured(store: Store, inode: Inode) -> bool:
    """Whether a file that is being written looks just as it did when its latest version was taken."""
    if inode.version is None or inode.work is None or store.catalog.versions[inode.version].hot != inode.work:
        return False
    try:
        found = store.hot_files.path(inode.work).stat()
    except FileNotFoundError:
        return False
    return (found.st_size, found.st_mtime_ns) == (inode.size, inode.mtime)


@dataclass(frozen=True)
class ListedFile:
    kind: str
    size: int
    mtime: int
    version: int
    target: str | None
    reader: ReadAt
    intact_as: str | None = None

    def read(self, offset: int, length: int) -> bytes:
        return self.reader(offset, length)


def listing(store: Store, contents: Contents, files: dict[bytes, Entry]) -> dict[str, ListedFile]:
    """Return the files in the form that the layouts inspect."""
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}
    sizes = {
        v.id: v.size for v in store.catalog.versions.among(e.version for e in files.values() if e.version)
    }
    return {
        os.fsdecode(name): ListedFile(
            kinds.get(stat.S_IFMT(entry.mode), "other"),
            sizes.get(entry.version or 0, 0),
            entry.mtime,
            entry.version or 0,
            (entry.target and os.fsdecode(entry.target)) or None,
            partial(contents.read, entry.version or 0),
        )
        for name, entry in files.items()
    }
