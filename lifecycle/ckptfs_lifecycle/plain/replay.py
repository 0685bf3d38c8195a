"""Make in the catalog's tree the changes that a job has made in the directory.

Whatever destroys something first calls the guard, as the calls on a mount do.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from ckptfs.catalog.changes import ATTRIBUTES
from ckptfs.catalog.jobs import origin_fields
from ckptfs.catalog.locks import Lock
from ckptfs.linux.sparse import ends_in_hole
from ckptfs.model import ROOT, Entry, Inode, lineage, split, within
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.repository.judgement import Verdict
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.checkpoints.guard import freeze_before_losing
from ckptfs_lifecycle.checkpoints.survey import surveyed
from ckptfs_lifecycle.layouts import Layouts, contents
from ckptfs_lifecycle.plain.copier import Content
from ckptfs_lifecycle.plain.directory import Directory, Stamp
from ckptfs_lifecycle.plain.planner import Item
from ckptfs_lifecycle.plain.record import Known, Record
from ckptfs_lifecycle.plain.rounds import Written

_MAX_LOOKS = 16
"""At all of a checkpoint, for the small files of one directory in one batch."""


class Replay:
    """It is good for one transaction, which the caller holds."""

    def __init__(self, store: Store, directory: Directory, record: Record, origin: Origin) -> None:
        self._store, self._directory, self._record, self._origin = store, directory, record, origin
        self._catalog, self._tree = store.catalog, store.catalog.tree
        self._layouts = Layouts(store.settings.layouts)
        self._directories: dict[bytes, int] = {b"": ROOT}
        self._touched: set[bytes] = set()
        self._unlinked: list[int] = []
        self._made: dict[Stamp, int] = {}
        self._looks = Counter[bytes]()
        self._cleared: set[bytes] = set()
        self.versions: dict[bytes, tuple[int, Entry | None]] = {}
        """Each new version by its path, with what it replaced."""

    def move_run(self, path: bytes, to: bytes) -> None:
        """Rename a directory that holds checkpoints. Their history follows, as does what was not fetched."""
        inode = self._tree.resolve(path)
        is_run = inode and path in self._record.known and self._catalog.generations.any_below(path)
        if not (inode and is_run) or self._tree.resolve(to) or within(to, path):
            return
        parent = self._parent(to)
        self._unlink(path, inode, to=to)
        self._tree.link(parent, split(to)[1], inode.id, None, self._marked(Mark.RENAMED))
        for old in self._record.known.under(path):
            known = self._record.known[old]
            self._record.forget(old)
            self._record.put(to + old[len(path) :], known)

    def apply(self, items: Sequence[Item], found: Mapping[bytes, Content]) -> None:
        for item in items:
            if item.stamp is None:
                self._remove(item.path)
            elif item.stamp.is_dir:
                inode = self._directory_at(item.path, item.stamp)
                if item.change.is_renamed:
                    self._tree.update(inode, ATTRIBUTES, **origin_fields(self._marked(Mark.RENAMED)))
            elif item.stamp.is_file:
                self._put_file(item, item.stamp, found[item.path])
            else:
                self._put_link(item.path, item.stamp)
        for path in self._touched:
            self._refresh(path)
        for inode in self._unlinked:  # Only now, since a file may have lost one name before it got the next.
            self._tree.forget_if_unused(inode)

    def _marked(self, marks: int) -> Origin:
        return self._origin._replace(marks=self._origin.marks | int(marks))

    def _entry(self, stamp: Stamp, target: bytes | None = None, version: int | None = None) -> Entry:
        now = time.time_ns()
        ctime = now if self._origin.marks & Mark.COPIED else stamp.ctime
        return Entry(stamp.mode, stamp.uid, stamp.gid, 0, now, stamp.mtime, ctime, target, version)

    def _parent(self, path: bytes) -> int:
        return self._directory_at(split(path)[0])

    def _directory_at(self, path: bytes, stamp: Stamp | None = None) -> int:
        self._touched.add(path)
        if path not in self._directories:
            parent = self._parent(path)
            there, stamp = self._tree.lookup(parent, split(path)[1]), stamp or self._directory.stamp(path)
            if not (stamp and stamp.is_dir):  # It has gone since. That is in the journal.
                now = time.time_ns()
                stamp = Stamp(0, stat.S_IFDIR | 0o755, 0, now, now, os.geteuid(), os.getegid())
            if there and there.is_dir:
                self._directories[path] = there.id
            else:
                if there:
                    self._clear(path, there)
                else:  # What the volume has dropped below stays recorded, or it would pass for this job's.
                    self._record.forget(path)
                self._directories[path] = self._tree.add(
                    parent, split(path)[1], self._entry(stamp), self._origin
                )
            if path not in self._record.known:
                self._record.put(path, Known(stamp))
        return self._directories[path]

    def _refresh(self, path: bytes) -> None:
        """Give a directory the attributes that it has now. Frameworks sort checkpoints by their mtime."""
        inode, stamp = self._directories.get(path), self._directory.stamp(path)
        if inode and stamp and stamp.is_dir:
            if path:  # The root's owner and mode are this node's affair.
                self._take_attributes(inode, stamp)
            self._record.put(path, Known(stamp))

    def _take_attributes(self, inode: int, stamp: Stamp) -> None:
        known, now = self._tree.inode(inode), self._entry(stamp)._asdict()
        fields = {name: now[name] for name in ("mode", "uid", "gid", "mtime", "ctime")}
        if known and any(getattr(known, name) != value for name, value in fields.items()):
            self._tree.update(inode, **fields)

    def _unlink(self, path: bytes, inode: Inode, *, to: bytes | None = None, replacing: bool = False) -> None:
        directory, name = split(path)
        parent = self._tree.resolve(directory)
        assert parent is not None
        # A small file may begin the next save, and no survey comes between the changes of one batch.
        thorough = replacing and self._looks[directory] < _MAX_LOOKS
        thorough &= not contents.holds_tensors(os.fsdecode(name), inode.size)
        self._looks[directory] += thorough
        freeze_before_losing(self._store, self._layouts, inode, path, to, thorough=thorough)
        leaves = not replacing and not (to and split(to)[0] == directory)
        self._tree.unlink(parent.id, name, inode.id, None, self._origin if leaves else None)
        self._unlinked.append(inode.id)
        self._directories[directory] = parent.id
        self._touched.add(directory)
        for each in [each for each in self._directories if within(each, path)] if inode.is_dir else ():
            del self._directories[each]

    def _clear(self, path: bytes, there: Inode | None) -> None:
        """Free a name for something else, whether or not what it has was ever fetched."""
        for each, inode in reversed(list(self._tree.walk(there, path))) if there else ():
            self._unlink(each, inode, replacing=each == path)
        for each in self._record.known.under(path):
            self._record.forget(each)

    def _remove(self, top: bytes) -> None:
        """What was never fetched stays, and so do the directories above it."""
        for path in reversed(self._record.known.under(top)):
            inode = self._tree.resolve(path)
            is_ours = path and self._record.known[path].is_in(inode)
            if inode and is_ours and not (inode.is_dir and self._tree.children(inode.id, limit=1)):
                self._unlink(path, inode)
            self._record.forget(path)
            self._touched.discard(path)

    def _clear_unfetched(self, item: Item, stamp: Stamp) -> None:
        """A save under the name of a checkpoint that was not fetched replaces all of that one."""
        top = item.group and item.group.key
        if not isinstance(top, bytes) or top in self._cleared or item.is_side:
            return
        overwrites = item.path not in self._record.known and self._tree.resolve(item.path)
        if overwrites or contents.holds_tensors(os.fsdecode(item.path[len(top) + 1 :]), stamp.size):
            self._cleared.add(top)
            there = self._tree.resolve(top)
            for path, inode in reversed(list(self._tree.walk(there, top))[1:]) if there else ():
                if not self._record.known.under(path):
                    self._unlink(path, inode)

    def _put_link(self, path: bytes, stamp: Stamp) -> None:
        try:
            target = os.readlink(self._directory / path)
        except OSError:  # It has changed since. That is in the journal.
            return
        known, there = Known(stamp, None, os.fsdecode(target)), self._tree.resolve(path)
        if self._directory.stamp(path) != stamp:
            return
        if self._record.known.get(path) != known or not known.is_in(there):
            parent = self._parent(path)
            self._clear(path, there)
            self._tree.add(parent, split(path)[1], self._entry(stamp, target), self._origin)
            self._record.put(path, known)

    def _put_file(self, item: Item, stamp: Stamp, content: Content) -> None:
        path, (_, name) = item.path, split(item.path)
        old = self._tree.inode(content.inode or self._made.get(stamp, 0))
        if old is None and content.hot is None:
            raise Outdated(path)
        if not (old and (there := self._tree.resolve(path)) and there.id == old.id):
            self._clear_unfetched(item, stamp)
            parent = self._parent(path)
            if old and content.same_as:
                self._leave(content.same_as, old, stamp, to=path)
            self._clear(path, replaced := self._tree.lookup(parent, name))
            if old:
                self._tree.link(parent, name, old.id, None)
                if old.version and content.same_as and drafts.is_draft_of(content.same_as, path):
                    self._note_version(path, old.version, replaced)
            else:
                assert content.hot is not None
                old = self._add_file(item, stamp, content.hot, parent, replaced)
        assert old is not None
        if content.hot:
            self._catalog.versions.drop_hot_if_unused(content.hot)  # It was a second name's.
        self._take_attributes(old.id, stamp)
        self._record.put(path, Known(stamp, old.version))

    def _note_version(self, path: bytes, version: int, replaced: Inode | None) -> None:
        self.versions[path] = version, replaced.entry() if replaced and replaced.is_file else None

    def _leave(self, source: bytes, inode: Inode, stamp: Stamp, *, to: bytes) -> None:
        """Take from a file the name that it had, unless it still has that too."""
        there, now = self._tree.resolve(source), self._directory.stamp(source)
        if there and there.id == inode.id and not (now and now.inode == stamp.inode):
            self._unlink(source, there, to=to)
            self._record.forget(source)

    def _add_file(self, item: Item, stamp: Stamp, hot: int, parent: int, replaced: Inode | None) -> Inode:
        is_unfilled = ends_in_hole(self._store.hot_files.path(hot), stamp.size)
        marks = Mark.LEFT_OPEN.value * item.left_open | Mark.UNFILLED.value * is_unfilled
        # One that is still open has been left alone for a while, so its last save is over.
        origin = self._marked(marks | Mark.IN_PLACE.value * (item.change.is_in_place and not item.is_open))
        version = self._catalog.versions.add(stamp.size, hot, None, origin)
        self._catalog.versions.use_hot(hot, complete=True)
        made = self._tree.add(parent, split(item.path)[1], self._entry(stamp, None, version), origin)
        self._tree.update(made, None, work_at=min(item.change.began, stamp.ctime / 1e9))
        self._made[stamp] = made
        self._note_version(item.path, version, replaced)
        inode = self._tree.inode(made)
        assert inode is not None
        return inode


class Outdated(Exception):
    """A command has changed the tree since the files were looked at."""


def retract(store: Store, record: Record, writes: Sequence[Written]) -> list[bytes]:
    """Take out of the catalog the start of a save whose rest is lost. Return the paths that have changed.

    Otherwise the job would seem to have finished that start, and gone on to its next save.
    """
    catalog, tree, changed = store.catalog, store.catalog.tree, []
    versions = {write.version: path for path, write in writes if write.version}
    with surveyed(store), catalog.lock(Lock.REAP), record.changing():
        places = {above for path in versions.values() for above in lineage(path)}
        stages = [g for g in catalog.generations.having(versions) if g.path in places]
        if any(g.whole and g.evidence.verdict is Verdict.FINISHED and g.is_final for g in stages):
            return []
        for stage in stages:
            catalog.generations.remove(stage.id)
        for path, write in reversed(writes):
            inode, parent, old = tree.resolve(path), tree.resolve(split(path)[0]), write.replaced
            if not (inode and parent and inode.version == write.version):
                continue
            tree.remove(parent.id, split(path)[1], None)
            known = record.known.get(path)
            record.forget(path)
            before = catalog.versions.find(old.version) if old else None
            if old and before and not tree.inode_of_version(before.id):
                tree.link(parent.id, split(path)[1], tree.make(old), None)
                if known:
                    record.put(path, Known(known.stamp._replace(size=before.size), before.id).outdated())
            changed.append(path)
    return changed
