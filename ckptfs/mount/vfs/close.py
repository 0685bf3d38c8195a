"""The operations that end writing: fsync, close, and sealing once the last writer is gone.

close() sends FLUSH and waits for it. RELEASE follows asynchronously, and under passthrough the kernel may
hold the hot file open for longer still: for a moment, or as long as a mapping lives. A file that could not be
sealed at its RELEASE has a *pending seal*. Once it can be sealed, that is done before any call that could
destroy it, and also before the next RELEASE, since the order of versions is taken for the order of saving.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptfs.catalog.handles import HOT_SHIFT
from ckptfs.model import Inode
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.node_rules import NodeRules
from ckptfs.mount.vfs.pending_seal import PendingSeals
from ckptfs.mount.vfs.rules import NotReady
from ckptfs.repository.evidence import Mark
from ckptfs.store import seal
from ckptfs.store.hot_files import HotFiles

_REST_SECONDS = 10.0


class Closer:
    def __init__(self, hot_files: HotFiles, node_rules: NodeRules, names: Names) -> None:
        self._hot_files = hot_files
        self._catalog = hot_files.catalog
        self._node_rules = node_rules
        self._names = names
        self._fsynced: dict[int, tuple[int, int]] = {}
        self._touched: dict[int, tuple[int, int]] = {}
        self._unreleased: dict[int, bool] = {}
        self._pending_seals = PendingSeals(hot_files)
        self._fsynced_earlier = {i.id for i in hot_files.catalog.tree.at_work() if i.fsynced_size is not None}
        self._find_unsealed()

    @property
    def may_sync(self) -> bool:
        """Whether sealing may wait for the disk: a file was touched, or an earlier worker fsynced one."""
        return bool(self._fsynced_earlier or self._touched)

    @contextmanager
    def touching(self, inode: Inode) -> Iterator[None]:
        """Wrap a call that may move a hot file's ctime and change no byte, which would pass for a write.

        A file that was fsynced or uploaded is then synced when it is closed or sealed, unless it has been
        written meanwhile. That costs little, and a write that its ctime does not show is safe too.
        """
        version = None if inode.work else self._catalog.versions.find(inode.version)
        hot = inode.work or (version.hot if version and (version.synced or version.stored) else None)
        before = self._stamp(hot) if hot else None
        yield
        if hot and before and (version or before in (self._fsynced.get(hot), self._touched.get(hot))):
            after = self._stamp(hot)
            if after and after != before and after[0] == before[0]:
                self._touched[hot] = after

    def flush(self, handle: int, exiting: bool = False, write_failed: bool = False) -> int | None:
        """Note a writer's close(), or the one that its exit makes. Return the inode, if it was written."""

        def note() -> int | None:
            inode = self._names.inode_of_handle(handle)
            if inode.work is None:
                return None
            size, fsynced = self._names.with_live_size(inode).size, inode.fsynced_size
            if size == fsynced and (stamp := self._stamp(inode.work)):
                is_unknown = inode.work not in self._fsynced  # The worker that knew of changes has died.
                if is_unknown or self._touched.get(inode.work) == stamp:
                    raise NotReady(lambda: self.fsync(handle))
                if self._fsynced[inode.work] != stamp:  # It was written in place, so no part of it is safe.
                    fsynced = None
            marks = (inode.marks or 0) & ~Mark.LEFT_OPEN.value | Mark.WRITE_FAILED.value * write_failed
            marks |= Mark.LEFT_OPEN.value * (exiting and self._lacks_close(inode, inode.work))
            if exiting and marks & Mark.IN_PLACE and self._was_at_rest(inode, inode.work):
                marks &= ~Mark.IN_PLACE.value
            self._catalog.tree.update(
                inode.id, None, closed_at=time.time(), closing_size=size, fsynced_size=fsynced, marks=marks
            )
            return inode.id

        return self._catalog.concurrently(note)

    def _lacks_close(self, inode: Inode, hot: int) -> bool:
        """Say whether no close() has followed a file's last write. A writer may have several descriptors."""
        with suppress(FileNotFoundError):
            if seal.changed_since_close(inode, os.stat(self._hot_files.path(hot))):
                return True
        return not inode.closed_at or bool((inode.marks or 0) & Mark.LEFT_OPEN)

    def _was_at_rest(self, inode: Inode, hot: int) -> bool:
        """Say whether a file was only being kept open, and no save into it was under way."""
        with suppress(FileNotFoundError):
            mtime = os.stat(self._hot_files.path(hot)).st_mtime_ns
            return mtime == inode.mtime or time.time() - mtime / 1e9 > _REST_SECONDS
        return False

    def was_fsynced(self, handle: int) -> bool:
        """Say whether this file was fsynced, in which case its close() must be synced too.

        After power loss, only the record of the close shows that the file was finished.
        """
        return handle >> HOT_SHIFT in self._fsynced

    def release(self, handle: int, write_failed: bool = False) -> bool:
        """Remove a handle, and seal its file if possible. Return whether the seal is pending."""
        # The kernel never repeats a RELEASE, even one that failed on a full disk.
        self._unreleased[handle] = write_failed
        self.seal_pending()
        inode = self._catalog.concurrently(lambda: self._release(handle, write_failed))
        del self._unreleased[handle]
        return bool(inode and inode.id in self._pending_seals)

    def _release(self, handle: int, write_failed: bool) -> Inode | None:
        tree = self._catalog.tree
        inode = tree.inode_of_handle(handle)
        self._catalog.handles.remove(handle)
        if inode:
            if write_failed and inode.work:
                tree.update(inode.id, None, marks=(inode.marks or 0) | Mark.WRITE_FAILED.value)
            if not inode.nlink:
                self._catalog.require_alone()  # Else two nodes could each leave it to the other.
                tree.forget_if_unused(inode.id)
            self._seal_if_closed(inode.id, tree.inode(inode.id) if write_failed or not inode.nlink else inode)
            self._node_rules.note_release(handle >> HOT_SHIFT)
        return inode

    def seal_if_closed(self, inode: int) -> None:
        """Seal a file that has no writable handle, or leave its seal pending if the kernel still holds it."""
        self._seal_if_closed(inode, self._catalog.tree.inode(inode))

    def _seal_if_closed(self, inode: int, found: Inode | None) -> None:
        if found and found.work and not any(handle.writable for handle in self._catalog.handles.on(inode)):
            self._pending_seals.add(inode, found.work)
            if seal.has_writer(self._hot_files, found.work):
                return
            fsynced = self._fsynced.pop(found.work, None)
            known = {"synced": int(fsynced == self._stamp(found.work))} if fsynced else {}
            if (touched := self._touched.pop(found.work, None)) and touched == self._stamp(found.work):
                with suppress(OSError):  # The failure is recorded, and the seal sees it.
                    self._hot_files.sync(found.work)
                    known = {"synced": 1}
            self._catalog.concurrently(lambda: seal.seal(self._hot_files, found, **known))
        self._pending_seals.discard(inode)

    def seal_pending(self, *, thorough: bool = False) -> None:
        """Seal the pending files that have lost their last writer. `thorough` tests all of them."""
        for inode in self._pending_seals.ready(thorough=thorough):
            self.seal_if_closed(inode)

    def _find_unsealed(self) -> None:
        """Mark as pending the files that have no writable handle and were never sealed."""
        with self._catalog.read():
            at_work = self._catalog.tree.at_work()
            files = [inode for inode in at_work if inode.id not in self._pending_seals]
            still_open = {h.inode for h in self._catalog.handles.all() if h.writable} if files else set()
        self._fsynced_earlier &= {inode.id for inode in at_work}
        for inode in sorted(files, key=lambda inode: inode.closed_at or 0):
            if inode.work and inode.id not in still_open:
                self._pending_seals.add(inode.id, inode.work)

    def catch_up(self) -> None:
        """Do what a full disk or a crash has left undone."""
        for handle, write_failed in list(self._unreleased.items()):
            self.release(handle, write_failed)
        self._find_unsealed()
        self.seal_pending(thorough=True)
        for hot in list(self._fsynced):
            if not self._hot_files.path(hot).exists():
                self._fsynced.pop(hot, None)
        for hot, stamp in list(self._touched.items()):
            if stamp != self._stamp(hot):
                self._touched.pop(hot, None)

    def _stamp(self, hot: int) -> tuple[int, int] | None:
        try:
            found = os.stat(self._hot_files.path(hot))
        except FileNotFoundError:
            return None
        return found.st_size, found.st_ctime_ns

    def fsync(self, handle: int) -> None:
        """Make a file's bytes and its name safe on the local disk. This is slow, so call it in a thread."""
        hot = handle >> HOT_SHIFT
        before = self._names.inode_of_handle(handle)
        stamp = self._stamp(hot)
        self._hot_files.sync(hot)
        self._touched.pop(hot, None)

        def note() -> None:
            now = self._names.inode(before.id)
            version = self._catalog.versions.find(now.version)
            if before.work and stamp and now.work:
                self._catalog.tree.update(before.id, None, fsynced_size=stamp[0])
                self._fsynced[hot] = stamp
            elif version and version.hot == hot and stamp == self._stamp(hot):
                self._catalog.versions.update(version.id, synced=1)

        self._catalog.concurrently(note)
        self._catalog.sync()
