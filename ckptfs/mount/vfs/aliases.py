"""The inode numbers by which the kernel knows files, in a cluster.

When another node rewrites a file, this node's handles keep the old content, in an inode without a name. The
kernel has one size and one backing file for each number, so while those handles last, the number stays with
them, and the name gets an alias: the inode's id with some high bits set.
"""

import errno
import itertools
import time

from ckptfs.catalog.catalog import Catalog
from ckptfs.model import Inode
from ckptfs.mount.vfs.rules import Refused

_BACKOFF_SECONDS = 2.0
_SHIFT = 48
_ALIAS_BITS = 0xFFF << _SHIFT


def named_by(number: int) -> int:
    """Return the id of the inode whose name the kernel looked up to get this number."""
    return number & ~_ALIAS_BITS


class Aliases:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._backoff_until: dict[int, float] = {}
        self._open = self._read_open()

    def _read_open(self) -> set[int]:
        """Return the inodes that have handles. A read-only operation must not call this.

        It could overtake an open, and miss a handle that is not yet committed.
        """
        return {named_by(handle.seen_as) for handle in self._catalog.handles.all()}

    def _handles_may_have(self, number: int) -> bool:
        """Say whether a file may be open. This saves a query for nearly every file of a listing."""
        return named_by(number) in self._open

    def note_open(self, number: int) -> None:
        self._open.add(named_by(number))

    def clean_up(self) -> None:
        self._open = self._read_open()
        self._backoff_until = {
            number: end for number, end in self._backoff_until.items() if end > time.monotonic()
        }

    def inode_for(self, number: int) -> int:
        handles = self._catalog.handles.seen_as(number) if self._handles_may_have(number) else []
        return handles[0].inode if handles else named_by(number)

    def numbered(self, inode: Inode) -> Inode:
        """Return an inode that a name leads to, with the kernel's number as its id."""
        if not (inode.is_file and self._handles_may_have(inode.id)):
            return inode
        handles = self._catalog.handles
        if not inode.elsewhere:  # Otherwise this node's handles are about to move to the old content.
            for number in (handle.seen_as for handle in handles.on(inode.id)):
                if named_by(number) == inode.id and number not in self._backoff_until:
                    return inode._replace(id=number)
        numbers = (inode.id + (alias << _SHIFT) for alias in itertools.count())
        return inode._replace(id=next(number for number in numbers if not handles.seen_as(number)))

    def require_unused(self, number: int) -> None:
        """Have the kernel look the name up again if `number` is open, and so cannot mean another file."""
        if self._catalog.handles.seen_as(number):
            self._backoff_until[number] = time.monotonic() + _BACKOFF_SECONDS
            raise Refused(errno.ESTALE)
