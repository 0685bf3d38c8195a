"""Mounting and unmounting: root asks the kernel itself, and other users go through fusermount3.

Root does not use fusermount3, since AppArmor may confine that program to a few places whoever runs it.
"""

import ctypes
import os
import shlex
import shutil
import socket
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.linux import mounttable

_DEVICE = "/dev/fuse"
_CAP_SYS_ADMIN = 21
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOATIME = 1, 2, 4, 1024
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_DENIED = "Permission denied"
"""What AppArmor answers. A missing capability is "Operation not permitted"."""
_WITHOUT = "`ckptfs run DIR --no-fuse -- CMD`, `import` and `restore` work without it."
_IF_CONFINED = (
    "AppArmor may confine fusermount3, as it does from Ubuntu 25.04. Use a directory below /mnt, /media, "
    "/tmp or your home, allow this one in /etc/apparmor.d/local/fusermount3, or run ckptfs as root."
)
_IF_CONTAINED = (
    "AppArmor may forbid it, as Docker's default profile does. "
    "Give the container `--security-opt apparmor=unconfined`."
)
_IF_UNPRIVILEGED = (
    "A container needs CAP_SYS_ADMIN; a user needs a setuid fusermount3, the right to write to the "
    "directory, and `user_allow_other` in /etc/fuse.conf for --allow-other."
)


def _is_privileged() -> bool:
    """Say whether this is root with the right to mount, which root in a container often lacks."""
    capabilities = Path("/proc/self/status").read_bytes().partition(b"\nCapEff:")[2].split()[0]
    return os.geteuid() == 0 and bool(int(capabilities, 16) >> _CAP_SYS_ADMIN & 1)


def _fusermount() -> str:
    program = shutil.which("fusermount3")
    if program is None:
        raise UsageError(f"fusermount3 is not installed. Install the fuse3 package. {_WITHOUT}")
    return program


def _call(function: str, *arguments: object) -> str | None:
    """Call the C library, and return the cause if that fails."""
    failed = ctypes.CDLL(None, use_errno=True)[function](*arguments)
    return os.strerror(ctypes.get_errno()) if failed else None


def check_fuse() -> None:
    if not os.path.exists(_DEVICE):
        raise UsageError(
            f"{_DEVICE} does not exist. Load the fuse module, or give the container `--device /dev/fuse`. "
            + _WITHOUT
        )
    if not os.access(_DEVICE, os.R_OK | os.W_OK):
        raise UsageError(
            f"This user may not open {_DEVICE}. Ask an administrator to make it mode 0666. {_WITHOUT}"
        )
    if not _is_privileged():
        _fusermount()


def mount(directory: Path, store: Path, *, allow_other: bool, read_only: bool) -> int:
    """Mount `directory` and return the descriptor on which its requests arrive."""
    options = ["default_permissions"] + ["allow_other"] * allow_other
    return (_mount_as_root if _is_privileged() else _mount_as_user)(directory, store, options, read_only)


def _mount_as_root(directory: Path, store: Path, options: list[str], read_only: bool) -> int:
    try:
        fd = os.open(_DEVICE, os.O_RDWR)
    except OSError as error:
        raise UsageError(
            f"{_DEVICE} cannot be opened: {error.strerror}. "
            f"Load the fuse module, or give the container `--device /dev/fuse`. {_WITHOUT}"
        ) from None
    data = [f"fd={fd}", f"rootmode={stat.S_IFDIR:o}", f"user_id={os.getuid()}", f"group_id={os.getgid()}"]
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOATIME | _MS_RDONLY * read_only)
    names = bytes(store), bytes(directory), mounttable.FS_TYPE.encode()
    if cause := _call("mount", *names, flags, ",".join(data + options).encode()):
        os.close(fd)
        advice = _IF_CONTAINED if cause == _DENIED else "Check the directory, and that this sandbox has FUSE."
        raise UsageError(f"{directory} cannot be mounted: {cause}. {advice}")
    return fd


def _mount_as_user(directory: Path, store: Path, options: list[str], read_only: bool) -> int:
    source = str(store).replace("\\", "\\\\").replace(",", "\\,")
    options = [f"fsname={source}", "subtype=ckptfs", "noatime", *options] + ["ro"] * read_only
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            done = subprocess.run(
                [_fusermount(), "-o", ",".join(options), "--", directory],
                env=os.environ | {"_FUSE_COMMFD": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                capture_output=True,
                text=True,
                errors="replace",
            )
        if done.returncode:
            cause = " ".join(done.stderr.split()).rstrip(".")
            advice = _IF_CONFINED if cause.endswith(_DENIED) else _IF_UNPRIVILEGED
            raise UsageError(f"{directory} cannot be mounted: {cause}. {advice}")
        fd = socket.recv_fds(ours, 1, 1)[1][0]
    os.set_inheritable(fd, False)
    return fd


def widen_readahead(directory: Path) -> None:
    """Raise the readahead from 128 KiB to 1 MiB, if this user may."""
    if found := mounttable.ckptfs_at(directory):
        with suppress(OSError):
            Path(f"/sys/class/bdi/{found.device}/read_ahead_kb").write_text("1024")


def unmount(directory: Path, *, lazy: bool = False) -> None:
    """Unmount the ckptfs on `directory`. If it is already gone, leave any mount that was below it."""
    if not mounttable.ckptfs_at(directory):
        return
    if privileged := _is_privileged():
        cause = _call("umount2", bytes(directory), _UMOUNT_NOFOLLOW | _MNT_DETACH * lazy)
    else:
        command = [_fusermount(), "-uz" if lazy else "-u", "--", str(directory)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        cause = done.stderr.strip().rpartition(": ")[2] if done.returncode else None
    if cause is not None and mounttable.ckptfs_at(directory):
        advice = "Close what is open in it and try again."
        if cause == _DENIED:
            advice = _IF_CONTAINED if privileged else _IF_CONFINED
        raise CkptfsError(f"{directory} cannot be unmounted ({cause}). {advice}")


def check_empty(directory: Path) -> None:
    """Refuse a mount point that has something in it."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(
            f"{directory} is not an empty directory, and a mount would hide what is in it. "
            "Choose an empty one, and copy files in with `ckptfs import`, or use `ckptfs run --no-fuse`."
        )


def make_directory(directory: Path) -> None:
    """Make a mount point. Below /mnt, only root can."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"{directory} cannot be made: {error.strerror}. "
            f"Choose another, or run `sudo install -d -o $USER {shlex.quote(str(directory))}`."
        ) from None
