"""The numbers by which the kernel knows files, in a cluster.

When another node rewrites a file, this node's handles keep the old content, in an inode without a name.
The kernel has one size and one backing file for each number, so while those handles last, the number
stays with them, and the name gets an alias: the inode's id with some high bits set.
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
    """The inode for whose name a number was handed out."""
    return number & ~_ALIAS_BITS


class Aliases:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._backoff_until: dict[int, float] = {}
        self._open = self._read_open()

    def _read_open(self) -> set[int]:
        """Only among the rules that take turns: a look could miss a handle that is not yet committed."""
        return {named_by(handle.seen_as) for handle in self._catalog.handles.all()}

    def _handles_may_have(self, number: int) -> bool:
        """Saves a query for the files that are not open, which is nearly all of a listing."""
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
        """An inode that a name leads to, with the kernel's number as its id."""
        if not (inode.is_file and self._handles_may_have(inode.id)):
            return inode
        handles = self._catalog.handles
        if not inode.elsewhere:  # Else its handles here are about to be left behind.
            for number in (handle.seen_as for handle in handles.on(inode.id)):
                if named_by(number) == inode.id and number not in self._backoff_until:
                    return inode._replace(id=number)
        numbers = (inode.id + (alias << _SHIFT) for alias in itertools.count())
        return inode._replace(id=next(number for number in numbers if not handles.seen_as(number)))

    def require_unused(self, number: int) -> None:
        """Before a number is opened on another file's content. If need be, have the kernel look again."""
        if self._catalog.handles.seen_as(number):
            self._backoff_until[number] = time.monotonic() + _BACKOFF_SECONDS
            raise Refused(errno.ESTALE)
