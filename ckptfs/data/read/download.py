"""Fill a file from the remote in the background, with the ranges that somebody waits for first."""

import os
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.read.spans import groups
from ckptfs.errors import Cancelled, CkptfsError
from ckptfs.remote.base import Buffer
from ckptfs.repository.chunks import Extent, overlapping

NOW, SOON, LATER, UNWANTED, STARTED = range(1, 6)
_ALL = 1 << 63
MIN_GROUP_BYTES = 4 << 20
LAZY_GROUPS = 512
"""A file that is fetched as it is read has small groups, unless it would have more than this."""


class Download:
    """Writes each extent into `fd`, a file of the right size that reads as zeros.

    `progress` is told of each step in bytes, from any thread. The steps add up to the file's size.
    Unless `local` is false, what another local file holds is copied from there.

    With `then`, the download is lazy. It fetches only what is wanted or waited for, holds no descriptor in
    between, and calls `then` from any thread if the file becomes whole.
    """

    def __init__(
        self,
        reader: ChunkReader,
        extents: Sequence[Extent],
        fd: int,
        progress: Callable[[int], None] | None = None,
        *,
        local: bool = True,
        then: Callable[["Download"], None] | None = None,
    ) -> None:
        self._reader, self._extents, self._progress = reader, extents, progress
        self._local, self._then = local, then
        total = sum(extent.size for extent in extents)
        share = total // (LAZY_GROUPS if then else reader.streams)
        self._groups = groups(extents, min(reader.group_bytes, max(MIN_GROUP_BYTES, share)))
        self._priority = bytearray([UNWANTED]) * len(self._groups)
        self._written = bytearray(len(extents))
        self._unsettled = 0  # extents that are queued or on their way
        self._errors: dict[int, CkptfsError] = {}  # by position: these extents failed
        self._stopped: Exception | None = None  # why no more will be written
        self._writing = self._waiting = 0
        self._awaited: set[int] = set()  # for each waiting thread, the last extent that it lacks
        self._changed = threading.Condition()
        if progress:
            progress(max(0, os.fstat(fd).st_size - total))
        self._file = Path(os.readlink(f"/proc/self/fd/{fd}"))
        self._fd = os.dup(fd) if extents and not then else -1
        if not then:
            self.want()

    @property
    def done(self) -> bool:
        """Whether every extent is written."""
        return 0 not in self._written

    @property
    def failed(self) -> bool:
        """Whether some extent will never be written. Others may still be on their way."""
        return bool(self._errors or self._stopped) and not self.done

    @property
    def idle(self) -> bool:
        """Whether nothing is on its way, and nobody waits."""
        return not self._waiting and bool(self._stopped or not self._unsettled)

    def has(self, offset: int, size: int) -> bool:
        wanted = overlapping(self._extents, offset, size)
        return self._written.find(0, wanted.start, wanted.stop) < 0

    def go_on_from(self, earlier: "Download") -> None:
        """Count as written what a cancelled download has written to the same file. Call this first."""
        self._written[:] = earlier._written
        for group in range(len(self._groups)):
            if not self._lacking(group):
                self._priority[group] = STARTED

    def want(self, offset: int = 0, size: int = _ALL) -> None:
        """Have a range fetched, behind whatever is waited for."""
        self._queue(self._groups_of(offset, size), LATER, among=[UNWANTED])

    def wait(self, offset: int = 0, size: int | None = None) -> None:
        """Block until a range is written. Raise the cause as soon as a part of it has failed."""
        size = _ALL if size is None else size
        if self.has(offset, size):
            return
        wanted = overlapping(self._extents, offset, size)
        with self._changed:
            self._waiting += 1
        try:
            self._prioritize(self._groups_of(offset, size))
            with self._changed:
                while (missing := self._written.rfind(0, wanted.start, wanted.stop)) >= 0:
                    for position, error in self._errors.items():
                        if position in wanted:
                            raise error
                    if self._stopped:
                        raise self._stopped
                    self._awaited.add(missing)
                    self._changed.wait()
        finally:
            with self._changed:
                self._waiting -= 1

    def pause(self) -> None:
        """Forget the ranges that were wanted and have not begun, unless somebody waits."""
        with self._changed:
            if self._unsettled and not self._waiting:
                for group, priority in enumerate(self._priority):
                    if priority < UNWANTED:
                        self._priority[group] = UNWANTED
                        self._unsettled -= len(self._lacking(group))
                self._announce()

    def cancel(self) -> None:
        """Stop the download, and return once no further write can happen."""
        self._stop(Cancelled("The download was cancelled."))
        with self._changed:
            self._changed.wait_for(lambda: not self._writing)

    def _lacking(self, group: int) -> list[int]:
        """Return a group's extents that are not written. To write one again could undo a later edit."""
        return [position for position in self._groups[group] if not self._written[position]]

    def _groups_of(self, offset: int, size: int) -> range:
        if not (wanted := overlapping(self._extents, offset, size)):
            return range(0)
        first, last = (
            bisect_right(self._groups, at, key=lambda run: run.stop) for at in (wanted[0], wanted[-1])
        )
        return range(first, last + 1)

    def _prioritize(self, wanted: range) -> None:
        """Move these groups to the front of the queue, then those in the queue that follow them.

        A long range does not delay a short one.
        """
        if len(wanted) <= 3:
            self._queue(wanted, NOW, among=[SOON, LATER, UNWANTED])
        self._queue(wanted, SOON, among=[LATER, UNWANTED])
        self._queue(range(wanted.stop, wanted.stop + self._reader.streams), SOON, among=[LATER])

    def _queue(self, span: range, priority: int, among: Sequence[int]) -> None:
        """Give a priority to the groups in `span` that have one `among` these."""
        chosen: list[int] = []
        with self._changed:
            for old in () if self._stopped else among:
                group = span.start - 1
                while (group := self._priority.find(old, group + 1, span.stop)) >= 0:
                    if self._fd < 0:
                        self._fd = os.open(self._file, os.O_WRONLY)
                    self._unsettled += len(self._lacking(group)) * (old == UNWANTED)
                    self._priority[group] = priority
                    chosen.append(group)
        try:
            for group in sorted(chosen):
                self._reader.schedule(priority, partial(self._run, group, time.monotonic()), self.cancel)
        except CkptfsError as error:
            self._stop(error)

    def _run(self, group: int, queued_at: float) -> None:
        with self._changed:
            if self._stopped or self._priority[group] >= UNWANTED:
                return
            self._priority[group] = STARTED
        try:
            for position, data in self._reader.fetch_extents(
                self._extents, self._lacking(group), local=self._local, queued_at=queued_at
            ):
                if not self._settle(position, data):
                    return
        except Exception as error:
            self._stop(error)

    def _settle(self, position: int, data: Buffer | CkptfsError) -> bool:
        """Write an extent, or record its failure. Return whether to go on."""
        with self._changed:
            if self._stopped:
                return False
            self._writing += 1
        written = False
        try:
            if not isinstance(data, CkptfsError):
                offset, _, hash = self._extents[position]
                write_at(self._fd, data, offset)
                self._reader.recent.note(hash, (self._file, offset))
                if self._progress:
                    self._progress(len(data))
                written = True
        finally:
            with self._changed:
                if isinstance(data, CkptfsError):
                    self._errors[position] = data
                self._written[position] |= written
                self._writing -= 1
                self._unsettled -= 1
                if self._stopped or not written or not self._unsettled or position in self._awaited:
                    self._announce()
                whole = not self._unsettled and self.done
        if whole and self._then:
            self._then(self)
        return True

    def _stop(self, cause: Exception) -> None:
        with self._changed:
            self._stopped = self._stopped or cause
            self._announce()

    def _announce(self) -> None:
        if self._fd >= 0 and not self._writing and (self._stopped or not self._unsettled):
            fd, self._fd = self._fd, -1
            os.close(fd)
        self._awaited.clear()
        self._changed.notify_all()


def write_at(fd: int, data: Buffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count
