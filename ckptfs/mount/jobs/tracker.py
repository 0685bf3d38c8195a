"""The thread that keeps the roster up to date, as processes write and end and as commands ask.

It runs in the relay, which sees each request's pid and outlives the workers. So a job is forgotten only when
the whole mount dies, and then it is lost anyway.
"""

import logging
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from struct import Struct

from ckptfs.linux import processes
from ckptfs.linux.supervisor import Supervisor
from ckptfs.mount.jobs.job import Run, Writer
from ckptfs.mount.jobs.roster import Roster
from ckptfs.repository.evidence import Origin
from ckptfs.store import endings
from ckptfs.store.store import Store

log = logging.getLogger(__name__)
_CREDENTIALS = Struct("=i8x")  # pid
_POLL_SECONDS = 0.5
"""How soon the end of a process that has no pidfd is noticed."""
_MAX_THREADS = 4096


class Tracker:
    def __init__(self, store: Store) -> None:
        self._path = store.path / endings.SOCKET
        self._events = select.epoll()
        self._roster = Roster(
            store.catalog, lambda fd: self._events.register(fd, select.EPOLLIN | select.EPOLLET)
        )
        self._threads: dict[int, Writer] = {}
        self._newcomers: deque[tuple[int, Callable[[Origin | None], None], bool]] = deque()
        self._commands: dict[int, socket.socket] = {}
        self._runs: dict[int, Run] = {}
        self._unmounted, self._finished = False, threading.Event()
        self._bell, self._ringer = socket.socketpair()
        self._events.register(self._bell, select.EPOLLIN)
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._path.unlink(missing_ok=True)
            with endings.address(store.path) as name:
                self._listener.bind(name)
            self._listener.listen()
            self._events.register(self._listener, select.EPOLLIN)
        except OSError as error:
            log.warning("`ckptfs run` cannot tell this mount how its job ends: %s.", error.strerror)
        Supervisor("jobs", retry_seconds=0.1).repeat(self._step)

    def identify(self, thread: int, then: Callable[[Origin | None], None], *, logs: bool = False) -> None:
        """Call `then` with the origin of a thread that is about to write, once the catalog has its job.

        This never waits. For a thread that is not known yet, `then` is called later.
        """
        writer = self._threads.get(thread)
        if writer and (writer.pid == thread or processes.has_thread(writer.pid, thread)):
            then(writer.calls(logs=logs))
        else:
            self._newcomers.append((thread, then, logs))
            self._ring()

    def finish(self) -> None:
        """Record how each job stands now that the mount has been unmounted."""
        self._unmounted = True
        self._ring()
        self._finished.wait(endings.WAIT_SECONDS)
        with suppress(OSError):
            self._path.unlink()

    def _ring(self) -> None:
        with suppress(BlockingIOError):
            self._ringer.send(b"!", socket.MSG_DONTWAIT)

    def _step(self) -> float:
        """Take in what has happened, record it, and then answer those who wait, even if recording failed."""
        roster = self._roster
        ready = [fd for fd, _ in self._events.poll(_POLL_SECONDS if roster.jobs or self._newcomers else None)]
        if self._bell.fileno() in ready:
            self._bell.recv(1 << 16)
        unmounted, newcomers = (
            self._unmounted,
            [self._newcomers.popleft() for _ in range(len(self._newcomers))],
        )
        found: dict[int, Writer] = {}
        with ExitStack() as answers:
            for newcomer in newcomers:
                answers.callback(self._answer_writer, found, *newcomer)
            heard = [self._hear(fd, answers) for fd in ready if fd in self._commands]
            ended = [job for job in roster.jobs if job.poll()]
            if ended or heard or len(self._threads) > _MAX_THREADS:
                self._threads.clear()
            if endings.SETTLE in heard:
                roster.note_idle()
            for thread, *_ in newcomers:
                found[thread] = roster.writer(thread)
            roster.record(unmounted=unmounted)
            self._threads |= found
        if unmounted:
            self._finished.set()
        if self._listener.fileno() in ready:
            command = self._listener.accept()[0]
            self._commands[command.fileno()] = command
            self._events.register(command, select.EPOLLIN)
        return 0

    @staticmethod
    def _answer_writer(
        found: dict[int, Writer], thread: int, then: Callable[[Origin | None], None], logs: bool
    ) -> None:
        then(found[thread].calls(logs=logs) if thread in found else None)

    def _hear(self, fd: int, answers: ExitStack) -> bytes:
        """Act on a command's message, and return it. It is empty if the command has gone."""
        command, message = self._commands[fd], b""
        with suppress(OSError):
            message = command.recv(1)
        if message == endings.RUN:
            peer = command.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self._runs[fd] = Run(processes.of_thread(*_CREDENTIALS.unpack(peer)))
        elif run := self._runs.pop(fd, None):
            run.is_over, run.succeeded = True, message == endings.SUCCEEDED
        self._roster.runs = list(self._runs.values())
        if message:
            answers.callback(_acknowledge, command)
        else:
            self._events.unregister(command)
            self._commands.pop(fd).close()
        return message


def _acknowledge(command: socket.socket) -> None:
    with suppress(OSError):
        command.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
