"""Bringing a catalog up to a snapshot. Nothing in a snapshot is trusted to be a safe name."""

import stat
import time

from ckptfs import records, snapshots
from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.generations import Generation, State
from ckptfs.errors import Damaged
from ckptfs.model import ROOT, Entry, is_valid_name, show, split
from ckptfs.remote import NotFound, Remote
from ckptfs.snapshots import Snapshot

_ATTRIBUTES = ("mode", "uid", "gid", "atime", "mtime", "ctime")


def last_snapshot(catalog: Catalog) -> Snapshot | None:
    """The snapshot that the catalog last committed or loaded."""
    fields = catalog.get("snapshot")
    return Snapshot.from_list(fields) if fields else None


def fetch(remote: Remote, key: str) -> tuple[Snapshot, dict[bytes, tuple[bytes | None, int]]]:
    """A snapshot with its records, or a newer one if gc takes it away meanwhile."""
    while True:
        try:
            snapshot = snapshots.read_snapshot(remote, key)
            return snapshot, snapshots.read_records(remote, snapshot.segments)
        except NotFound:
            if (newer := snapshots.newest_key(remote, key)) is None:
                raise
            key = newer


def load(catalog: Catalog, snapshot: Snapshot, found: dict[bytes, tuple[bytes | None, int]]) -> None:
    """Make the catalog show a snapshot, touching only what differs from the one before.

    The catalog must have no changes of its own.
    """
    with catalog.write() as tx:
        catalog.skip_ids(snapshot.last_id)
        everything = dict.fromkeys(catalog.published.keys(), (None, 0)) | found
        changed = {key for key, (value, _) in everything.items() if catalog.published.get(key) != value}
        loader = _Loader(catalog)
        for key, (value, segment) in sorted(everything.items()):
            try:
                catalog.published.put(key, value, segment, records.versions_named(key, value))
                if key in changed:
                    loader.apply(key, value)
            except (ValueError, TypeError, KeyError, OverflowError) as error:
                raise Damaged(f"{snapshot.key} has a bad record for {show(key[1:])!r}: {error}.") from None
        loader.finish()
        tx.set("snapshot", snapshot)
        tx.set("attempted", snapshot.key)


def _same_file(old: Entry, new: Entry) -> bool:
    """Whether an inode can stay, and only take new attributes. The kernel may be caching its content."""
    same_type = stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode)
    return same_type and (old.version, old.target, old.rdev) == (new.version, new.target, new.rdev)


class _Loader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._tree = catalog.tree
        self._directories: dict[bytes, int] = {b"": ROOT}
        self._unsettled: list[Generation] = []

    def apply(self, key: bytes, value: bytes | None) -> None:
        kind = key[:1]
        if kind == records.PACK:
            self._catalog.chunks.load_pack(key[1:].decode(), value)
        elif kind == records.VERSION and value is not None:
            self._version(records.number_of(key), records.decode_version(value))
        elif kind == records.PATH:
            self._path(key[1:], None if value is None else records.decode_entry(value))
        elif kind == records.GENERATION and value is None:
            self._catalog.generations.remove(records.number_of(key))
        elif kind == records.GENERATION and value is not None:
            self._generation(records.decode_generation(key, value))

    def _version(self, version: int, content: records.Content) -> None:
        versions = self._catalog.versions
        if versions.find(version) is None:
            versions.add(content.size, None, version, nans=content.nans, sha256=content.sha256)
        versions.update(version, stored=1, durable=1)
        self._catalog.chunks.set_extents(version, content.extents)
        versions.hold(b"load", [version])

    def _check(self, path: bytes, entry: Entry) -> None:
        if path and not all(map(is_valid_name, path.split(b"/"))):
            raise ValueError("no file may have that name")
        if stat.S_ISREG(entry.mode) and self._catalog.versions.find(entry.version) is None:
            raise ValueError("its content is missing")
        if stat.S_ISLNK(entry.mode) != isinstance(entry.target, bytes):
            raise ValueError("its link target is wrong")

    def _directory(self, path: bytes) -> int | None:
        if path not in self._directories and (found := self._tree.resolve(path)) and found.is_dir:
            self._directories[path] = found.id
        return self._directories.get(path)

    def _path(self, path: bytes, entry: Entry | None) -> None:
        above, name = split(path)
        parent = self._directory(above)
        if entry is None:
            if parent and name:
                self._tree.remove(parent, name, None)
            return
        self._check(path, entry)
        if parent is None or not (path or stat.S_ISDIR(entry.mode)):
            raise ValueError("it is not in a directory")
        there = self._tree.lookup(parent, name) if path else self._tree.inode(ROOT)
        if there and _same_file(there.entry(), entry):
            self._tree.update(there.id, **{field: getattr(entry, field) for field in _ATTRIBUTES})
        elif not path:
            self._tree.make(entry, ROOT)
        else:
            if there:
                self._tree.remove(parent, name, None)
            self._tree.link(parent, name, self._inode_for(entry), None)

    def _inode_for(self, entry: Entry) -> int:
        """A version belongs to one inode, so a second name for it is a hard link, or a rename."""
        known = self._tree.inode_of_version(entry.version) if entry.version else None
        linked = self._tree.inode(entry.link) if entry.link and not entry.version else None
        if linked and linked.entry()._replace(link=entry.link) == entry and not linked.is_dir:
            return linked.id
        if known:
            self._tree.update(known, **{field: getattr(entry, field) for field in _ATTRIBUTES})
            return known
        return self._tree.make(entry, entry.link if entry.link and not entry.version and not linked else None)

    def _generation(self, generation: Generation) -> None:
        self._check(generation.path, generation.files[b""])
        for path, entry in generation.files.items():
            self._check(path, entry)
        self._catalog.generations.save(generation)
        if generation.state is not State.CURRENT:
            self._unsettled.append(generation)

    def finish(self) -> None:
        """Only those checkpoints need another look that the snapshot shows at an earlier generation."""
        self._catalog.versions.let_go(b"load")
        self._catalog.changes.clear()
        self._directories = {b"": ROOT}
        for generation in self._unsettled:
            if parent := self._directory(generation.run):
                self._catalog.changes.note(parent, split(generation.path)[1])


def make_root(catalog: Catalog, uid: int, gid: int) -> None:
    if catalog.tree.inode(ROOT) is None:
        now = time.time_ns()
        catalog.tree.make(Entry(stat.S_IFDIR | 0o755, uid, gid, 0, now, now, now), ROOT)
