"""The relay's connection to the worker, which outlives any number of workers."""

import errno
import itertools
import logging
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ckptfs.mount.relay import protocol as fuse
from ckptfs.mount.relay.origins import Origins
from ckptfs.repository.evidence import Origin

log = logging.getLogger(__name__)
_MAX_CRASHES = 3.0
OnReply = Callable[[int, bytes], None]
"""A callback that takes an errno, or 0, and the reply's body."""
Spawn = Callable[[int, int], subprocess.Popen[bytes]]
"""Starts a worker, given the descriptors of its socket and of the origins."""


@dataclass
class _Pending:
    message: bytearray
    on_reply: OnReply
    origin: Origin | None
    crashes: float = 0
    """How many workers died while it was unanswered. A kill counts as a fraction."""


class WorkerLink:
    """Sends requests to a worker. When the worker dies, it starts another and resends what is unanswered."""

    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._origins = Origins()
        self._numbers = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._sending = threading.Lock()
        self._init: bytearray | None = None
        self._stopping = False
        self._start()
        self._thread = threading.Thread(target=self._supervise, name="replies", daemon=True)
        self._thread.start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.process = self._spawn(theirs.fileno(), self._origins.fd)

    def send(self, message: bytearray, on_reply: OnReply, origin: Origin | None = None) -> None:
        _, opcode, unique, *_ = fuse.IN_HEADER.unpack_from(message)
        fuse.U32.pack_into(message, fuse.PID_OFFSET, number := next(self._numbers) % (1 << 31))
        if origin and opcode == fuse.READ:
            fuse.U64.pack_into(message, fuse.IN_HEADER.size + fuse.U64.size, number)
        with self._sending, suppress(OSError):  # If the worker is dead, the next one gets the message.
            if opcode == fuse.INIT:
                self._init = message
            self._pending[unique] = pending = _Pending(message, on_reply, origin)
            self._transmit(pending)

    def _transmit(self, pending: _Pending) -> None:
        if pending.origin:
            self._origins.put(fuse.U32.unpack_from(pending.message, fuse.PID_OFFSET)[0], pending.origin)
        self._socket.send(pending.message)

    def _supervise(self) -> None:
        while True:
            self._receive()
            with self.process:  # Leaving the block closes the pipe to the worker.
                self.process.kill()
                code = self.process.wait()
            if self._stopping:
                return
            log.warning("The worker ended with code %s. Starting another.", code)
            self._sending.acquire()  # Until `_resend` is done, so that requests keep their order.
            self._socket.close()
            self._count_crash(code)
            while True:
                try:
                    self._start()
                    break
                except OSError as error:
                    log.error("No worker can be started: %s", error)
                    time.sleep(1)
            threading.Thread(target=self._resend, args=(list(self._pending.values()),), daemon=True).start()

    def _receive(self) -> None:
        buffer = bytearray(fuse.MAX_IO)
        view = memoryview(buffer)
        with suppress(ConnectionError):
            while size := self._socket.recv_into(buffer):
                _, error, unique = fuse.OUT_HEADER.unpack_from(buffer)
                if pending := self._pending.pop(unique, None):
                    pending.on_reply(-error, bytes(view[fuse.OUT_HEADER.size : size]))

    def _count_crash(self, code: int) -> None:
        """Fail the requests that keep crashing the worker. A kill is rarely a request's fault."""
        killed = code == -signal.SIGKILL
        for unique, pending in list(self._pending.items()):
            pending.crashes += 0.05 if killed else 1
            if pending.crashes >= _MAX_CRASHES:
                self._pending.pop(unique).on_reply(errno.EIO, b"")
        if not killed:
            time.sleep(0.2)

    def _resend(self, unanswered: list[_Pending]) -> None:
        try:
            if self._init:
                self._socket.send(self._init)
                for pending in unanswered:
                    if pending.message is not self._init:
                        self._transmit(pending)
        except OSError:
            pass  # The new worker died too.
        finally:
            self._sending.release()

    def drain(self, seconds: float) -> None:
        """Wait for the answers that are still due."""
        deadline = time.monotonic() + seconds
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.01)

    def stop(self) -> None:
        self._stopping = True
        while self._thread.is_alive():
            self.process.kill()
            self._thread.join(0.1)
