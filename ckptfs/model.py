"""The plain values that the catalog, the mount and the snapshots pass around."""

import os
import stat
from typing import NamedTuple

ROOT = 1
NAME_MAX = 255


class Entry(NamedTuple):
    """All that is kept of one name, apart from where it is."""

    mode: int
    uid: int
    gid: int
    rdev: int
    atime: int
    mtime: int
    ctime: int
    target: bytes | None = None
    version: int | None = None
    link: int = 0
    """Equal and not zero for names that are hard links to one file."""


class Inode(NamedTuple):
    id: int
    mode: int
    uid: int
    gid: int
    rdev: int
    atime: int
    mtime: int
    ctime: int
    target: bytes | None
    nlink: int
    version: int | None
    work: int | None
    work_at: float | None
    closed_at: float | None
    fsynced_size: int | None
    closing_size: int | None
    size: int
    elsewhere: int | None
    """The other node that is writing it. `work` is only ever this node's."""
    job: int | None
    """With the next two, its origin. See repository/evidence.py."""
    pid: int | None
    marks: int | None

    @property
    def is_captured_elsewhere(self) -> bool:
        """Whether another node has closed it and made a version of it, though a forked child has it open."""
        return bool(self.elsewhere and self.closed_at and self.closing_size is None)

    @property
    def is_being_written(self) -> bool:
        return bool(self.work or self.elsewhere)

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    def entry(self) -> Entry:
        link = self.id if self.nlink > 1 and not self.is_dir else 0
        return Entry(*self[1:9], self.version, link)


class Version(NamedTuple):
    id: int
    size: int
    hot: int | None
    complete: bool
    synced: bool
    stored: bool
    durable: bool
    damaged: bool
    nans: int
    sha256: bytes | None
    node: int | None
    """The node that wrote it. `hot`, `complete` and `synced` are about this node's copy."""
    elsewhere: bool
    """Its only copy is on another node, which has yet to upload it."""

    @property
    def is_lost(self) -> bool:
        return bool(self.damaged and not self.stored)


class Handle(NamedTuple):
    id: int
    inode: int
    hot: int
    writable: bool
    seen_as: int
    """The number by which the kernel knows its file. See mount/vfs/aliases.py."""


def join(parent: bytes, name: bytes) -> bytes:
    """Join paths within a volume, whose root is the empty path."""
    return parent + b"/" + name if parent and name else parent or name


def split(path: bytes) -> tuple[bytes, bytes]:
    parent, _, name = path.rpartition(b"/")
    return parent, name


def within(path: bytes, top: bytes) -> bool:
    return not top or path == top or path.startswith(top + b"/")


def lineage(path: bytes) -> list[bytes]:
    """List `path` and the directories above it, outermost first, without the root."""
    parts = path.split(b"/") if path else []
    return [b"/".join(parts[: count + 1]) for count in range(len(parts))]


def as_text(path: bytes) -> str:
    """Return a path as JSON and the Python API give it. The root is `.`."""
    return os.fsdecode(path) or "."


def is_valid_name(name: bytes) -> bool:
    return name not in (b"", b".", b"..") and len(name) <= NAME_MAX and b"/" not in name and b"\0" not in name


def show(path: bytes | str) -> str:
    """Format a path for people: one line, with no control characters."""
    text = os.fsencode(path).decode("utf-8", "backslashreplace") or "."
    return text if text.isprintable() else text.encode("unicode_escape").decode()
