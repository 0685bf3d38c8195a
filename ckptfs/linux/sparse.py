"""Copy sparse files without reading or writing their holes."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_FICLONE = 0x40049409


def data_ranges(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """List the (start, stop) of each range within the first `size` bytes that is not a hole."""
    stop = 0
    while stop < size:
        try:
            start = os.lseek(fd, stop, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start >= size:
            return
        stop = min(size, os.lseek(fd, start, os.SEEK_HOLE))
        yield start, stop


def has_data(path: Path) -> bool:
    """Whether a file is more than holes."""
    with path.open("rb", buffering=0) as file:
        return any(data_ranges(file.fileno(), os.fstat(file.fileno()).st_size))


def ends_in_hole(path: Path, size: int) -> bool:
    """Whether the last of a file's `size` bytes was never written. Space that is only reserved counts."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return size > 0 and os.lseek(fd, size - 1, os.SEEK_DATA) >= size
        finally:
            os.close(fd)
    except OSError as error:
        return error.errno == errno.ENXIO


def reflink(source: int, target: int) -> bool:
    """Make `target` share the blocks of `source`, and say whether the file system could."""
    with suppress(OSError):
        fcntl.ioctl(target, _FICLONE, source)
        return True
    return False


def copy_bytes(source: int, target: int, size: int) -> None:
    """Make the empty file `target` a copy of the first `size` bytes of `source`, by reflink if possible."""
    if os.fstat(source).st_size >= size and reflink(source, target):
        os.ftruncate(target, size)
    else:
        send_bytes(source, target, size)


def send_bytes(source: int, target: int, size: int) -> None:
    """Do the same without trying a reflink."""
    if os.fstat(source).st_size < size:
        raise OSError(errno.EIO, "The file is shorter than it should be")
    os.ftruncate(target, size)
    for start, stop in data_ranges(source, size):
        os.lseek(target, start, os.SEEK_SET)
        while start < stop:
            sent = os.sendfile(target, source, start, stop - start)
            if not sent:
                raise OSError(errno.EIO, "The file shrank while it was copied")
            start += sent


def sync_path(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
