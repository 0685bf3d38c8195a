"""A trial mount that lasts for one request, to learn what the kernel allows this user."""

import os
import select
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.errors import CkptfsError
from ckptfs.linux import mounttable
from ckptfs.mount.relay import device
from ckptfs.mount.relay import protocol as fuse
from ckptfs.mount.relay.datapath import DataPath, NoPassthrough

_PROTOCOL = 7, 31
_SECONDS = 10


def try_mount(disk: Path | None, place: Path | None, *, allow_other: bool) -> NoPassthrough | None:
    """Mount and unmount. Return why a store on the disk of the directory `disk` would get no passthrough.

    AppArmor decides by the mount point's path, so the trial is on `place` itself, if that is given.
    """
    device.check_fuse()
    with (
        tempfile.TemporaryDirectory(prefix=".ckptfs-trial-", dir=disk) as name,
        _mount_point(place) as directory,
    ):
        store = Path(name)
        (store / "catalog.lock").touch()
        source = store / "none"  # No such directory, so no other command takes this for a store's mount.
        fd = device.mount(directory, source, allow_other=allow_other, read_only=True)
        try:
            data = DataPath(fd, store / "hot", shared=False)
            data.negotiated(_answer_init(fd), wanted=True)
            return data.why_no_passthrough
        finally:
            os.close(fd)  # First, or the unmount could wait for an answer from us.
            if (there := mounttable.ckptfs_at(directory)) and there.source == str(source):
                device.unmount(directory, lazy=True)


@contextmanager
def _mount_point(place: Path | None) -> Iterator[Path]:
    """Yield an empty directory, and afterwards remove whatever had to be made for it."""
    place = place or Path(tempfile.gettempdir(), f"ckptfs-trial-{uuid.uuid4().hex}").resolve()
    device.check_empty(place)
    missing = [each for each in (place, *place.parents) if not each.exists()]
    try:
        device.make_directory(place)
        yield place
    finally:
        for each in missing:
            with suppress(OSError):
                each.rmdir()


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
