"""Decides when, and on which thread, each request for file data is served."""

import errno
import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ckptfs.linux.linger import Linger
from ckptfs.mount.relay import protocol as fuse
from ckptfs.mount.relay.buffers import Buffers
from ckptfs.mount.relay.datapath import DataPath
from ckptfs.mount.relay.lanes import Lanes, Work
from ckptfs.mount.relay.link import WorkerLink

log = logging.getLogger(__name__)
_BODY = fuse.IN_HEADER.size
_SMALL_WRITE = 64 << 10
"""A write up to this size takes less time than to wake another thread to read requests meanwhile."""
_REPORTED_ERRNOS = frozenset(
    {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EINVAL, errno.ENXIO, errno.EOPNOTSUPP, errno.EMFILE}
)


def errno_of(error: Exception) -> int:
    code = error.errno if isinstance(error, OSError) else None
    if code not in (errno.ENXIO, errno.EINVAL, errno.EOPNOTSUPP):
        log.error("A hot file could not be used: %r", error)
    return code if code and code in _REPORTED_ERRNOS else errno.EIO


class Reply(Protocol):
    def __call__(self, unique: int, error: int, body: bytes | memoryview = b"") -> None: ...


class DataRequests:
    """Only the thread that is reading requests may use this."""

    def __init__(self, data: DataPath, worker: WorkerLink, reply: Reply, linger: Linger) -> None:
        self._data, self._worker, self._reply, self._linger = data, worker, reply, linger
        self._buffers = Buffers()
        self._buffer = self._buffers.take()
        self._scratch = memoryview(bytearray(fuse.MAX_IO))
        self.lanes = Lanes()

    @property
    def inbox(self) -> memoryview:
        """Where the next request is to be read into."""
        return self._buffer.inbox

    def take(self, opcode: int, unique: int, node: int, request: memoryview) -> Work | None:
        """Deal with a request for file data, or return what is to be done while another thread reads on."""
        if question := self._data.question(opcode, request):
            self._ask(opcode, unique, node, request, question)
            return None
        if opcode == fuse.WRITE and self._data.may_answer_early(request):
            return self._queue_piece(unique, node, request)
        serve = partial(self._serve, opcode, unique, request)
        if node in self.lanes:
            return self.lanes.add(node, self._with_buffer(serve))
        if opcode != fuse.WRITE or len(request) > _SMALL_WRITE:
            return self._with_buffer(serve)
        serve(self._buffer.scratch)
        self._linger.until_readable()
        return None

    def _with_buffer(self, work: Callable[[memoryview], None]) -> Work:
        """Leave the last request's buffer to `work`, which is called with its scratch space."""
        buffer, self._buffer = self._buffer, self._buffers.take()

        def work_and_give_back() -> None:
            work(buffer.scratch)
            self._buffers.give_back(buffer)

        return work_and_give_back

    def _queue_piece(self, unique: int, node: int, request: memoryview) -> Work | None:
        """Answer a full piece of a write before it is written: now, or if its lane is full, in its turn."""
        at_once = self.lanes.has_room(node)

        def write(_: memoryview) -> None:
            if not at_once:
                self._reply(unique, 0, fuse.write_out(fuse.FULL_WRITE))
            try:
                self._data.write_answered(request)
            except Exception as error:
                self._data.note_loss(request, errno_of(error))

        work = self._with_buffer(write)
        if at_once:
            self._reply(unique, 0, fuse.write_out(fuse.FULL_WRITE))
        return self.lanes.add(node, work)

    def _serve(self, opcode: int, unique: int, request: memoryview, scratch: memoryview) -> None:
        try:
            self._reply(unique, 0, self._data.serve(opcode, request, scratch))
        except Exception as error:
            self._fail(opcode, unique, request, errno_of(error))

    def _fail(self, opcode: int, unique: int, request: memoryview, code: int) -> None:
        self._data.note_failure(opcode, request, code)
        self._reply(unique, code)

    def _ask(
        self, opcode: int, unique: int, node: int, request: memoryview, what: tuple[int, int, int]
    ) -> None:
        """Put a request aside until the worker has made its file ready."""
        self.lanes.wait_until_empty()
        kept = memoryview(bytes(request))

        def on_reply(error: int, answer: bytes) -> None:
            if error:
                self._fail(opcode, unique, kept, error)
            else:
                self._data.answered(*what, answer)
                self._serve(opcode, unique, kept, self._scratch)

        header = fuse.IN_HEADER.pack(_BODY + fuse.IO_IN.size, fuse.READ, unique, node, 0, 0, 0, 0)
        origin = self._data.files[what[0]].origin if what[2] == fuse.ASK_TO_WRITE else None
        self._worker.send(bytearray(header + fuse.IO_IN.pack(*what)), on_reply, origin)
