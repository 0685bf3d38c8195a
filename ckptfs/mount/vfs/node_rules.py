"""Where the operations must allow for other nodes. A single node has none, so these methods do nothing.

cluster_rules.py has the rules that apply when nodes share a catalog.
"""

from collections.abc import Callable

from ckptfs.model import Inode, Version
from ckptfs.mount.vfs.rules import CACHE_SECONDS, Caller


class NodeRules:
    """The rules of a single node. A *number* is the inode number by which the kernel knows a file."""

    cache_seconds = CACHE_SECONDS
    """How long the kernel may cache a name, and the attributes of anything but a directory."""
    cleanup_seconds = 0.25
    """The least time between two clean-ups."""
    always_retains_replaced = False
    """Whether every inode that a rename replaces is kept for a moment, or only after a reader lost one."""
    may_defer_rewrite = True
    """Whether a file that is opened for writing may stay sealed until the first write."""

    def inode_for(self, number: int) -> int:
        """Return the id of the inode that the kernel knows by this number."""
        return number

    def numbered(self, inode: Inode) -> Inode:
        """Return an inode that a name leads to, with the kernel's number as its id."""
        return inode

    def note_open(self, number: int) -> None:
        """Note that a handle is being opened on this number."""

    def note_release(self, hot: int) -> None:
        """Note, inside its transaction, that a handle on this hot file was released."""

    def require_sealed(self, inode: Inode) -> None:
        """Before a file is read or destroyed, wait until a node that has closed it has made its version."""

    def require_uploaded(self, version: Version) -> None:
        """Before a version is read, wait until the node that has its only copy has uploaded it."""

    def before_destroying(self, inode: Inode) -> None:
        """Make sure that no other node changes or closes a file while this one deletes or truncates it."""

    def open_instead(self) -> None:
        """Have the kernel open a file that it meant to create, and that another node has just created."""

    def check_mkdir(self, parent: int, name: bytes) -> None:
        """Refuse a directory whose path is too long for a shared catalog."""

    def check_move(self, source: Inode, parent: int, name: bytes, replaced: Inode | None) -> None:
        """Repeat the kernel's checks of a rename, since another node may have changed the tree meanwhile."""

    def claim_for_open(
        self, caller: Caller, number: int, inode: Inode, flags: int, start_fetch: Callable[[Version], None]
    ) -> Inode:
        """Return the file that a writer is to get, which no other node is writing."""
        return inode

    def claim_for_truncate(self, number: int, inode: Inode, size: int) -> Inode:
        """Return the file that is to be truncated, which no other node is writing."""
        return inode

    def clean_up(self) -> None:
        """Forget what is known about files that are no longer open."""
