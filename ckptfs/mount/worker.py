"""Translates between pyfuse3 and the file-system operations in vfs/.

Read-only operations run on the event loop, since a reader of the catalog waits for no writer. Mutating ones
run one at a time, and never block the loop (serializer.py). Work that may wait for the network or for file
data would delay the operations behind it, so an operation raises `NotReady`, the work runs in a thread of its
own, and the operation is called again.
"""

import errno
import logging
import os
import stat
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar, cast

import pyfuse3
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FileNameT, InodeT, RequestContext

from ckptfs.catalog.db import retrying
from ckptfs.errors import CkptfsError
from ckptfs.model import NAME_MAX, Inode
from ckptfs.mount import intake
from ckptfs.mount.relay import protocol
from ckptfs.mount.relay.origins import Origins
from ckptfs.mount.serializer import Serializer
from ckptfs.mount.vfs.aliases import named_by
from ckptfs.mount.vfs.files import Opened
from ckptfs.mount.vfs.filesystem import FileSystem
from ckptfs.mount.vfs.rules import CACHE_SECONDS, Caller, NotReady, Refused, marked
from ckptfs.repository.evidence import Mark

log = logging.getLogger(__name__)
T = TypeVar("T")
_SLOW_THREADS = 256
_CLEANUP_PAUSE_FACTOR = 20
"""A clean-up looks at every open file, so the pause after it is this many times as long as it took."""
_REPORTED_ERRNOS = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _errno(error: Exception) -> int:
    """Turn an error into an errno. An unexpected error becomes EIO, which applications do not ignore."""
    if isinstance(error, Refused):
        return error.errno
    expected = isinstance(error, OSError) and error.errno in _REPORTED_ERRNOS
    log.error(
        "A call failed: %s", error, exc_info=None if expected or isinstance(error, CkptfsError) else error
    )
    return cast(int, cast(OSError, error).errno) if expected else errno.EIO


def _attributes(inode: Inode, *, cache_seconds: float) -> EntryAttributes:
    result = EntryAttributes()
    result.st_ino = InodeT(inode.id)
    result.st_mode = pyfuse3.ModeT(inode.mode)
    result.st_nlink, result.st_uid, result.st_gid, result.st_rdev = (
        inode.nlink,
        inode.uid,
        inode.gid,
        inode.rdev,
    )
    result.st_size = len(inode.target) if inode.target else 4096 if inode.is_dir else inode.size
    result.st_blksize = 1 << 17
    result.st_blocks = (result.st_size + 511) // 512
    result.st_atime_ns, result.st_mtime_ns, result.st_ctime_ns = inode.atime, inode.mtime, inode.ctime
    result.entry_timeout = cache_seconds
    result.attr_timeout = CACHE_SECONDS if inode.is_dir else cache_seconds
    return result


def _file_info(opened: Opened) -> FileInfo:
    fh = FileHandleT(protocol.file_handle(opened.handle, opened.gated))
    return FileInfo(fh, direct_io=opened.direct, keep_cache=opened.unchanged)


