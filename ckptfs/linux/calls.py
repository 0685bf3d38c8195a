"""System calls that `os` lacks in a Python that was built against an old glibc, as conda's are."""

import ctypes
import os

_MFD_CLOEXEC, _RWF_APPEND = 1, 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.pwritev64v2.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int]
_libc.pwritev64v2.restype = ctypes.c_ssize_t


class _Vector(ctypes.Structure):
    _fields_ = (("base", ctypes.c_char_p), ("length", ctypes.c_size_t))


def memory_file(name: str) -> int:
    """Return the descriptor of a new file that exists only in memory."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def append(fd: int, data: bytes) -> int:
    """Write at the file's end in one step, however it was opened, and return how much was written."""
    return _checked(_libc.pwritev64v2(fd, ctypes.byref(_Vector(data, len(data))), 1, 0, _RWF_APPEND))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
