"""Which file an append goes to in a cluster.

Only one node can write a file at a time, but many ranks append to one log. A node that cannot get the
file soon appends to a file of its own beside it, whose name ends with the host's.
"""

import errno
import logging
import os
import socket
import time
from collections.abc import Callable

from ckptfs.catalog.catalog import Catalog
from ckptfs.model import NAME_MAX, Inode, Version, show, split
from ckptfs.mount.vfs.names import add_inode
from ckptfs.mount.vfs.rules import Caller, NotReady, Refused

log = logging.getLogger(__name__)
_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.02
_MAX_TRIES = 100


class Appends:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._deadlines: dict[int, float] = {}
        """When each request that is waiting for a file's content gives up."""

    def target(self, caller: Caller, inode: Inode, start_fetch: Callable[[Version], None]) -> Inode:
        """Return the file itself if its content can be had soon, and else this node's own file."""
        tree = self._catalog.tree
        if inode.work or self._is_available(inode) or not (paths := tree.paths(inode.id)):
            self._deadlines.pop(caller.request, None)
            return inode
        directory, name = split(paths[0])
        parent = tree.resolve(directory)
        assert parent is not None
        own_name, own = self._own_file(parent.id, name)
        deadline = self._deadlines.setdefault(caller.request, time.monotonic() + _WAIT_SECONDS)
        is_open_elsewhere = inode.elsewhere and inode.closing_size is None
        if not (own or is_open_elsewhere) and time.monotonic() < deadline:
            raise NotReady(lambda: self._request_content(inode, start_fetch))
        del self._deadlines[caller.request]
        if own:
            return own
        log.info("Another node has %s, so this one appends to %s.", show(paths[0]), show(own_name))
        made = add_inode(tree, caller, parent, own_name, inode.mode)
        tree.update(made, version=self._catalog.versions.add(0, None))
        own = tree.inode(made)
        assert own is not None
        return own

    def _is_available(self, inode: Inode) -> bool:
        """Say whether this node can append without waiting for another node or for a download."""
        if inode.elsewhere:
            return False
        version = self._catalog.versions[inode.version]
        return bool(version.complete or not version.size or version.damaged)

    def _own_file(self, parent: int, name: bytes) -> tuple[bytes, Inode | None]:
        """Return the name of this node's file beside `name`, and its inode if it exists."""
        host = os.fsencode(socket.gethostname().partition(".")[0].replace("/", "-"))
        for number in range(_MAX_TRIES):
            suffix = (
                b"." + host + (b"-%d" % self._catalog.node if number else b"") + b"-" * max(0, number - 1)
            )
            own_name = name[: NAME_MAX - len(suffix)] + suffix
            found = self._catalog.tree.lookup(parent, own_name)
            if found is None or (found.is_file and not found.elsewhere and not self._awaits_upload(found)):
                return own_name, found
        raise Refused(errno.EBUSY)

    def _awaits_upload(self, inode: Inode) -> bool:
        return not inode.work and bool(self._catalog.versions[inode.version].elsewhere)

    def _request_content(self, inode: Inode, start_fetch: Callable[[Version], None]) -> None:
        """Have the file's content uploaded or fetched, and pause briefly without waiting for the end."""
        version = None if inode.elsewhere else self._catalog.versions.find(inode.version)
        if version and version.elsewhere:
            self._catalog.versions.want(version.id)
        elif version:
            start_fetch(version)
        time.sleep(_POLL_SECONDS)
