"""Round one save: find its edits, upload the files that they make, and put those in the tree.

The new files are uploaded as an import's are, and nothing names them until one transaction swaps them in. So
a kill leaves the exact save or the rounded one.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from msgspec import structs

from ckptfs.catalog.garbage import Garbage
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.versions import IMPORT_HOLDER
from ckptfs.data.write import Source
from ckptfs.data.write.matches import Match
from ckptfs.data.write.sources import Rewrite
from ckptfs.errors import CkptfsError
from ckptfs.formats import base
from ckptfs.model import Entry, join, split
from ckptfs.repository.chunks import Extent, overlapping
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.judgement import Rounding, Verdict
from ckptfs.store.store import Store
from ckptfs_accel import DType
from ckptfs_lifecycle.checkpoints import moving
from ckptfs_lifecycle.checkpoints.finished import save_of
from ckptfs_lifecycle.checkpoints.saves import files_of, is_loose
from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention.gc.repack import Repacker
from ckptfs_lifecycle.retention.rounding.edits import MANTISSA, Edit, Edited, with_crcs
from ckptfs_lifecycle.retention.rounding.exact import ExactFiles
from ckptfs_lifecycle.retention.rounding.masters import copied_masters
from ckptfs_lifecycle.retention.rounding.roles import Part, Role, is_averaged, optimizer_state

_CHECKSUMS = names.words(r"integrity|checksums?|hashes|(md5|sha\d*|crc\d*)(sums?)?")
_ATTEMPTS = 3


@dataclass
class File:
    """A file that rounding would change."""

    generation: Generation
    name: bytes
    exact: base.Source
    extents: list[Extent]
    parts: list[tuple[Part, list[Edit]]]
    matches: list[Match]
    """Its masters, with their copies."""
    new_version: int = 0

    @property
    def path(self) -> bytes:
        return join(self.generation.path, self.name)

    @property
    def version(self) -> int:
        return self.generation.versions()[self.name]

    def edits(self, role: Role | None = None) -> list[Edit]:
        return [edit for part, edits in self.parts if role in (None, part.role) for edit in edits]

    def chunks(self, role: Role | None = None) -> set[bytes]:
        """Return the exact chunks that the edits replace."""
        positions = (overlapping(self.extents, edit.offset, edit.size) for edit in self.edits(role))
        return {self.extents[position].hash for each in positions for position in each}


class Rounder:
    """Rounds one save. `files` is what that would change, and is found without reading the moments."""

    def __init__(self, store: Store, save: Sequence[Generation], rule: Rounding, exact: ExactFiles) -> None:
        self._store, self._catalog, self._save = store, store.catalog, save
        self._rule, self._exact = rule, exact
        self.files = list(self._find())

    def _find(self) -> Iterator[File]:
        places = {os.fsdecode(n or split(g.path)[1]): (g, n) for g in self._save for n in g.versions()}
        if any(_CHECKSUMS.search(label) and not label.endswith(names.STATE_SUFFIXES) for label in places):
            return  # A loader that checks them would refuse the new files.
        sources = {
            label: self._exact.source(g.versions()[name], join(g.path, name))
            for label, (g, name) in places.items()
        }
        state = optimizer_state(sources)
        folders = (g.name for g in self._save if not is_loose(g))
        has_masters = self._rule.masters and not any(map(is_averaged, folders))
        matches = copied_masters(sources, state) if has_masters else {}
        for label, parts in state.items():
            (g, name), own = places[label], matches.get(label, [])
            done = g.evidence.rounded.get(name, Rounding())
            bits = None if done.covers(Rounding(self._rule.bits)) else self._rule.bits
            edits = _edits(parts, bits, [] if done.masters else own)
            inode = self._catalog.tree.resolve(join(g.path, name)) if g.visible else None
            # Another name of the file may be in a checkpoint that stays exact.
            if edits and not (inode.entry() if inode else g.files[name]).link:
                extents = self._catalog.chunks.extents(g.versions()[name])
                yield File(g, name, sources[label], extents, edits, own)

    def upload(self, publisher: Callable[[], Publisher], cancel: threading.Event | None) -> None:
        """Store the rounded files, and drop from `files` those that would be the same."""
        self._exact.rewind()
        edited = [(file, with_crcs(file.exact, file.parts)) for file in self.files]
        for file, new in edited:
            kept = set(new.edits)
            file.parts = [(part, edits) for part, edits in file.parts if edits[0] in kept]
        self.files = [file for file in self.files if file.parts]
        if not self.files:
            return
        own, garbage = publisher(), Garbage(self._catalog)
        # A copy that is derived from its exact master would keep that alive, and could not serve the new one.
        derived = garbage.derived_from({hash for file in self.files for hash in file.chunks(Role.MASTER)})
        Repacker(self._store, own.lease).detach(derived)
        sources = [self._source(file, new) for file, new in edited if file.parts]
        for _ in range(_ATTEMPTS):  # gc may take a chunk that nothing refers to yet.
            self._exact.rewind()
            for error in own.packer().pack(sources, None, cancel).values():
                raise error
            if not (sources := [s for s in sources if not self._catalog.versions[s.version].stored]):
                garbage.withdraw_keyframes({hash for file in self.files for hash in file.chunks()})
                return
        raise CkptfsError("A part of it is damaged in the remote. Run `ckptfs verify --repair`.")

    def _source(self, file: File, new: Edited) -> Source:
        with self._catalog.write():
            file.new_version = self._catalog.versions.add(file.exact.size, None, synced=1)
            self._catalog.versions.add_refs(IMPORT_HOLDER, [file.new_version])
        changes = [Extent(offset, size, b"") for offset, size in new.changes()]
        rewrite = Rewrite(file.extents, changes, file.matches, b"rounded to %d" % self._rule.bits)
        streams = {file.path: base.Source(new.read, file.exact.size)}
        return Source.streamed(file.new_version, file.path, streams)._replace(rewrite=rewrite)

    def swap(self, current: Sequence[Generation]) -> None:
        """Put the uploaded files in place. The caller is inside `surveyed`, and passes what that saw."""
        catalog = self._catalog
        with catalog.write():
            for exact in current:
                entries = _entries(self._store, exact)
                tried = exact.evidence.rounding_tried.with_also(self._rule)
                new = replace(exact, evidence=structs.replace(exact.evidence, rounding_tried=tried))
                if not (files := [file for file in self.files if file.generation.id == exact.id]):
                    catalog.generations.save(new)
                    continue
                for file in files:
                    if entries[file.name].link:
                        raise moving.Changed("It has just been linked.")
                    entries[file.name] = entries[file.name]._replace(version=file.new_version)
                    if exact.visible:
                        self._replace(file.path, entries[file.name])
                rounded = replace(self._rounded(new, files), id=catalog.tick(), files=entries)
                catalog.generations.save(_displaced(new, rounded))
                catalog.generations.save(rounded)

    def _replace(self, path: bytes, entry: Entry) -> None:
        """Give the name a new inode, so that whoever has the file open goes on reading the exact one."""
        tree, (directory, name) = self._catalog.tree, split(path)
        tree.remove(parent := moving.directory_at(self._store, directory), name, None)
        tree.link(parent, name, tree.make(entry), None)

    def _rounded(self, exact: Generation, files: Sequence[File]) -> Generation:
        """Return it with the evidence of the same save, so that its verdict and its place stay."""
        evidence = structs.replace(exact.evidence, rounded={**exact.evidence.rounded})
        if not evidence.seen:  # Version 0.1.0 recorded none, and the new ids would make it look new.
            evidence.seen, evidence.files, evidence.saved_at = exact.id, files_of(exact), exact.saved_at
            evidence.verdict, evidence.final = Verdict.FINISHED, True
        evidence.save = save_of(exact)
        for file in files:
            now = Rounding(self._rule.bits * bool(file.edits(Role.MOMENT)), bool(file.edits(Role.MASTER)))
            evidence.rounded[file.name] = now.with_also(evidence.rounded.get(file.name, Rounding()))
        return replace(exact, evidence=evidence)


def _displaced(exact: Generation, by: Generation) -> Generation:
    """Return it as deleted by no job, so that healing does not bring it back for one that has crashed.

    It keeps `rounding_tried`, so that it stays exact if it is undeleted.
    """
    info, evidence = replace(exact.info, archived=False), structs.replace(exact.evidence, deleted_by=by.id)
    return replace(exact, state=State.DELETED, state_at=time.time(), info=info, evidence=evidence)


def _entries(store: Store, generation: Generation) -> dict[bytes, Entry]:
    """Return its files as they are now. Raises `moving.Changed` unless they have the same content."""
    if generation.visible:
        return {name: inode.entry() for name, inode in moving.unchanged(store, generation).items()}
    if not ((now := store.catalog.generations.find(generation.id)) and now.is_archived):
        raise moving.Changed("It has left the archive.")
    return now.files


def _edits(
    parts: Sequence[Part], bits: int | None, matches: Sequence[Match]
) -> list[tuple[Part, list[Edit]]]:
    edits: dict[int, list[Edit]] = {part.offset: [] for part in parts}
    for part in parts:
        if part.role is Role.MOMENT and bits is not None and bits < MANTISSA[part.dtype]:
            edits[part.offset].append(Edit(part.offset, part.size, part.dtype, bits))
    for (array, first), _, elements in matches:
        offset = array.tensor.offset
        edits[offset].append(Edit(offset + 4 * first, 4 * elements, DType.F32, MANTISSA[DType.BF16]))
    return [(part, edits[part.offset]) for part in parts if edits[part.offset]]


@contextmanager
def rounder_of(
    store: Store, save: Sequence[Generation], rule: Rounding, cancel: threading.Event | None, *, dry_run: bool
) -> Iterator[Rounder]:
    """Keep the save's versions, and any new ones, from gc until the block ends. Raises `moving.Changed`."""
    catalog = store.catalog
    catalog.chunks.load_all(cancel=cancel)  # Without the whole index, no master would find its copy.
    with closing(ExactFiles(store, cancel)) as exact:
        if dry_run:
            yield Rounder(store, save, rule, exact)
            return
        with catalog.lock(Lock.IMPORT):
            try:
                with catalog.write():
                    for g in save:
                        _entries(store, g)
                        catalog.versions.add_refs(IMPORT_HOLDER, g.versions().values())
                yield Rounder(store, save, rule, exact)
            finally:
                catalog.versions.release(IMPORT_HOLDER)
