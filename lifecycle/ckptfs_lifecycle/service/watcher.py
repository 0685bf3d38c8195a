"""The watcher process, which takes the place of relay and worker under `run --no-fuse`."""

import logging
import os
import queue
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import json

from ckptfs.catalog.state import ERROR
from ckptfs.errors import CkptfsError
from ckptfs.linux.sockets import short_address
from ckptfs.linux.supervisor import Supervisor
from ckptfs.progress import Notify
from ckptfs.store import plain
from ckptfs.store.plain import Answer, Request
from ckptfs.store.store import Store
from ckptfs_lifecycle.plain.mirror import Mirror
from ckptfs_lifecycle.service.config import ConfigWatcher
from ckptfs_lifecycle.service.resident import Resident, hurry, serve

log = logging.getLogger(__name__)
_ENDINGS = (Request.SUCCEEDED, Request.SIGNALLED, Request.FAILED)
_RETRY_SECONDS = 2.0


@dataclass
class _Task:
    request: Request
    path: bytes = b""
    is_orphan: bool = False
    """Its `run` was killed, so its command may live on."""
    at: float = field(default_factory=time.monotonic)
    answers: queue.SimpleQueue[Answer] = field(default_factory=queue.SimpleQueue)
    progress: tuple[int, int] | None = None


class Watcher(Resident):
    def __init__(self, store: Store, arguments: dict[str, Any]) -> None:
        super().__init__(store, arguments)
        self._tasks = queue.SimpleQueue[_Task]()
        self._config = ConfigWatcher(store, local_only=True)
        self._is_started = False
        self._has_run = False
        self._runs = 0
        self._endings: list[_Task] = []
        self._pause = 0.0

    def start(self) -> None:
        store = self._store
        self._lend_key()
        try:
            self._mirror = Mirror(store, self._directory)
        except OSError as error:
            raise CkptfsError(f"{self._directory} cannot be used: {error.strerror}.") from None
        self._listener = socket.socket(socket.AF_UNIX)
        for name in (plain.SOCKET, plain.DIRECTORY):
            (store.path / name).unlink(missing_ok=True)
        (store.path / plain.DIRECTORY).symlink_to(self._directory)
        with short_address(store.path / plain.SOCKET) as address:
            self._listener.bind(address)
        self._listener.listen()
        self._start_mover()
        self._record({"no_passthrough": "it is a plain directory, without FUSE", "plain": True})
        self._keep_mover()
        Supervisor("events", retry_seconds=_RETRY_SECONDS).repeat(lambda: self._mirror.listen())
        threading.Thread(target=self._keep, daemon=True).start()
        threading.Thread(target=self._accept, daemon=True).start()

    def on_signal(self, number: int, _: object) -> None:
        """On TERM only hurry the uploads. A scheduler signals every process, and this one must end last."""
        if number == signal.SIGTERM:
            threading.Thread(target=hurry, args=(self._store,)).start()

    def run(self) -> int:
        while not self._stopping.wait(0.2):
            if self._owner != os.getppid() and not self._runs:  # The `run` that started it was killed.
                self._mark_ending()
                if not self._runs:
                    self._submit(_Task(Request.STOP))
                    self._stopping.wait()
        self._mark_ending()
        return self._stop_mover(drained=self._drain())

    def _submit(self, task: _Task) -> None:
        """Queue a task. Before the first job, a STOP does not wait for a slow fetch or import."""
        if task.request is Request.STOP and not self._has_run:
            self._stopping.set()
        if self._stopping.is_set() and task.request in (Request.STOP, Request.SETTLE):
            task.answers.put(Answer(done=True))
        else:
            self._tasks.put(task)

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._converse, args=(self._listener.accept()[0],), daemon=True).start()

    def _converse(self, link: socket.socket) -> None:
        is_running = False
        with link, suppress(OSError, ValueError), link.makefile("rb") as lines:
            for line in lines:
                word, _, path = line.decode().strip().partition(" ")
                self._submit(task := _Task(Request(word), bytes.fromhex(path)))
                is_running = task.request is Request.RUN or (is_running and task.request not in _ENDINGS)
                answer = Answer()
                while not answer.done:
                    try:
                        answer = task.answers.get(timeout=0.2)
                    except queue.Empty:
                        answer = Answer(progress=task.progress)
                    link.sendall(json.encode(answer) + b"\n", socket.MSG_NOSIGNAL)
        if is_running:
            self._tasks.put(_Task(Request.FAILED, is_orphan=True))

    def _keep(self) -> None:
        """Do what commands ask, and in between take in what is due.

        Unlike the mover this has no lower priority, since a save is at the job's mercy until it is copied.
        """
        last_error = None
        while True:
            with suppress(queue.Empty):
                self._do(self._tasks.get(timeout=self._pause if self._is_started else None))
                if not self._tasks.empty():
                    continue
            try:
                self._config.refresh()
                self._store.refresh_settings()
                is_due = self._is_started and not self._stopping.is_set()
                self._pause, last_error = self._mirror.step() if is_due else _RETRY_SECONDS, None
            except (OSError, CkptfsError) as error:
                if _message(error) != last_error:
                    log.error("%s", last_error := _message(error))
                with suppress(OSError, CkptfsError):
                    self._store.catalog.set(ERROR, last_error)
                self._pause = _RETRY_SECONDS

    def _do(self, task: _Task) -> None:
        answer = Answer(done=True)
        try:
            self._carry_out(task, answer)
        except (OSError, CkptfsError) as error:
            log.error("%s", _message(error))
            answer.error = os.fsencode(_message(error))
        task.answers.put(answer)

    def _carry_out(self, task: _Task, answer: Answer) -> None:
        def tell(notice: str) -> None:
            log.warning("%s", notice)
            task.answers.put(Answer(notice=os.fsencode(notice)))

        def progress(done: int, total: int) -> None:
            task.progress = done, total

        mirror, request = self._mirror, task.request
        is_new = not (self._is_started or self._stopping.is_set() or request is Request.STOP)
        if is_new and plain.has_job(self._store):  # The last watcher died. Any command may be first to ask.
            mirror.resume()
            self._is_started = True
        if request is Request.STOP:
            try:
                if self._is_started:
                    mirror.finish()
            finally:
                self._is_started = False
                self._stopping.set()
        elif request is Request.START and not self._is_started:
            mirror.start(tell)
            self._is_started = True
        elif request is Request.RUN:
            self._has_run, self._runs = True, self._runs + 1
            mirror.begin()
        elif request in _ENDINGS:
            self._end(task, tell)
        elif not self._is_started:
            pass
        elif request is Request.SETTLE:
            answer.open_files = tuple(mirror.settle().items())
        elif request is Request.ABANDON:
            mirror.abandon(tell, task.path)
        elif request in (Request.TIDY, Request.FOLLOW):
            answer.found_damage = mirror.follow(tell, progress, fetch=request is Request.FOLLOW)

    def _end(self, task: _Task, tell: Notify) -> None:
        self._endings.append(task)
        try:
            if self._runs == 1:
                endings, self._endings = self._endings, []
                self._mirror.end(
                    tell,
                    well=all(each.request is Request.SUCCEEDED for each in endings),
                    killed=any(each.request is Request.FAILED for each in endings),
                    at=task.at,
                    is_orphan=any(each.is_orphan for each in endings),
                )
        finally:
            self._runs -= 1


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return (
            f"{os.fsdecode(error.filename or 'The directory')}: {error.strerror}. Mend that, and try again."
        )
    return str(error)


if __name__ == "__main__":
    serve("watcher", Watcher)
