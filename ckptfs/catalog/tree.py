"""Names and inodes. Every change is noted for the next snapshot."""

import stat
from collections.abc import Collection, Iterator

from ckptfs.catalog.changes import ATTRIBUTES, SUBTREE, note_inode, note_name
from ckptfs.catalog.db import Database
from ckptfs.catalog.hot_usage import trash_if_unused
from ckptfs.catalog.jobs import NO_ORIGIN
from ckptfs.catalog.refs import mark_maybe_unreferenced
from ckptfs.catalog.transaction import Transaction
from ckptfs.model import ROOT, Entry, Inode, join
from ckptfs.repository.evidence import Origin

_COLUMNS = (
    "i.id, i.mode, i.uid, i.gid, i.rdev, i.atime, i.mtime, i.ctime, i.target, i.nlink, i.version, "
    "CASE WHEN i.worker = @node THEN i.work END, i.work_at, i.closed_at, i.fsynced_size, i.closing_size, "
    "COALESCE(v.size, 0), NULLIF(i.worker, @node), i.job, i.pid, i.marks"
)
_SIZE = "LEFT JOIN versions v ON v.id = i.version"
_INODES = f"SELECT {_COLUMNS} FROM inodes i {_SIZE}"
_NAMED = f"{_COLUMNS} FROM entries e JOIN inodes i ON i.id = e.inode {_SIZE} WHERE e.parent = ?"
_SETTABLE = frozenset(Inode._fields) - {"id", "nlink", "size", "elsewhere"}
_NEW_INODE = (
    "INSERT INTO inodes (id, mode, uid, gid, rdev, atime, mtime, ctime, target, version, nlink, "
    "job, pid, marks) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
)
_NEW_ORIGIN = "job = COALESCE(?, job), pid = COALESCE(?, pid), marks = COALESCE(?, marks)"


def _change_directory(
    tx: Transaction, directory: int, links: int, now: int | None, by: Origin | None = None
) -> None:
    """Record that a directory has gained or lost a name.

    If that changes only its times, and another node is just setting them, this does not wait to set them too.
    """
    which = "?" if links or by else "(SELECT id FROM inodes WHERE id = ? @unless_locked)"
    tx.run(
        "UPDATE inodes SET nlink = nlink + ?, mtime = COALESCE(?, mtime), ctime = COALESCE(?, ctime), "
        f"{_NEW_ORIGIN} WHERE id = {which}",
        *(links, now, now, *(by or NO_ORIGIN), directory),
    )


