"""A mount that lasts for one request, to learn what the kernel allows this user."""

import os
import select
import tempfile
from pathlib import Path

from ckptfs.errors import CkptfsError
from ckptfs.mount import device
from ckptfs.mount import protocol as fuse
from ckptfs.mount.datapath import DataPath

_PROTOCOL = 7, 31
_SECONDS = 10


def try_mount(disk: Path | None, *, allow_other: bool) -> str | None:
    """Mount and unmount. Return why a store on the disk of this directory would get no passthrough."""
    device.check_fuse()
    with tempfile.TemporaryDirectory(prefix=".ckptfs-trial-", dir=disk) as name:
        store = Path(name)
        (store / "catalog.lock").touch()
        directory = Path(tempfile.mkdtemp(prefix="ckptfs-trial-")).resolve()
        try:
            # The source is no directory, so that no other command takes this for a store's mount.
            fd = device.mount(directory, store / "none", allow_other=allow_other, read_only=True)
            try:
                data = DataPath(fd, store / "hot", shared=False)
                data.negotiated(_answer_init(fd), wanted=True)
                return data.why_no_passthrough
            finally:
                os.close(fd)  # First, or the unmount could wait for an answer from us.
                device.unmount(directory, lazy=True)
        finally:
            directory.rmdir()


def _answer_init(fd: int) -> int:
    waiting = select.poll()
    waiting.register(fd, select.POLLIN)
    if not waiting.poll(_SECONDS * 1000):
        raise CkptfsError("The kernel mounts FUSE and then sends no request. Use another kernel or sandbox.")
    request = os.read(fd, 2 * fuse.MAX_IO)
    unique = fuse.IN_HEADER.unpack_from(request)[2]
    ours = b"".join(map(fuse.U32.pack, _PROTOCOL))
    body, agreed = fuse.widen_init(request[fuse.IN_HEADER.size :], ours, passthrough=True)
    os.write(fd, fuse.OUT_HEADER.pack(fuse.OUT_HEADER.size + len(body), 0, unique) + body)
    return agreed
