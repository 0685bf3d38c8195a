"""Fill a file from the remote in the background, with the ranges that somebody waits for first."""

import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.read.spans import GROUP_BYTES, groups
from ckptfs.errors import Cancelled, CkptfsError
from ckptfs.remote.base import Buffer
from ckptfs.repository.chunks import Extent, overlapping

NOW, SOON, LATER, STARTED = range(1, 5)
MIN_GROUP_BYTES = 4 << 20


class Download:
    """Writes each extent into `fd`, a file of the right size that reads as zeros.

    `progress` is told of each step in bytes, from any thread. The steps add up to the file's size.
    Unless `local` is false, what another local file holds is copied from there.
    """

    def __init__(
        self,
        reader: ChunkReader,
        extents: Sequence[Extent],
        fd: int,
        progress: Callable[[int], None] | None = None,
        *,
        local: bool = True,
    ) -> None:
        self._reader, self._extents, self._progress = reader, extents, progress
        self._local = local
        total = sum(extent.size for extent in extents)
        self._groups = groups(extents, min(GROUP_BYTES, max(MIN_GROUP_BYTES, total // reader.streams)))
        self._priority = [LATER] * len(self._groups)
        self._written = bytearray(len(extents))
        self._unsettled = len(extents)
        self._errors: dict[int, CkptfsError] = {}  # by position: these extents failed
        self._stopped: Exception | None = None  # why no more will be written
        self._writing = 0
        self._changed = threading.Condition()
        if progress:
            progress(max(0, os.fstat(fd).st_size - total))
        self._file = Path(os.readlink(f"/proc/self/fd/{fd}"))
        self._fd = os.dup(fd) if extents else -1
        for group in range(len(self._groups)):
            reader.schedule(LATER, partial(self._run, group), self.cancel)

    @property
    def done(self) -> bool:
        """Whether every extent is written."""
        return 0 not in self._written

    @property
    def failed(self) -> bool:
        """Whether some extent will never be written. Others may still be on their way."""
        return bool(self._errors or self._stopped) and not self.done

    def wait(self, offset: int = 0, size: int | None = None) -> None:
        """Block until a range is written. Raise the cause as soon as a part of it has failed."""
        wanted = overlapping(self._extents, offset, 1 << 63 if size is None else size)
        if self._written.find(0, wanted.start, wanted.stop) < 0:
            return
        self._prioritize(wanted)
        with self._changed:
            while self._written.find(0, wanted.start, wanted.stop) >= 0:
                for position, error in self._errors.items():
                    if position in wanted:
                        raise error
                if self._stopped:
                    raise self._stopped
                self._changed.wait()

    def cancel(self) -> None:
        """Stop the download, and return once no further write can happen."""
        self._stop(Cancelled("The download was cancelled."))
        with self._changed:
            self._changed.wait_for(lambda: not self._writing)

    def _prioritize(self, wanted: range) -> None:
        """Move a range to the front of the queue, then what follows it.

        A long range does not delay a short one.
        """
        first, last = (
            bisect_right(self._groups, position, key=lambda run: run.stop)
            for position in (wanted[0], wanted[-1])
        )
        for group in range(first, min(len(self._groups), last + self._reader.streams)):
            priority = NOW if group <= last <= first + 1 else SOON
            with self._changed:
                if not priority < self._priority[group] < STARTED:
                    continue
                self._priority[group] = priority
            self._reader.schedule(priority, partial(self._run, group), self.cancel)

    def _run(self, group: int) -> None:
        with self._changed:
            if self._stopped or self._priority[group] == STARTED:
                return
            self._priority[group] = STARTED
        try:
            for position, data in self._reader.fetch_extents(
                self._extents, self._groups[group], local=self._local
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
                self._written[position] = written
                self._writing -= 1
                self._unsettled -= 1
                self._announce()
        return True

    def _stop(self, cause: Exception) -> None:
        with self._changed:
            self._stopped = self._stopped or cause
            self._announce()

    def _announce(self) -> None:
        if self._fd >= 0 and not self._writing and (self._stopped or not self._unsettled):
            fd, self._fd = self._fd, -1
            os.close(fd)
        self._changed.notify_all()


def write_at(fd: int, data: Buffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count
