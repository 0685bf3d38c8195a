"""The relay: owns /dev/fuse, keeps file data out of the worker, and hides the worker's restarts.

pyfuse3 cannot ask for passthrough, and a process that holds /dev/fuse takes the mount with it when it
dies. So pyfuse3 gets a socket, and this small process passes requests on.
"""

import errno
import os
import threading
from contextlib import suppress
from functools import partial

from ckptfs.errors import CkptfsError
from ckptfs.linux.linger import Linger
from ckptfs.linux.processes import is_exiting
from ckptfs.model import NAME_MAX
from ckptfs.mount.jobs.tracker import Tracker
from ckptfs.mount.relay import protocol as fuse
from ckptfs.mount.relay.data_requests import DataRequests, errno_of
from ckptfs.mount.relay.datapath import DataPath
from ckptfs.mount.relay.lanes import Work
from ckptfs.mount.relay.link import Spawn, WorkerLink
from ckptfs.repository.evidence import Origin
from ckptfs.store.hot_files import HotFiles

_BODY = fuse.IN_HEADER.size
_DATA = frozenset({fuse.READ, fuse.WRITE, fuse.FALLOCATE, fuse.LSEEK})
_UNANSWERED = frozenset({fuse.FORGET, fuse.BATCH_FORGET, fuse.INTERRUPT})


