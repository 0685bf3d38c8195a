"""Make glibc's allocator suit a process that passes buffers of megabytes between threads.

By default each thread has an arena that keeps its own high-water mark, so thirty threads hold several times
what is in use; and a large buffer goes back to the kernel when freed, to be faulted in again page by page.
"""

import ctypes
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


@cache
def share_buffers() -> None:
    """Make all threads of the process share one heap, which keeps freed buffers for reuse."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_ARENA_MAX, 1)
        _libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_TRIM_THRESHOLD, 128 << 20)


def release_buffers() -> None:
    """Return free memory to the kernel, once the work is over."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
