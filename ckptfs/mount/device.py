"""Mounting and unmounting, through fusermount3, which serves root and other users alike."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from ckptfs import mounttable
from ckptfs.errors import CkptfsError, UsageError

_DEVICE = "/dev/fuse"


def _fusermount() -> str:
    program = shutil.which("fusermount3")
    if program is None:
        raise UsageError("fusermount3 is not installed. Install the fuse3 package.")
    return program


def check_fuse() -> None:
    if not os.path.exists(_DEVICE):
        raise UsageError(
            f"{_DEVICE} does not exist. Load the fuse module, or give the container `--device /dev/fuse`; "
            "`ckptfs import` and `ckptfs restore` work without it."
        )
    if not os.access(_DEVICE, os.R_OK | os.W_OK):
        raise UsageError(f"This user may not open {_DEVICE}. Ask an administrator to make it mode 0666.")
    _fusermount()


def mount(directory: Path, store: Path, *, allow_other: bool, read_only: bool) -> int:
    """Mount `directory` and return the descriptor on which its requests arrive."""
    source = str(store).replace("\\", "\\\\").replace(",", "\\,")
    options = [f"fsname={source}", "subtype=ckptfs", "default_permissions", "noatime"]
    options += ["allow_other"] * allow_other + ["ro"] * read_only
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
            raise UsageError(f"{directory} cannot be mounted: {' '.join(done.stderr.split())}")
        fd = socket.recv_fds(ours, 1, 1)[1][0]
    os.set_inheritable(fd, False)
    return fd


def widen_readahead(directory: Path) -> None:
    """Read ahead 1 MiB, not 128 KiB, where we are allowed to."""
    if found := mounttable.ckptfs_at(directory):
        with suppress(OSError):
            Path(f"/sys/class/bdi/{found.device}/read_ahead_kb").write_text("1024")


def unmount(directory: Path, *, lazy: bool = False) -> None:
    command = [_fusermount(), "-uz" if lazy else "-u", "--", str(directory)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode and mounttable.ckptfs_at(directory):
        cause = done.stderr.strip().rpartition(": ")[2]
        raise CkptfsError(
            f"{directory} cannot be unmounted ({cause}). Close what is open in it and try again."
        )
