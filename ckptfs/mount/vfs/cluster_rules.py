"""The rules between nodes that share a catalog. node_rules.py says what each public method is for."""

import errno
import logging
import os
from collections.abc import Callable

from ckptfs.catalog.limits import MAX_SHARED_DIRECTORY_BYTES
from ckptfs.model import ROOT, Inode, Version, show
from ckptfs.mount.vfs.aliases import Aliases, named_by
from ckptfs.mount.vfs.appends import Appends
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.rules import Caller, NotReady, Refused
from ckptfs.store.peer_wait import await_closing, await_upload
from ckptfs.store.store import Store

log = logging.getLogger(__name__)


class ClusterRules(NodeRules):
    cache_seconds = 0  # Another node may change any name or file at any time.
    cleanup_seconds = 1
    always_retains_replaced = True  # The reader that loses a race may be on another node.
    may_defer_rewrite = False  # Another node might take the file before the first write.

    def __init__(self, store: Store) -> None:
        self._store = store
        self._catalog = store.catalog
        self._tree = store.catalog.tree
        self._aliases = Aliases(store.catalog)
        self._appends = Appends(store.catalog)

    def inode_for(self, number: int) -> int:
        return self._aliases.inode_for(number)

    def numbered(self, inode: Inode) -> Inode:
        return self._aliases.numbered(inode)

    def note_open(self, number: int) -> None:
        self._aliases.note_open(number)

    def note_release(self, hot: int) -> None:
        """Drop the empty hot file that a reader gets when another node's new file has no version yet."""
        self._catalog.versions.drop_hot_if_unused(hot)

    def require_sealed(self, inode: Inode) -> None:
        if inode.elsewhere and inode.closing_size is not None:
            raise NotReady(lambda: await_closing(self._store, inode))

    def require_uploaded(self, version: Version) -> None:
        if version.elsewhere:
            raise NotReady(lambda: await_upload(self._store, version))

    def before_destroying(self, inode: Inode) -> None:
        if not (inode.version and self._tree.lock_if_idle(inode)):
            self._catalog.require_alone()

    def open_instead(self) -> None:
        raise Refused(errno.ESTALE)

    def check_mkdir(self, parent: int, name: bytes) -> None:
        self._check_depth(parent, name)

    def check_move(self, source: Inode, parent: int, name: bytes, replaced: Inode | None) -> None:
        if replaced and replaced.is_dir != source.is_dir:
            raise Refused(errno.EISDIR if replaced.is_dir else errno.ENOTDIR)
        if not source.is_dir:
            return
        directory = parent
        while directory != ROOT:
            if directory == source.id:
                raise Refused(errno.EINVAL)
            directory = self._tree.parent(directory)
        self._check_depth(parent, name, source)

    def _check_depth(self, parent: int, name: bytes, moving: Inode | None = None) -> None:
        """Refuse a directory path that PostgreSQL cannot index, which would stop every snapshot."""
        paths = [self._tree.path_in(parent, name)]
        if moving and len(paths[0]) > len(self._tree.paths(moving.id)[0]):
            paths = [path for path, inode in self._tree.walk(moving, paths[0]) if inode.is_dir]
        if max(map(len, paths)) > MAX_SHARED_DIRECTORY_BYTES:
            raise Refused(errno.ENAMETOOLONG)

    def claim_for_open(
        self, caller: Caller, number: int, inode: Inode, flags: int, start_fetch: Callable[[Version], None]
    ) -> Inode:
        if inode.id != named_by(number) and not inode.nlink:
            raise Refused(errno.ESTALE)  # The file was replaced after the lookup, so writes would be lost.
        if flags & os.O_APPEND and not flags & os.O_TRUNC:
            target = self._appends.target(caller, inode, start_fetch)
            if target.id != inode.id:
                self._aliases.require_unused(number)
            inode = target
        self.require_sealed(inode)
        return self._claim(inode, replacing=bool(flags & os.O_TRUNC))

    def claim_for_truncate(self, number: int, inode: Inode, size: int) -> Inode:
        self.require_sealed(inode)
        if inode.id != named_by(number) and not inode.work:
            raise Refused(errno.ESTALE)
        return self._claim(inode, replacing=size == 0)

    def _claim(self, inode: Inode, *, replacing: bool) -> Inode:
        """Take a file from the node that is writing it, which is allowed only to replace its content."""
        if not inode.elsewhere:
            return inode
        if not replacing:
            name = next(map(show, self._tree.paths(inode.id)), "An unlinked file")
            log.warning("%s is being written on %s.", name, self._catalog.nodes.host(inode.elsewhere))
            raise Refused(errno.EBUSY)
        self._tree.displace_writer(inode)
        claimed = self._tree.inode(inode.id)
        assert claimed is not None
        return claimed

    def clean_up(self) -> None:
        self._aliases.clean_up()