class Tree:
    def __init__(self, db: Database) -> None:
        self._db = db

    def inode(self, inode: int) -> Inode | None:
        with self._db.read() as tx:
            row = tx.row(f"{_INODES} WHERE i.id = ?", inode)
        return Inode(*row) if row else None

    def inode_of_handle(self, handle: int) -> Inode | None:
        with self._db.read() as tx:
            row = tx.row(f"{_INODES} WHERE i.id = (SELECT inode FROM handles WHERE id = ?)", handle)
        return Inode(*row) if row else None

    def has_name(self, parent: int, name: bytes) -> bool:
        with self._db.read() as tx:
            return bool(tx.rows("SELECT 1 FROM entries WHERE parent = ? AND name = ?", parent, name))

    def lookup(self, parent: int, name: bytes) -> Inode | None:
        with self._db.read() as tx:
            row = tx.row(f"SELECT {_NAMED} AND e.name = ?", parent, name)
        return Inode(*row) if row else None

    def resolve(self, path: bytes) -> Inode | None:
        """Return the inode at `path`. Symbolic links are not followed."""
        with self._db.read():
            found = self.inode(ROOT)
            for name in path.split(b"/") if path else ():
                found = found and self.lookup(found.id, name)
        return found

    def lookup_all(self, parent: int, names: Collection[bytes]) -> dict[bytes, Inode]:
        with self._db.read() as tx:
            rows = tx.rows_among(f"SELECT e.name, {_NAMED} AND e.name IN ({{}})", names, parent)
            return {row[0]: Inode(*row[1:]) for row in rows}

    def children(self, parent: int, after: int = 0, limit: int = 1 << 62) -> list[tuple[int, bytes, Inode]]:
        """Return a directory's (cookie, name, inode) in order of creation, after the cookie `after`."""
        with self._db.read() as tx:
            query = f"SELECT e.id, e.name, {_NAMED} AND e.id > ? ORDER BY e.id LIMIT ?"
            return [(row[0], row[1], Inode(*row[2:])) for row in tx.rows(query, parent, after, limit)]

    def has_prefix(self, parent: int, prefix: bytes) -> bool:
        with self._db.read() as tx:
            query = "SELECT name FROM entries WHERE parent = ? AND name >= ? ORDER BY name LIMIT 1"
            name = tx.value(query, parent, prefix)
        return name is not None and name.startswith(prefix)

    def walk(self, top: Inode, path: bytes = b"") -> Iterator[tuple[bytes, Inode]]:
        """Yield `top` as `path`, then all that is below it, each directory before its contents."""
        stack = [(path, top)]
        while stack:
            path, inode = stack.pop()
            yield path, inode
            if inode.is_dir:
                stack += [(join(path, name), child) for _, name, child in reversed(self.children(inode.id))]

    def parent(self, directory: int) -> int:
        with self._db.read() as tx:
            return int(tx.value("SELECT parent FROM entries WHERE inode = ?", directory) or ROOT)

    def paths(self, inode: int) -> list[bytes]:
        """Return every path of an inode. An unlinked inode has none."""
        found = []
        with self._db.read() as tx:
            query = "SELECT parent, name FROM entries WHERE inode = ?"
            for parent, path in tx.rows(query, inode):
                while parent != ROOT:
                    parent, name = tx.row(query, parent)
                    path = join(name, path)
                found.append(path)
        return [b""] if inode == ROOT else found

    def path_in(self, directory: int, name: bytes) -> bytes:
        """Return the path that `name` has, or would have, in a directory."""
        return join(b"".join(self.paths(directory)), name)

    def inode_of_version(self, version: int) -> int | None:
        """Return the inode whose content this version is. There is at most one."""
        with self._db.read() as tx:
            inode: int | None = tx.value("SELECT id FROM inodes WHERE version = ?", version)
        return inode

    def paths_of_version(self, version: int) -> list[bytes]:
        with self._db.read():
            inode = self.inode_of_version(version)
            return self.paths(inode) if inode else []

    def paths_of_versions(self, versions: Collection[int]) -> dict[int, list[bytes]]:
        """Return the paths of each of these versions that has any."""
        found: dict[int, list[bytes]] = {}
        query = (
            "SELECT version, parent, name FROM inodes i JOIN entries ON inode = i.id WHERE version IN ({})"
        )
        with self._db.read() as tx:
            rows = list(tx.rows_among(query, versions))
            directories = {parent: self.paths(parent)[0] for parent in {row[1] for row in rows}}
        for version, parent, name in rows:
            found.setdefault(version, []).append(join(directories[parent], name))
        return found

    def versions_after(self, after: int, ctime: int) -> list[int]:
        """Return the versions past the id `after` whose inodes have changed since `ctime`."""
        with self._db.read() as tx:
            return tx.column("SELECT version FROM inodes WHERE version > ? AND ctime > ?", after, ctime)

    def at_work(self, *, anywhere: bool = False) -> list[Inode]:
        """Return the files that have been written to and not yet sealed, on this node or on any."""
        here = "" if anywhere else "AND i.worker = @node"
        with self._db.read() as tx:
            return [Inode(*row) for row in tx.rows(f"{_INODES} WHERE i.work IS NOT NULL {here}")]

    def make(self, entry: Entry, inode: int | None = None, origin: Origin | None = None) -> int:
        """Make an inode that has no name yet."""
        with self._db.write() as tx:
            inode = inode or tx.next_id()
            nlink = 2 if inode == ROOT else int(stat.S_ISDIR(entry.mode))
            tx.run(_NEW_INODE, inode, *entry[:9], nlink, *(origin or NO_ORIGIN))
            if inode == ROOT:
                note_inode(tx, ATTRIBUTES, ROOT)
        return inode

    def add(self, parent: int, name: bytes, entry: Entry, origin: Origin | None) -> int:
        """Do what `make` and then `link` at the entry's ctime would, in fewer statements."""
        is_dir, now = stat.S_ISDIR(entry.mode), entry.ctime
        with self._db.write() as tx:
            tx.run(_NEW_INODE, inode := tx.next_id(), *entry[:9], 1 + is_dir, *(origin or NO_ORIGIN))
            note_name(tx, SUBTREE, parent, name)
            tx.run("INSERT INTO entries VALUES (?, ?, ?, ?)", parent, name, tx.next_id(), inode)
            _change_directory(tx, parent, int(is_dir), now)
        return inode

    def update(self, inode: int, note: str | None = ATTRIBUTES, **fields: float | None) -> None:
        """Set some of an inode's fields. `note` is the kind of change to publish, if any."""
        assert fields.keys() <= _SETTABLE
        with self._db.write() as tx:
            if "work" in fields:
                fields |= {"worker": fields["work"] and self._db.node, "closing_size": None}
            if fields.get("closed_at", 0) is None:  # Writing goes on, so nobody must wait for a version.
                fields["closing_size"] = None
            if "version" in fields and self._db.shared:
                fields["closing_size"] = None
                self._keep_old_content_for_readers(tx, inode)
            if "version" in fields:
                mark_maybe_unreferenced(tx, tx.value("SELECT version FROM inodes WHERE id = ?", inode))
            assignments = " = ?, ".join(fields) + " = ?"
            tx.run(f"UPDATE inodes SET {assignments} WHERE id = ?", *fields.values(), inode)
            if note:
                note_inode(tx, note, inode)

    def lock_if_idle(self, inode: Inode) -> bool:
        """Keep other transactions from a file, if it is at this version, with one name and no handle."""
        query = (
            "SELECT 1 FROM inodes i WHERE id = ? AND version = ? AND nlink = 1 AND work IS NULL "
            "AND NOT EXISTS (SELECT 1 FROM handles WHERE inode = i.id) @unless_locked"
        )
        with self._db.write() as tx:
            return bool(tx.row(query, inode.id, inode.version))

    def _unlinked_copy(self, tx: Transaction, inode: int, columns: str) -> int:
        columns = f"mode, uid, gid, rdev, atime, mtime, ctime, {columns}"
        query = f"INSERT INTO inodes (id, nlink, {columns}) SELECT ?, 0, {columns} FROM inodes WHERE id = ?"
        tx.run(query, copy := tx.next_id(), inode)
        return copy

    def _keep_old_content_for_readers(self, tx: Transaction, inode: int) -> None:
        """Before a file gets new content, move other nodes' handles to an unlinked copy of its inode."""
        others = "inode = ? AND hot <> 0 AND node <> (SELECT COALESCE(worker, -1) FROM inodes WHERE id = ?)"
        if tx.row(f"SELECT 1 FROM handles WHERE {others} LIMIT 1", inode, inode):
            tx.require_alone()
            copy = self._unlinked_copy(tx, inode, "version")
            tx.run(f"UPDATE handles SET inode = ? WHERE {others}", copy, inode, inode)

    def displace_writer(self, inode: Inode) -> None:
        """Take a file from the node that is writing it. That node's handles move to an unlinked inode."""
        with self._db.write() as tx:
            copy = self._unlinked_copy(tx, inode.id, "work, worker, work_at")
            query = "UPDATE handles SET inode = ? WHERE inode = ? AND node = ? AND hot <> 0"
            tx.run(query, copy, inode.id, inode.elsewhere)
            self.update(inode.id, None, work=None, closed_at=None, fsynced_size=None)
            self.forget_if_unused(copy)

    def link(self, parent: int, name: bytes, inode: int, now: int | None, by: Origin | None = None) -> None:
        """Give an inode a name, and the origin `by` if there is one. Without `now`, no timestamp changes."""
        with self._db.write() as tx:
            self._count_name(tx, parent, name, inode, +1, now, own=by)
            tx.run("INSERT INTO entries VALUES (?, ?, ?, ?)", parent, name, tx.next_id(), inode)

    def unlink(self, parent: int, name: bytes, inode: int, now: int | None, by: Origin | None = None) -> None:
        """Remove a name, and give its directory the origin `by` if there is one.

        The inode stays until `forget_if_unused`, so that it can be linked again.
        """
        with self._db.write() as tx:
            query = "DELETE FROM entries WHERE parent = ? AND name = ? AND inode = ?"
            if not tx.run(query, parent, name, inode):
                tx.require_alone()  # Another node has just renamed or deleted it.
            self._count_name(tx, parent, name, inode, -1, now, parents=by)

    def _count_name(
        self,
        tx: Transaction,
        parent: int,
        name: bytes,
        inode: int,
        step: int,
        now: int | None,
        own: Origin | None = None,
        parents: Origin | None = None,
    ) -> None:
        mode, nlink = tx.row(
            f"UPDATE inodes SET nlink = nlink + ?, ctime = COALESCE(?, ctime), {_NEW_ORIGIN} "
            "WHERE id = ? RETURNING mode, nlink",
            *(step, now, *(own or NO_ORIGIN), inode),
        )
        is_dir = stat.S_ISDIR(mode)
        _change_directory(tx, parent, step * is_dir, now, parents)
        note_name(tx, SUBTREE, parent, name)
        if not is_dir and nlink > (step > 0):
            note_inode(tx, ATTRIBUTES, inode)

    def forget_if_unused(self, inode: int) -> None:
        """Drop an inode that has neither a name nor a handle."""
        with self._db.write() as tx:
            row = tx.row(
                "DELETE FROM inodes WHERE id = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE inode = ?) "
                "AND NOT EXISTS (SELECT 1 FROM handles WHERE inode = ?) RETURNING version, work",
                *(inode, inode, inode),
            )
            if row:
                mark_maybe_unreferenced(tx, row[0])
                trash_if_unused(tx, row[1])

    def remove(self, parent: int, name: bytes, now: int | None) -> None:
        """Remove a name, if it is there, and all that is below it."""
        with self._db.write():
            top = self.lookup(parent, name)
            removed = [(parent, name, top)] if top else []
            for _, _, inode in removed:
                if inode.is_dir:
                    removed += [
                        (inode.id, child_name, child) for _, child_name, child in self.children(inode.id)
                    ]
            for directory, child_name, inode in reversed(removed):
                self.unlink(directory, child_name, inode.id, now)
                self.forget_if_unused(inode.id)