class Worker(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, fs: FileSystem, origins: Origins) -> None:
        self._origins = origins
        self._store, self._names, self._files, self._hooks = fs.store, fs.names, fs.files, fs.hooks
        self._closer, self._node_rules = fs.files.closer, fs.node_rules
        self._attributes = partial(_attributes, cache_seconds=fs.node_rules.cache_seconds)
        self._limiter = trio.CapacityLimiter(_SLOW_THREADS)
        self._serializer = Serializer(fs.store.catalog)

    def _caller(self, ctx: RequestContext) -> Caller:
        return Caller(ctx.pid, ctx.uid, ctx.gid, self._origins.get(ctx.pid))

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        try:
            call = partial(work, *args)
            return await trio.to_thread.run_sync(
                retrying, call, limiter=self._limiter, abandon_on_cancel=True
            )
        except Exception as error:
            raise pyfuse3.FUSEError(_errno(error)) from None

    async def _until_done(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await attempt()
            except NotReady as waiting:
                work = waiting.work
            except Exception as error:
                raise pyfuse3.FUSEError(_errno(error)) from None
            await self._in_thread(work)

    async def _read_only(self, operation: Callable[..., T], *args: object) -> T:
        """Run an operation that changes nothing. It may overtake the mutating ones that are waiting."""

        async def attempt() -> T:
            return retrying(partial(operation, *args))

        return await self._until_done(attempt)

    async def _mutating(self, operation: Callable[..., T], *args: object, heavy: bool = False) -> T:
        """Run an operation after all earlier mutating ones.

        A `heavy` operation may sync the catalog, truncate a hot file, stop a download or just take long.
        """
        call, light = partial(retrying, partial(operation, *args)), not (heavy or self._closer.may_sync)
        return await self._until_done(partial(self._serializer.run, call, light=light))

    async def _destructive(self, operation: Callable[..., T], *args: object, heavy: bool = False) -> T:
        """Run an operation that may destroy or move a save, after sealing the files that can be sealed."""

        def after_sealing() -> T:
            self._closer.seal_pending()
            return operation(*args)

        return await self._mutating(after_sealing, heavy=heavy)

    async def serve(self, fd: int) -> None:
        """Answer the relay's requests on the socket `fd` until the process is ended."""
        vars(pyfuse3)["trio"] = intake.trio_for(fd)
        pyfuse3.init(self, f"/dev/fd/{fd}", set())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._clean_up_forever)
            await pyfuse3.main(min_tasks=2, max_tasks=4 * _SLOW_THREADS)
            nursery.cancel_scope.cancel()

    async def _clean_up_forever(self) -> None:
        def clean_up() -> float:
            started = time.thread_time()
            self._files.clean_up()
            return time.thread_time() - started

        while True:
            await trio.sleep(self._node_rules.cleanup_seconds)
            try:
                await self._in_thread(partial(self._store.collect_garbage, wait=False))
                await trio.sleep(_CLEANUP_PAUSE_FACTOR * await self._mutating(clean_up, heavy=True))
            except pyfuse3.FUSEError:
                await trio.sleep(2)

    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        def operation() -> Inode:
            with self._store.catalog.read():
                return self._node_rules.numbered(self._names.lookup(parent_inode, name))

        return self._attributes(await self._read_only(operation))

    def _by_number(self, number: InodeT, operation: Callable[[int], Inode]) -> Inode:
        """Apply an operation to the inode that the kernel knows by this number."""
        return operation(self._node_rules.inode_for(number))._replace(id=number)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        return self._attributes(await self._read_only(self._by_number, inode, self._names.getattr))

    async def setattr(
        self,
        inode: InodeT,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: FileHandleT | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        changes = {
            n: getattr(attr, f"st_{n}") for n in ("mode", "uid", "gid") if getattr(fields, f"update_{n}")
        }
        changes |= {
            n: getattr(attr, f"st_{n}_ns") for n in ("atime", "mtime") if getattr(fields, f"update_{n}")
        }
        origin = self._origins.get(ctx.pid)

        def operation() -> Inode:
            if fields.update_size:
                self._files.truncate(
                    inode, attr.st_size, origin if fh is None else marked(origin, Mark.LEFT_OPEN)
                )
            return self._by_number(inode, partial(self._files.set_attributes, changes=changes))

        run = partial(self._destructive, heavy=True) if fields.update_size else self._mutating
        return self._attributes(await run(operation))

    async def readlink(self, inode: InodeT, ctx: RequestContext) -> FileNameT:
        return FileNameT((await self._read_only(self._names.inode, inode)).target or b"")

    async def mknod(
        self, parent_inode: InodeT, name: FileNameT, mode: int, rdev: int, ctx: RequestContext
    ) -> EntryAttributes:
        return self._attributes(
            await self._mutating(self._names.mknod, self._caller(ctx), parent_inode, name, mode, rdev)
        )

    async def mkdir(
        self, parent_inode: InodeT, name: FileNameT, mode: int, ctx: RequestContext
    ) -> EntryAttributes:
        return await self.mknod(parent_inode, name, stat.S_IFDIR | mode, 0, ctx)

    async def symlink(
        self, parent_inode: InodeT, name: FileNameT, target: FileNameT, ctx: RequestContext
    ) -> EntryAttributes:
        mode = stat.S_IFLNK | 0o777
        made = await self._mutating(self._names.mknod, self._caller(ctx), parent_inode, name, mode, 0, target)
        await self._completed(made.id)
        return self._attributes(made)

    async def link(
        self, inode: InodeT, new_parent_inode: InodeT, new_name: FileNameT, ctx: RequestContext
    ) -> EntryAttributes:
        link = partial(self._names.link, self._caller(ctx), parent=new_parent_inode, name=new_name)
        linked = await self._mutating(self._by_number, inode, link)
        await self._completed(named_by(inode))
        return self._attributes(linked)

    async def unlink(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        await self._destructive(self._names.remove, self._caller(ctx), parent_inode, name)

    rmdir = unlink

    async def rename(
        self,
        parent_inode_old: InodeT,
        name_old: FileNameT,
        parent_inode_new: InodeT,
        name_new: FileNameT,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        places = (parent_inode_old, name_old, parent_inode_new, name_new)
        await self._completed(await self._destructive(self._names.rename, self._caller(ctx), *places, flags))

    async def _completed(self, inode: int | None) -> None:
        if inode and self._hooks.waits_for_remote:
            await self._in_thread(self._hooks.completed, inode)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        await self._read_only(self._names.opendir, inode)
        return FileHandleT(inode)

    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        def operation() -> list[tuple[int, bytes, Inode]]:
            with self._store.catalog.read():
                entries = self._names.readdir(fh, start_id, 200)
                return [(cookie, name, self._node_rules.numbered(inode)) for cookie, name, inode in entries]

        for cookie, name, inode in await self._read_only(operation):
            if not pyfuse3.readdir_reply(token, FileNameT(name), self._attributes(inode), cookie):
                return

    async def releasedir(self, fh: FileHandleT) -> None:
        """Do nothing, since a directory's handle is only its inode."""

    async def fsyncdir(self, fh: FileHandleT, datasync: bool) -> None:
        await self._mutating(self._closer.seal_pending)
        await self._in_thread(self._store.catalog.sync)

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        disk, result = await self._in_thread(os.statvfs, self._store.path), pyfuse3.StatvfsData()
        for name in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail"):
            setattr(result, f"f_{name}", getattr(disk, f"f_{name}"))
        result.f_namemax = NAME_MAX
        return result

    async def create(
        self, parent_inode: InodeT, name: FileNameT, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        opened, inode = await self._mutating(
            self._files.create, self._caller(ctx), parent_inode, name, mode, flags
        )
        return _file_info(opened), self._attributes(inode)

    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> FileInfo:
        only_reads = flags & (os.O_ACCMODE | os.O_TRUNC) == os.O_RDONLY
        run = self._mutating if only_reads else partial(self._destructive, heavy=True)
        return _file_info(await run(self._files.open, self._caller(ctx), inode, flags))

    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        """Answer the relay's question whether it may serve a gated handle (protocol.py). No data is read."""
        if size == protocol.ASK_TO_WRITE:
            await self._mutating(
                self._files.before_write, protocol.handle_of(fh), self._origins.get(off), heavy=True
            )
        elif not await self._read_only(self._files.before_read, protocol.handle_of(fh), off, size):
            return b""
        return protocol.WHOLE_FILE

    async def flush(self, fh: FileHandleT) -> None:
        handle, exiting, write_failed = protocol.read_closing(fh)
        inode = await self._mutating(self._closer.flush, handle, exiting, write_failed)
        if self._closer.was_fsynced(handle):
            await self._in_thread(self._store.catalog.sync)
        await self._completed(inode)

    async def fsync(self, fh: FileHandleT, datasync: bool) -> None:
        await self._mutating(self._closer.seal_pending)
        await self._in_thread(self._closer.fsync, protocol.handle_of(fh))

    async def release(self, fh: FileHandleT) -> None:
        handle, _, write_failed = protocol.read_closing(fh)
        if await self._mutating(self._closer.release, handle, write_failed):
            await trio.sleep(0.01)  # Nobody waits for this reply.
            await self._mutating(self._closer.seal_pending)
