"""Gives an existing file to writers, without losing a version that is in its hot file.

While a file has handles they all share one hot file, since the kernel allows an inode one backing file. So to
write in place, the old version is moved to a copy.
"""

import os
from collections.abc import Callable

from ckptfs.catalog.jobs import origin_fields, origin_of
from ckptfs.model import Inode
from ckptfs.mount.vfs.copy_out import CopyOut
from ckptfs.mount.vfs.filler import Filler
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.rules import Hooks
from ckptfs.repository.evidence import Mark, Origin
from ckptfs.store import seal
from ckptfs.store.hot_files import HotFiles


class Rewriter:
    def __init__(
        self,
        hot_files: HotFiles,
        names: Names,
        filler: Filler,
        hooks: Hooks,
        copy_out: CopyOut,
        on_change: Callable[[int], object],
    ) -> None:
        """`on_change` is given the id of each inode whose bytes may now change."""
        self._hot_files = hot_files
        self._catalog = hot_files.catalog
        self._names = names
        self._filler = filler
        self._hooks = hooks
        self._copy_out = copy_out
        self._on_change = on_change

    def make_writable(self, inode: Inode, hot: int, by: Origin | None, *, keeps_prefix: bool) -> None:
        """Let writers change `hot`. With `keeps_prefix` they only append, so no version has to move."""
        if inode.work is None:
            self._filler.require(self._catalog.versions[inode.version])
            self._hooks.admit()
        self._begin_rewrite(inode, hot, by, keeps_prefix=keeps_prefix)
        if inode.work is None:
            os.utime(self._hot_files.path(hot), ns=(0, inode.mtime))

    def _begin_rewrite(self, inode: Inode, hot: int, by: Origin | None, *, keeps_prefix: bool) -> None:
        self._copy_out.prepare(hot, keeps_prefix=keeps_prefix)
        if inode.work is None or (inode.closed_at and not keeps_prefix):
            self._hooks.before_losing(inode)
            self._catalog.tree.update(inode.id, None, closed_at=None)
        if inode.work is None:
            seal.begin(self._catalog, inode.id, hot, by)
        elif by:
            by = by._replace(marks=by.marks | (inode.marks or 0) & Mark.WRITE_FAILED.value)
            if by != origin_of(inode):
                self._catalog.tree.update(inode.id, None, **origin_fields(by))
        if not keeps_prefix:
            self._copy_out.move_versions(hot)
            if inode.work is None:
                self._catalog.tree.update(inode.id, None, fsynced_size=None)
        self._on_change(inode.id)

    def prepare_resize(self, inode: Inode, size: int, by: Origin | None) -> int:
        """Prepare a file to be truncated or extended, and return the hot file that it is then written in."""
        handles = self._catalog.handles.on(inode.id)
        if size == 0 and inode.work is None and not handles:
            self._hooks.before_losing(inode)  # First, since a transaction that starts again leaves the file.
            self._catalog.tree.update(inode.id, None, closed_at=None)
            seal.begin(self._catalog, inode.id, hot := self._hot_files.new(), by, is_new=True)
            self._on_change(inode.id)
            return hot
        if size == 0 and inode.work is None:
            hot = handles[0].hot
            self._filler.abandon(hot)
            self._begin_rewrite(inode, hot, by, keeps_prefix=False)
            self._catalog.versions.use_hot(hot, complete=True)
        else:
            hot = inode.work or self._filler.hot_file(self._catalog.versions[inode.version])
            self.make_writable(inode, hot, by, keeps_prefix=size >= self._names.getattr(inode.id).size)
        if inode.fsynced_size is not None and inode.fsynced_size > size:
            self._catalog.tree.update(inode.id, None, fsynced_size=None)
        return hot

    def truncate(self, inode: Inode, size: int) -> None:
        """Resize the hot file, once `prepare_resize` has committed and no version can be cut short."""
        assert inode.work is not None
        path = self._hot_files.path(inode.work)
        if size or path.stat().st_size:  # A needless truncation makes ext4 flush the file when it is closed.
            os.truncate(path, size)
        else:
            os.utime(path)
