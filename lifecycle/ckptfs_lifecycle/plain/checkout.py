"""Make in the directory the changes that the catalog has had: by healing, by retention or from another node.

Nothing is touched that differs from the record, since that is the job's and not yet copied.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.locks import Lock
from ckptfs.errors import Damaged
from ckptfs.model import Inode, join, lineage, show, split
from ckptfs.progress import Notify, Progress, counting
from ckptfs.store.disposal import SetAside
from ckptfs.store.fetcher import Fetcher
from ckptfs.store.holding import holding
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.plain.checkin import Checkin
from ckptfs_lifecycle.plain.directory import DRAFT, IGNORED, Directory
from ckptfs_lifecycle.plain.record import Known, Record
from ckptfs_lifecycle.plain.wanted import for_resuming
from ckptfs_lifecycle.transfer.restorer import fill, set_attributes


class Checkout:
    def __init__(self, store: Store, directory: Directory, record: Record, checkin: Checkin) -> None:
        self._store, self._directory, self._record = store, directory, record
        self._catalog, self._journal, self._watch = store.catalog, checkin.journal, checkin.watch
        self._checked_out_at: int | None = None
        self._touched: set[bytes] = set()
        self._own: set[bytes] = set()
        """The names that are being made or removed. `_touched` has those whose attributes are to be set."""
        self._only_touched: set[bytes] = set()
        self.found: set[bytes] = set()
        """The files that were there at the start, and that no job is known to have made."""

    def set_aside(self, paths: Iterable[bytes], tell: Notify, cause: str) -> None:
        """Move files to the store's set-aside/. What the volume has there then counts as never fetched."""
        aside, moved = SetAside(self._store.hot_files), []
        with self._changing():
            for path in sorted(paths, reverse=True):
                stamp, there = self._directory.stamp(path), self._catalog.tree.resolve(path)
                if stamp and stamp.is_dir and there and there.is_dir:
                    self._journal.forget(path)
                    continue
                with self._writable(path):
                    if stamp and stamp.is_dir:
                        with suppress(OSError):
                            os.rmdir(self._directory / path)
                    elif stamp:
                        aside.take(Path(os.fsdecode(self._directory / path)), path)
                        moved.append(path)
                with self._record.changing():
                    for each in self._record.known.under(path):
                        if not self._directory.stamp(each):
                            self._record.forget(each)
        if moved:
            more = f" and {len(moved) - 1} more files are" if len(moved) > 1 else " is"
            tell(f"{show(moved[-1])}{more} now in {aside.path}, since {cause}.")

    def follow(self, tell: Notify, progress: Progress | None = None, *, fetch: bool) -> bool:
        """Remove what has left the volume and, with `fetch`, add what a job needs.

        Return whether a checkpoint turned out to be damaged, so that healing has more to do.
        """
        catalog, known = self._catalog, self._record.known
        with holding(catalog) as hold:
            survey(self._store)
            with catalog.lock(Lock.REAP):
                with catalog.read():
                    root = catalog.tree.resolve(b"")
                    assert root is not None
                    tree = dict(catalog.tree.walk(root))
                rounded = self._rounded(tree)
                wanted = tree if fetch else rounded
                new = (i for p, i in wanted.items() if not (p in known and known[p].is_in(i)))
                hold(inode.version for inode in new if inode.version)
            missing = self._missing(tree) if fetch else rounded
            self._remove(tree, tell, fetch=fetch)
            is_damaged = self._fetch(missing, tell, progress)
            self._match_attributes(tree)
            return is_damaged

    def _is_busy(self, path: bytes) -> bool:
        changed = (each for each in lineage(path) if each in self._journal.changes)
        return any(each == path or each not in self._only_touched for each in changed)

    def _find_only_touched(self) -> set[bytes]:
        """Return the changed directories that are still the recorded ones, and are in no checkpoint.

        Such a change can wait long for another run's open file, and says nothing of what they hold.
        """
        known, locate = self._record.known, self._directory.locator(Layouts(self._store.settings.layouts))
        return {
            path
            for path, change in self._journal.changes.items()
            if path in known and known[path].stamp.is_dir and not (change.removed or change.is_renamed)
            if (now := self._directory.stamp(path)) and now.inode == known[path].stamp.inode
            if path and not locate(path, True)
        }

    def _is_as_recorded(self, path: bytes) -> bool:
        now, known = self._directory.stamp(path), self._record.known.get(path)
        if known and now and now.is_dir:
            return known.stamp.is_dir
        if known and now and known.stamp._replace(ctime=now.ctime) == now != known.stamp:
            return self._directory.holds(path, self._store, known.version)  # Another name of it came or went.
        return now == (known and known.stamp)

    def _rounded(self, tree: dict[bytes, Inode]) -> dict[bytes, Inode]:
        """Return the files of the directory that retention has rounded. A job gets them at once."""
        known = self._record.known
        stale = {p: i for p in known if (i := tree.get(p)) and i.version and not known[p].is_in(i)}
        having = self._catalog.generations.having([inode.version or 0 for inode in stale.values()])
        paths = (join(g.path, name) for g in having if g.visible for name in g.evidence.rounded)
        return {path: stale[path] for path in paths if path in stale}

    def _missing(self, tree: dict[bytes, Inode]) -> dict[bytes, Inode]:
        """Return what the directory is to have and has not, each directory before its contents."""
        known, started = self._record.known, self._catalog.last_id()
        shown = [g for g in ranking.checkpoints(self._catalog.generations.under()) if g.visible]
        left_out: set[bytes] = set()
        if self._store.settings.fetch != "all":
            left_out = {g.path for g in shown} - for_resuming(self._store, shown)
            since = self._checked_out_at or started
            new = (g for g in shown if (g.order[0] if g.rounding else g.id) > since)
            left_out -= {*known, *(g.path for g in new)}
        self._checked_out_at = started
        return {
            path: inode
            for path, inode in tree.items()
            if path
            and (inode.is_dir or inode.version or inode.target)
            and not (path in known and known[path].is_in(inode))
            and left_out.isdisjoint(lineage(path))
            and lineage(path)[0] not in IGNORED
        }

    def _remove(self, tree: dict[bytes, Inode], tell: Notify, *, fetch: bool) -> None:
        """A file that is about to be replaced stays until then."""
        known, unsure = self._record.known, []
        stale = [p for p in known if not known[p].is_in(tree.get(p)) and (fetch or p not in tree)]
        with self._changing():
            for path in sorted(stale, reverse=True):
                old = known[path]
                if self._is_busy(path) or not self._is_as_recorded(path):
                    continue
                if old.version and (path in self.found or not self._is_recoverable(old.version)):
                    unsure.append(path)
                elif not (path in tree and old.stamp.is_file and tree[path].is_file):
                    unsure += [path] * (not self._delete(path, is_dir=old.stamp.is_dir))
        self.set_aside(unsure, tell, "the volume no longer shows that")

    def _is_recoverable(self, number: int) -> bool:
        return (version := self._catalog.versions.find(number)) is not None and not version.damaged

    def _delete(self, path: bytes, *, is_dir: bool) -> bool:
        if is_dir and self._directory.names(path):
            return False
        with self._writable(path):
            (os.rmdir if is_dir else os.unlink)(self._directory / path)
        self._record.forget(path)
        return True

    def _fetch(self, missing: dict[bytes, Inode], tell: Notify, progress: Progress | None) -> bool:
        files = {inode.version: path for path, inode in missing.items() if inode.version}
        draft = Path(os.fsdecode(self._directory / DRAFT))
        shutil.rmtree(draft, ignore_errors=True)
        if not missing:
            return False
        draft.mkdir(0o700)
        try:
            damaged = self._download(files, draft, progress)
            news = [number for number in damaged if not self._catalog.versions[number].damaged]
            for number in damaged:
                self._catalog.versions.update(number, damaged=1)
                tell(f"{show(files[number])} could not be fetched. {damaged[number]}")
            # Half a checkpoint is worse than none, if a framework starts afresh for what it lacks.
            unfit = (
                {g.path for g in self._catalog.generations.having(damaged) if g.visible} if news else set()
            )
            with self._changing():
                for path, inode in missing.items():
                    if inode.version not in damaged and unfit.isdisjoint(lineage(path)):
                        self._place(path, inode, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return bool(news)

    def _download(
        self, files: dict[int, bytes], draft: Path, progress: Progress | None
    ) -> dict[int, Damaged]:
        """Fill a file in `draft` for each version, and return those that have no good copy."""
        versions, damaged = self._catalog.versions.among(files), {}
        step = counting(progress, sum(version.size for version in versions))
        with Fetcher(self._store, step) as fetcher:
            for version in versions:  # In the order of saving, so that a delta finds its keyframe.
                with (draft / str(version.id)).open("x+b", buffering=0) as file:
                    try:
                        fill(self._store, fetcher, version, files[version.id], file.fileno(), step)
                    except Damaged as error:
                        damaged[version.id] = error
            fetcher.finish()
        numbers = {path: number for number, path in files.items()}
        return damaged | {numbers[path]: error for path, error in fetcher.damaged}

    def _place(self, path: bytes, inode: Inode, draft: Path) -> None:
        parent, place, known = split(path)[0], self._directory / path, self._record.known
        if self._is_busy(path) or not self._is_as_recorded(path) or (parent and parent not in known):
            return
        if os.path.lexists(place) and not (path in known and known[path].stamp.is_file and inode.is_file):
            return
        with self._writable(path):
            if inode.is_dir:
                os.mkdir(place, 0o700)
            elif inode.target:
                os.symlink(inode.target, place)
            elif inode.nlink > 1:
                os.link(draft / str(inode.version), draft / "link")
                os.rename(draft / "link", place)
            else:
                os.rename(draft / str(inode.version), place)
        self._touched.add(path)
        if stamp := self._directory.stamp(path):
            self._record.put(path, Known.of(stamp, inode))

    def _match_attributes(self, tree: dict[bytes, Inode]) -> None:
        """Give each name the volume's mode and times, of which adding a name has changed its directory's."""
        known = self._record.known
        with self._changing():
            for path in sorted(known.keys() & tree.keys() - {b""}, reverse=True):
                was, inode = known[path], tree[path]
                is_same = (was.stamp.mode, was.stamp.mtime) == (inode.mode, inode.mtime)
                if (is_same and path not in self._touched) or not was.is_in(inode) or self._is_busy(path):
                    continue
                now = self._directory.stamp(path)
                if now and (
                    self._is_as_recorded(path) or (path in self._touched and now.inode == was.stamp.inode)
                ):
                    with suppress(PermissionError):  # It belongs to another user.
                        set_attributes({path: inode.entry()}, self._directory.path)
                    self._touched.add(path)
            for path in self._touched & known.keys():
                if stamp := self._directory.stamp(path):
                    self._record.put(path, known[path]._replace(stamp=stamp))
        self._touched.clear()

    @contextmanager
    def _writable(self, path: bytes) -> Iterator[None]:
        """Let a name be made or removed, even in a directory that its job has made read-only."""
        self._touched.add(parent := split(path)[0])
        self._own.add(path)
        above = self._directory.stamp(parent)
        if not above or above.mode & stat.S_IWUSR:
            yield
            return
        os.chmod(self._directory / parent, stat.S_IMODE(above.mode) | stat.S_IWUSR)
        try:
            yield
        finally:
            os.chmod(self._directory / parent, stat.S_IMODE(above.mode))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Keep out of the journal the events that these changes cause."""
        with self._journal.lock:
            self._watch.catch_up()
            self._own.clear()
            before, self._only_touched = set(self._journal.changes), self._find_only_touched()
            try:
                yield
            finally:
                self._watch.catch_up()
                for path in self._own | (self._touched - before):
                    if self._is_as_recorded(path):
                        self._journal.forget(path)