class Relay:
    def __init__(
        self,
        device: int,
        hot_files: HotFiles,
        spawn: Spawn,
        tracker: Tracker,
        *,
        passthrough: bool,
    ) -> None:
        self._device, self._tracker = device, tracker
        self._passthrough, self._catalog = passthrough, hot_files.catalog
        self._creating_in: int | None = None
        """The directory in which the next name that is looked up is likely to be new."""
        self._reading = threading.Lock()
        self.data = DataPath(device, hot_files.dir, shared=hot_files.catalog.shared)
        self.worker = WorkerLink(spawn)
        self.requests = 0
        """The number of requests so far that may have changed something."""
        self.ready = threading.Event()
        self.unmounted = threading.Event()
        self._linger = Linger(device)
        self._data_requests = DataRequests(self.data, self.worker, self._reply, self._linger)
        for _ in range(min(16, max(2, len(os.sched_getaffinity(0))))):
            threading.Thread(target=self._serve, name="requests", daemon=True).start()

    def _serve(self) -> None:
        """Read requests one thread at a time, which keeps them in order, and serve file data in parallel."""
        while True:
            with self._reading:
                work = self._next_long_work()
            if work is None:
                self.unmounted.set()
                return
            work()

    def _next_long_work(self) -> Work | None:
        while True:
            inbox = self._data_requests.inbox
            try:
                request = inbox[: os.readv(self._device, [inbox])]
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.EAGAIN):
                    continue
                self._data_requests.lanes.wait_until_empty()
                return None
            _, opcode, unique, node, *_ = fuse.IN_HEADER.unpack_from(inbox)
            try:
                if opcode not in _DATA:
                    self._pass_on(opcode, unique, node, request)
                    self._linger.until_readable()
                elif work := self._data_requests.take(opcode, unique, node, request):
                    return work
            except Exception as error:
                self._reply(unique, errno_of(error))

    def _pass_on(self, opcode: int, unique: int, node: int, request: memoryview) -> None:
        if opcode in _UNANSWERED:
            return
        if opcode == fuse.IOCTL:  # Python asks every file that it opens whether it is a terminal.
            self._reply(unique, errno.ENOTTY)
            return
        if opcode == fuse.LOOKUP and node == self._creating_in and self._is_free(node, request):
            self._reply(unique, errno.ENOENT)
            return
        self._creating_in = node if opcode == fuse.CREATE else self._creating_in
        self._data_requests.lanes.wait_until_empty()
        if opcode == fuse.FSYNC and (lost := self.data.loss(request)):
            self._reply(unique, lost)
            return
        pid = fuse.U32.unpack_from(request, fuse.PID_OFFSET)[0]
        if opcode == fuse.DESTROY or (
            opcode == fuse.FLUSH
            and not self.data.is_writers_close(fuse.U64.unpack_from(request, _BODY)[0], pid)
        ):
            self._reply(unique, 0)
            return
        self.requests += opcode not in fuse.ONLY_LOOKING
        message = bytearray(request)
        if opcode in (fuse.FLUSH, fuse.RELEASE):
            self._describe_close(opcode, message, pid)
        if fuse.writes(opcode, message):
            send = partial(self._send, opcode, unique, node, message, pid)
            self._tracker.identify(pid, send, logs=fuse.is_about_a_log(opcode, message))
        elif opcode == fuse.FLUSH and (lost := self.data.loss(request)):
            self.worker.send(message, lambda *_: self._reply(unique, lost))
        else:
            self._send(opcode, unique, node, message, pid, None)

    def _is_free(self, directory: int, lookup: memoryview) -> bool:
        """Say whether a name is known not to exist. The kernel asks that before each file that it creates.

        Only a local catalog is asked, since a reader of it waits for nobody. The worker reports any fault.
        """
        name = bytes(lookup[_BODY:-1])
        if not self._catalog.shared and len(name) <= NAME_MAX:
            with suppress(CkptfsError, OSError):
                if not self._catalog.tree.has_name(directory, name):
                    return True
        self._creating_in = None
        return False

    def _describe_close(self, opcode: int, message: bytearray, pid: int) -> None:
        fh = fuse.U64.unpack_from(message, _BODY)[0]
        exiting, failed = opcode == fuse.FLUSH and is_exiting(pid), self.data.files[fh].write_failed
        fuse.U64.pack_into(message, _BODY, fuse.closing(fh, exiting=exiting, write_failed=failed))
        if opcode == fuse.RELEASE:
            self.data.release(fh)

    def _send(
        self, opcode: int, unique: int, node: int, message: bytearray, pid: int, origin: Origin | None
    ) -> None:
        def on_reply(error: int, body: bytes) -> None:
            if error:
                self._reply(unique, error)
            elif opcode in (fuse.OPEN, fuse.CREATE):
                self._opened(unique, node, message, body, pid, origin, created=opcode == fuse.CREATE)
            elif opcode == fuse.INIT:
                body, agreed = fuse.widen_init(bytes(message[_BODY:]), body, passthrough=self._passthrough)
                self._reply(unique, 0, body)
                self.data.negotiated(agreed, wanted=self._passthrough)
                self.ready.set()
            else:
                self._reply(unique, 0, body)

        self.worker.send(message, on_reply, origin)

    def _opened(
        self,
        unique: int,
        node: int,
        request: bytearray,
        body: bytes,
        pid: int,
        origin: Origin | None,
        *,
        created: bool,
    ) -> None:
        entry, opened = body[: -fuse.OPEN_OUT.size], body[-fuse.OPEN_OUT.size :]
        node = fuse.U64.unpack_from(entry)[0] if created else node
        flags = fuse.U32.unpack_from(request, _BODY)[0]
        try:
            self._reply(unique, 0, entry + self.data.open(node, flags, opened, pid, origin, created=created))
        except OSError as error:
            self._reply(unique, errno_of(error))
            # The kernel never got this handle, so it will not release it. Odd numbers are free for us.
            header = fuse.IN_HEADER.pack(_BODY + 24, fuse.RELEASE, unique | 1, node, 0, 0, 0, 0)
            message = bytearray(
                header + fuse.U64.pack(fuse.closing(fuse.U64.unpack_from(opened)[0])) + bytes(16)
            )
            threading.Thread(target=self.worker.send, args=(message, lambda *_: None), daemon=True).start()

    def _reply(self, unique: int, error: int, body: bytes | memoryview = b"") -> None:
        with suppress(OSError):  # The request was aborted, or the mount is gone.
            os.writev(
                self._device, [fuse.OUT_HEADER.pack(fuse.OUT_HEADER.size + len(body), -error, unique), body]
            )
