"""What all readers share. A reader raises only `Unreadable` on content; errors of `read` pass through."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from ckptfs_accel import DType

ReadAt = Callable[[int, int], bytes]
"""Given an offset and a length, return those bytes, or fewer at the end of the file."""

MAX_INDEX = 64 << 20
"""The most bytes read of a safetensors header, a zip directory or a pickle."""
MAX_ENTRIES = 250_000
"""The most tensors, zip members or concatenated archives in a file."""
_NO_DESCRIPTOR = -1
_MAX_READ = 3 * MAX_INDEX
_NOT_OURS = "It was not the reader that failed."


class Streamed(int):
    """Stands in for the descriptor of a file that is not on this machine. `pread` can read it.

    As a number it is no descriptor, so a system call on it fails, and never passes for a read of zeros.
    """

    read: ReadAt

    def __new__(cls, read: ReadAt) -> Self:
        made = super().__new__(cls, _NO_DESCRIPTOR)
        made.read = read
        return made


def pread(fd: int, size: int, offset: int) -> bytes:
    return fd.read(offset, size) if isinstance(fd, Streamed) else os.pread(fd, size, offset)


class Tensor(NamedTuple):
    name: str
    dtype: DType
    offset: int
    size: int
    unpacked: int = 0
    """If its bytes are zstd frames, the size of what they hold."""

    @property
    def content(self) -> int:
        return self.unpacked or self.size


class Unreadable(Exception):
    """The file is past a limit, or of a variant that we do not know. It may be perfectly good."""


class Torn(Unreadable):
    """The file breaks the rules of its own format. The message continues "the file ..."."""


@contextmanager
def contained() -> Iterator[None]:
    """Turn a reader's unforeseen failure into `Unreadable`, so that it affects only that file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unreadable) or _NOT_OURS in getattr(error, "__notes__", ()):
            raise
        raise Unreadable(f"reading it failed with {type(error).__name__}") from None


@contextmanager
def callers_errors() -> Iterator[None]:
    """Let the errors of a function that the caller supplied pass through `contained`.

    Otherwise an outage would make a torn file pass for whole.
    """
    try:
        yield
    except (MemoryError, RecursionError):
        raise
    except Exception as error:
        error.add_note(_NOT_OURS)
        raise


class Source(NamedTuple):
    """A file of known size."""

    read: ReadAt
    size: int

    @classmethod
    def of(cls, data: bytes) -> "Source":
        return cls(lambda offset, length: data[offset : offset + length], len(data))

    def take(self, offset: int, length: int) -> bytes:
        """Return exactly this range."""
        if offset < 0 or offset + length > self.size:
            raise Torn("is cut short")
        if length > MAX_INDEX:
            raise Unreadable("its index is too large")
        with callers_errors():
            data = bytes(self.read(offset, length)) if length else b""
        if len(data) != length:
            raise Torn("is cut short")
        return data

    def rationed(self) -> "Source":
        """Return a source with a budget for one pass over the file.

        Without one, all of a file's entries could point at the same large header.
        """
        left = _MAX_READ

        def read(offset: int, length: int) -> bytes:
            nonlocal left
            if (left := left - length) < 0:
                raise Unreadable("its indexes are too large")
            return self.read(offset, length)

        return Source(read, self.size)

    def head(self, length: int) -> bytes:
        return self.take(0, min(length, self.size))

    def require(self, size: int) -> None:
        if self.size < size:
            raise Torn(f"is cut short: it has {self.size} of {min(size, 1 << 64)} bytes")
