"""The space that a drill restores into. It must not take what a running job needs."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.errors import UsageError
from ckptfs.linux import mounttable
from ckptfs.remote import RemoteSpec
from ckptfs.text.units import format_size
from ckptfs_lifecycle.hot_tier.room import Room
from ckptfs_lifecycle.session.store_paths import absolute

_PREFIX = "ckptfs-drill-"
_INSIDE = "restored"


def choose(given: str | None, remote: str) -> Path:
    """Choose the directory to restore into. The default is not /tmp, which is often in memory."""
    parent = absolute(given or os.environ.get("TMPDIR") or "/var/tmp")
    if mounttable.ckptfs_containing(parent):
        raise UsageError(
            f"{parent} is in a ckptfs mount, which would upload the copy. Pass another --scratch."
        )
    if RemoteSpec(remote).is_directory and parent.is_relative_to(absolute(remote)):
        raise UsageError(f"{parent} is inside the remote. Pass another --scratch.")
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UsageError(f"{parent} is not a directory that you can write to. Pass another --scratch.")
    return parent


def check_room(parent: Path, size: int) -> None:
    """Refuse if there is too little room. A mount's disk must keep its reserve and one more save."""
    usage, device = shutil.disk_usage(parent), parent.stat().st_dev
    needed, beside = size, ""
    for mount in mounttable.ckptfs_mounts():
        with suppress(OSError):
            if os.stat(mount.source).st_dev == device:
                needed = 2 * size + Room(None, 0, usage.free, usage.total).reserve
                beside = f" to leave room for saves to {mount.directory}"
    if usage.free < needed:
        raise UsageError(
            f"{parent} has {format_size(usage.free)} free, and the drill needs {format_size(needed)}"
            f"{beside}. Pass another --scratch."
        )


@contextmanager
def space(parent: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, after removing those that killed drills left."""
    for old in parent.glob(f"{_PREFIX}*/{_INSIDE}"):
        with suppress(OSError), _holding(old.parent) as fd:
            if os.fstat(fd).st_uid == os.geteuid():
                _remove(old.parent)
    top = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with _holding(top):
        try:
            (top / _INSIDE).mkdir()  # Only now, so that no other drill takes it for abandoned.
            yield top / _INSIDE
        finally:
            _remove(top)


@contextmanager
def _holding(directory: Path) -> Iterator[int]:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # A file system without locks: nothing there can be known to be abandoned.
            if os.listdir(fd):
                raise
        yield fd
    finally:
        os.close(fd)


def _remove(top: Path) -> None:
    for directory, names, _ in os.walk(top):  # A checkpoint may have read-only directories.
        for path in (Path(directory, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(top, ignore_errors=True)
