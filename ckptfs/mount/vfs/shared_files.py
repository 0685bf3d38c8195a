"""The rules for a file that another node has written or is writing. docs/reference/cluster.md states them."""

import errno
import logging
import os
import socket
import time
from collections.abc import Callable

from ckptfs.model import NAME_MAX, Inode, show, split
from ckptfs.mount.vfs.filler import Filler
from ckptfs.mount.vfs.names import Names
from ckptfs.mount.vfs.rules import Caller, NotReady, Refused
from ckptfs.store.store import Store

log = logging.getLogger(__name__)
APPEND_SECONDS = 5.0
_POLL_SECONDS = 0.01
_MAX_TRIES = 100


class Sharing:
    def __init__(self, store: Store, names: Names, filler: Filler) -> None:
        self._store, self._catalog = store, store.catalog
        self._names, self._filler = names, filler
        self._appending: dict[int, float] = {}

    def claim(self, inode: Inode, *, replacing: bool) -> Inode:
        """Before writing to a file. Only to replace its content may this node take it from another."""
        if not inode.elsewhere:
            return inode
        if not replacing:
            log.warning(
                "%s is being written on %s.", self._name(inode), self._catalog.nodes.host(inode.elsewhere)
            )
            raise Refused(errno.EBUSY)
        self._catalog.tree.displace_writer(inode)
        return self._names.inode(inode.id)

    def append_target(self, caller: Caller, inode: Inode) -> Inode:
        """The file itself if its content can be had soon, and else this node's own beside it."""
        if inode.work or self._is_at_hand(inode) or not (paths := self._catalog.tree.paths(inode.id)):
            self._appending.pop(caller.request, None)
            return inode
        directory, name = split(paths[0])
        parent = self._catalog.tree.resolve(directory)
        assert parent is not None
        own_name, own = self._own_log(parent.id, name)
        deadline = self._appending.setdefault(caller.request, time.monotonic() + APPEND_SECONDS)
        is_held = inode.elsewhere and inode.closing_size is None
        if not (own or is_held) and time.monotonic() < deadline:
            raise NotReady(self._step_toward(inode))
        del self._appending[caller.request]
        if own:
            return own
        log.info("Another node has %s, so this one appends to %s.", show(paths[0]), show(own_name))
        made = self._names.make(caller, parent.id, own_name, inode.mode)
        self._catalog.tree.update(made, version=self._catalog.versions.add(0, None))
        return self._names.inode(made)

    def _is_at_hand(self, inode: Inode) -> bool:
        """Whether nothing that another node does or has stands in the way of appending."""
        if inode.elsewhere:
            return False
        version = self._catalog.versions[inode.version]
        return bool(version.complete or not version.size or version.damaged)

    def _own_log(self, parent: int, name: bytes) -> tuple[bytes, Inode | None]:
        host = os.fsencode(socket.gethostname().partition(".")[0].replace("/", "-"))
        for number in range(_MAX_TRIES):
            suffix = (
                b"." + host + (b"-%d" % self._catalog.node if number else b"") + b"-" * max(0, number - 1)
            )
            own_name = name[: NAME_MAX - len(suffix)] + suffix
            found = self._catalog.tree.lookup(parent, own_name)
            if found is None or (found.is_file and not found.elsewhere and not self._is_awaited(found)):
                return own_name, found
        raise Refused(errno.EBUSY)

    def _is_awaited(self, inode: Inode) -> bool:
        return not inode.work and bool(self._catalog.versions[inode.version].elsewhere)

    def _step_toward(self, inode: Inode) -> Callable[[], None]:
        """Set the content on its way here, without waiting for it."""

        def step() -> None:
            version = None if inode.elsewhere else self._catalog.versions.find(inode.version)
            if version and version.elsewhere:
                self._catalog.versions.want(version.id)
            elif version:
                self._filler.begin(version)
            time.sleep(2 * _POLL_SECONDS)

        return step

    def _name(self, inode: Inode) -> str:
        return next(map(show, self._catalog.tree.paths(inode.id)), "An unlinked file")
