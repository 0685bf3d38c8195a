"""The kernel's list of mounts, read without touching any of them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

FS_TYPE = "fuse.ckptfs"


class Mount(NamedTuple):
    directory: Path
    type: str
    source: str
    """For a ckptfs mount, its store."""
    device: str


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def mounts() -> list[Mount]:
    found = []
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        left, right = (half.split(b" ") for half in line.split(b" - ", 1))
        found.append(
            Mount(Path(_unescape(left[4])), _unescape(right[0]), _unescape(right[1]), left[2].decode())
        )
    return found


def containing(path: Path) -> Mount | None:
    """Return the mount that an absolute, resolved path lies on."""
    above = [mount for mount in reversed(mounts()) if path.is_relative_to(mount.directory)]
    return max(above, key=lambda mount: len(mount.directory.parts), default=None)


def ckptfs_mounts() -> list[Mount]:
    return [mount for mount in mounts() if mount.type == FS_TYPE]


def ckptfs_containing(path: Path) -> Mount | None:
    """Return the mount that an absolute, resolved path lies on, if that is one of ckptfs."""
    mount = containing(path)
    return mount if mount and mount.type == FS_TYPE else None


def ckptfs_at(directory: Path) -> Mount | None:
    mount = ckptfs_containing(directory)
    return mount if mount and mount.directory == directory else None
