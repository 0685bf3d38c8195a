"""Asking the kernel whether a file is open for writing."""

import fcntl
import os
from pathlib import Path


def has_writer(path: Path | bytes) -> bool | None:
    """Say whether any process can still write to a file, or None if the kernel will not tell.

    It refuses a read lease while a descriptor or a shared mapping can write. The caller must ignore SIGIO,
    which a lease can raise.
    """
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    finally:
        os.close(fd)
    return False
