"""Makes the tree, versions, packs and generations of a catalog agree with its published records."""

import stat

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.load import validate
from ckptfs.model import ROOT, Entry, Inode, split
from ckptfs.repository import records
from ckptfs.repository.generation import State
from ckptfs.repository.packs import decode_record
from ckptfs.repository.records import Content, Head
from ckptfs.repository.snapshots import Snapshot

_ATTRIBUTES = ("mode", "uid", "gid", "atime", "mtime", "ctime")
_LINKED = 1 << 61
"""Added to `link`, it gives hard links without content an inode number that no counter reaches."""
_HOLDER = b"load"
_APPLIED_WITH = {records.EVIDENCE: records.GENERATION, records.HEAD: records.VERSION}


class Applier:
    def __init__(self, catalog: Catalog, snapshot: Snapshot) -> None:
        self._catalog, self._snapshot = catalog, snapshot
        self._tree, self._versions, self._chunks = catalog.tree, catalog.versions, catalog.chunks
        self._directories: dict[bytes, int] = {b"": ROOT}
        self._checkpoints = {generation.path for generation in catalog.generations.in_state(State.PARTIAL)}
        self._displaced: set[bytes] = set()

    def run(self, keys: set[bytes]) -> None:
        keys = {_APPLIED_WITH.get(key[:1], key[:1]) + key[1:] for key in keys}
        packs = {key for key in keys if key[:1] == records.PACK}
        contents = {key for key in keys - packs if key < records.PATH}
        self._apply(contents)
        self._apply(keys - packs - contents | self._displaced | {records.path_key(b"")})
        for torn in self._catalog.generations.in_state(State.PARTIAL):
            with validate.refusing(self._snapshot.key, records.generation_key(torn.id)):
                validate.check_place(self._catalog, torn)
        self._versions.release(_HOLDER)
        self._catalog.changes.clear()
        self._packs(packs - self._chunks.parts.homes(packs).keys())
        if packs or self._snapshot.parts:
            self._clear_damage()
        self._note_unsettled()

    def _packs(self, keys: set[bytes]) -> None:
        for key in keys:
            with validate.refusing(self._snapshot.key, key):
                validate.check_path(key[1:])
                self._chunks.drop_pack(key[1:].decode())
        for key in sorted(keys):
            if (value := self._catalog.published.get(key)) is not None:
                with validate.refusing(self._snapshot.key, key):
                    self._chunks.load_pack(name := key[1:].decode(), decode_record(name, value))

    def _apply(self, keys: set[bytes]) -> None:
        published = self._catalog.published
        for key in sorted(keys):
            with validate.refusing(self._snapshot.key, key):
                if key[:1] == records.VERSION and (content := published.version(records.number_of(key))):
                    self._version(records.number_of(key), content)
                elif key[:1] == records.PATH:
                    value = published.get(key)
                    self._path(key[1:], None if value is None else records.decode_entry(value))
                elif key[:1] == records.GENERATION:
                    self._generation(key, published.get(key))

    def _version(self, number: int, content: Content | Head) -> None:
        versions, chunks = self._versions, self._chunks
        validate.check_id(number, self._snapshot.last_id)
        known = versions.find(number)
        if known and (not known.stored or chunks.digest(number, known.size) != content.digest):
            self._displaced |= {holder[1:] for holder in versions.renumber(number) if holder[:1] == b"r"}
            known = None
        if known is None:
            versions.add(content.size, None, number)
        if known is None or chunks.unloaded_among([number]):
            if isinstance(content, Head):
                chunks.parts.enter_head(number, content)
            else:
                chunks.set_extents(number, content.extents)
        versions.update(number, stored=1, durable=1, nans=content.nans, sha256=content.sha256)
        versions.add_refs(_HOLDER, [number])  # On release it is removed, unless something refers to it.

    def _require(self, version: int) -> None:
        """Make sure that a version is in the catalog.

        This node may have removed it when nothing referred to it, although the writer still had it.
        """
        published = self._catalog.published
        if not (published.has(records.version_key(version)) or published.has(records.head_key(version))):
            raise ValueError("its content is missing")
        if self._versions.find(version) is None and (content := published.version(version)):
            self._version(version, content)

    def _directory(self, path: bytes) -> int | None:
        if path not in self._directories and (found := self._tree.resolve(path)) and found.is_dir:
            self._directories[path] = found.id
        return self._directories.get(path)

    def _path(self, path: bytes, entry: Entry | None) -> None:
        validate.check_path(path)
        if entry:
            validate.check_entry(entry)
        is_dir = entry is not None and stat.S_ISDIR(entry.mode)
        if not path and not is_dir:
            raise ValueError("the root is not a directory")
        above, name = split(path)
        parent = self._directory(above)
        there = self._tree.inode(ROOT) if not path else self._tree.lookup(parent, name) if parent else None
        if there and there.is_dir and not is_dir and self._catalog.published.keys(*records.keys_below(path)):
            raise ValueError("there are files in it, and it is not a directory")
        if entry and parent is None:
            raise ValueError("it is not in a directory")
        if entry and entry.version:
            self._require(entry.version)
        if there and entry and _can_stay(there, entry):
            self._take_attributes(there.id, entry)
        elif entry and not path:
            self._tree.make(entry, ROOT)
        elif parent:
            if there:
                self._tree.remove(parent, name, None)
            if entry:
                self._tree.link(parent, name, self._inode_for(entry), None)

    def _take_attributes(self, inode: int, entry: Entry) -> int:
        self._tree.update(inode, None, **{field: getattr(entry, field) for field in _ATTRIBUTES})
        return inode

    def _inode_for(self, entry: Entry) -> int:
        """Find or make an entry's inode.

        A version has one inode, so a second name is a hard link or a rename.
        """
        if entry.version:
            known = self._tree.inode_of_version(entry.version)
            return self._take_attributes(known, entry) if known else self._tree.make(entry)
        if not entry.link or stat.S_ISDIR(entry.mode):
            return self._tree.make(entry)
        linked = self._tree.inode(entry.link | _LINKED)
        if linked and _can_stay(linked, entry):
            return self._take_attributes(linked.id, entry)
        return self._tree.make(entry, None if linked else entry.link | _LINKED)

    def _generation(self, key: bytes, value: bytes | None) -> None:
        generations = self._catalog.generations
        if before := generations.find(records.number_of(key)):
            self._checkpoints.add(before.path)
            generations.remove(before.id)
        if value is None:
            return
        evidence = self._catalog.published.get(records.evidence_key(records.number_of(key)))
        generation = records.decode_generation(key, value, evidence)
        validate.check_id(generation.id, self._snapshot.last_id)
        validate.check_generation(generation)
        for version in generation.versions().values():
            self._require(version)
        generations.save(generation)
        self._checkpoints.add(generation.path)

    def _clear_damage(self) -> None:
        """Clear the damage flag of versions that can be read again.

        A read fails if the writer's gc has moved a chunk, until a snapshot gives the new place.
        """
        for version in self._versions.damaged():
            if version.stored and not self._chunks.bad_extents(version.id):
                self._versions.update(version.id, damaged=0)

    def _note_unsettled(self) -> None:
        """Queue for another scan the checkpoints that the snapshot shows at an earlier generation."""
        for path in self._checkpoints:
            states = {generation.state for generation in self._catalog.generations.at(path)}
            odd = State.PARTIAL in states or (
                states and State.CURRENT not in states and self._tree.resolve(path)
            )
            if odd and (parent := self._directory(split(path)[0])):
                self._catalog.changes.note(parent, split(path)[1])


def _can_stay(inode: Inode, entry: Entry) -> bool:
    """Say whether an inode can be kept with new attributes. The kernel may be caching its content."""
    if stat.S_IFMT(inode.mode) != stat.S_IFMT(entry.mode):
        return False
    if inode.is_dir or inode.is_file:
        return inode.version == entry.version
    same_names = inode.id == entry.link | _LINKED if entry.link else inode.nlink == 1 and inode.id < _LINKED
    return same_names and (inode.target, inode.rdev) == (entry.target, entry.rdev)
