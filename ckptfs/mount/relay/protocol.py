"""The parts of the kernel's FUSE protocol that the relay reads, and what relay and worker add to it.

- A request's pid field carries the relay's number for it, so that the worker can tell a repeat, and find
  its origin (origins.py). A READ shows the worker no pid, so there the number of a write is the offset.
- A file handle names its hot file, and says whether it is gated. In a FLUSH or a RELEASE it says instead
  how the file was closed.
- Before it serves a gated handle, the relay sends the worker a READ: of a range, to have that range
  fetched; or of size ASK_TO_WRITE, to have the file made writable. No file data crosses the socket.
"""

import os
import re
from struct import Struct

from ckptfs.catalog.handles import HOT_SHIFT

FORGET, OPEN, READ, WRITE, RELEASE, FSYNC, FLUSH, INIT, CREATE = 2, 14, 15, 16, 18, 20, 25, 26, 35
LOOKUP, INTERRUPT, DESTROY, BATCH_FORGET, FALLOCATE, LSEEK, IOCTL = 1, 36, 38, 42, 43, 46, 39
ONLY_LOOKING = frozenset({1, 3, 17, 27, 29, 44})  # LOOKUP, GETATTR, STATFS, and listing a directory
_SETATTR, _SET_SIZE = 4, 8
_NAMING = frozenset({6, 8, 9, 10, 11, 12, 13, CREATE, 45})  # All that make, remove or move a name.

IN_HEADER = Struct("=IIQQIIII")  # length, opcode, unique, node, uid, gid, pid, padding
OUT_HEADER = Struct("=IiQ")  # length, -errno, unique
PID_OFFSET = 32
U32 = Struct("=I")
U64 = Struct("=Q")
IO_IN = Struct("=QQI20x")  # handle, offset, size
WRITE_IN = Struct("=20xI8xI")  # of a WRITE: its flags, and those of its file
IO_HEAD = Struct("=QQI")  # its start, which LSEEK shares; there the third field is whence
FALLOCATE_IN = Struct("=QQQI")  # handle, offset, length, mode
OPEN_OUT = Struct("=QIi")  # handle, flags, backing id
INIT_IN = Struct("=IIIII")  # major, minor, readahead, flags, flags2
INIT_OUT = Struct("=IIIIHHIIHHII24x")
INIT_FIELDS = (
    *("major", "minor", "readahead", "flags", "background", "congestion", "max_write"),
    *("time_granularity", "max_pages", "alignment", "flags2", "stack_depth"),
)

HANDLE_KILLPRIV, MAX_PAGES, INIT_EXT = 1 << 19, 1 << 22, 1 << 30
DIRECT_IO_ALLOW_MMAP, PASSTHROUGH = 1 << 4, 1 << 5  # in flags2
OPEN_DIRECT_IO, OPEN_NOFLUSH, OPEN_PARALLEL_WRITES, OPEN_PASSTHROUGH = 1, 1 << 5, 1 << 6, 1 << 7
BACKING_OPEN, BACKING_CLOSE = 0x4010E501, 0x4004E502
BACKING_MAP = Struct("=iIQ")

_UNLINK = 10
_LOG = re.compile(rb"\.(log|out|err|csv|jsonl)\0$|\.tfevents\.")
WRITE_CACHE = 1
MAX_IO = 1 << 20
FULL_WRITE = 251 * 4096
"""The most in one WRITE. Few writes are a multiple of it, which lanes.py counts on, and it fits in 256 pages
even behind a header. It is whole pages, since copying is much slower once source and target drift apart."""
ASK_TO_WRITE = 1
WHOLE_FILE = b"\1"


def file_handle(handle: int, gated: bool) -> int:
    return handle << 1 | gated


def handle_of(fh: int) -> int:
    return fh >> 1


def hot_of(fh: int) -> int:
    return fh >> 1 >> HOT_SHIFT


def is_gated(fh: int) -> bool:
    return bool(fh & 1)


def closing(fh: int, *, exiting: bool = False, write_failed: bool = False) -> int:
    return handle_of(fh) << 2 | exiting << 1 | write_failed


def read_closing(fh: int) -> tuple[int, bool, bool]:
    """Return the handle, whether an exit closed it, and whether a write to it failed."""
    return fh >> 2, bool(fh & 2), bool(fh & 1)


def write_out(size: int) -> bytes:
    return U32.pack(size) + bytes(4)


def writes(opcode: int, request: bytearray) -> bool:
    """Say whether a request makes its caller a writer."""
    if opcode not in (OPEN, _SETATTR):
        return opcode in _NAMING
    flags = U32.unpack_from(request, IN_HEADER.size)[0]
    return bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC if opcode == OPEN else _SET_SIZE))


def is_about_a_log(opcode: int, request: bytearray) -> bool:
    """Say whether a request that writes only creates, removes or appends to a log."""
    if opcode == OPEN:
        return bool(U32.unpack_from(request, IN_HEADER.size)[0] & os.O_APPEND)
    return opcode in (CREATE, _UNLINK) and _LOG.search(request, IN_HEADER.size) is not None


def widen_init(request: bytes, reply: bytes, *, passthrough: bool) -> tuple[bytes, int]:
    """Add to the worker's INIT reply what pyfuse3 cannot ask for. Also return the flags2 agreed on."""
    _, _, _, offered, offered2 = INIT_IN.unpack_from(request.ljust(INIT_IN.size, b"\0"))
    agreed = dict(zip(INIT_FIELDS, INIT_OUT.unpack(reply.ljust(INIT_OUT.size, b"\0")), strict=True))
    wanted2 = DIRECT_IO_ALLOW_MMAP | (PASSTHROUGH if passthrough else 0)
    agreed["flags2"] = offered2 & wanted2 if offered & INIT_EXT else 0
    agreed["flags"] = agreed["flags"] & ~HANDLE_KILLPRIV | offered & (INIT_EXT | MAX_PAGES)
    agreed["stack_depth"] = int(bool(agreed["flags2"] & PASSTHROUGH))
    agreed |= {"max_write": FULL_WRITE, "max_pages": MAX_IO // 4096, "background": 256, "congestion": 192}
    return INIT_OUT.pack(*agreed.values()), agreed["flags2"]
