"""What a sync waits for and fails for: the whole volume, or the areas that a cluster's node wrote in."""

from functools import cached_property

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.state import CAUGHT_UP, LOSSES, SYNC_DONE
from ckptfs.catalog.upload_queue import UploadQueue
from ckptfs.model import join
from ckptfs_lifecycle.publish.areas import Areas


class Scope:
    def __init__(self, catalog: Catalog, *, own_runs: bool = False) -> None:
        self._catalog, self._is_whole = catalog, not (own_runs and catalog.shared)

    @cached_property
    def _directories(self) -> list[bytes]:
        with self._catalog.read():
            written = UploadQueue(self._catalog).directories_written()
            return [path for directory in written for path in self._catalog.tree.paths(directory)]

    @cached_property
    def _changed(self) -> list[bytes]:
        """The names that this node's jobs have changed, and that the journal still has."""
        tree = self._catalog.tree
        with self._catalog.read():
            places = [change.place() for change in UploadQueue(self._catalog).signed() if change.is_name]
            above = {parent: tree.paths(parent) for parent in {parent for parent, _ in places}}
            return [join(path, name) for parent, name in places for path in above[parent]]

    @cached_property
    def _areas(self) -> tuple[Areas, set[bytes]]:
        areas = Areas.now(self._catalog)
        return areas, set(map(areas.of, self._directories))

    def has(self, path: bytes) -> bool:
        return self._is_whole or self._areas[0].of(path) in self._areas[1]

    def is_durable(self, ticket: int) -> bool:
        """Say whether the leader has published all of it as it was at the id `ticket`."""
        if (is_done := self._catalog.get(SYNC_DONE) >= ticket) or self._is_whole:
            return is_done
        moment, caught_up = self._catalog.get(CAUGHT_UP)
        if moment < ticket:
            return False
        areas, tree = Areas(map(bytes.fromhex, caught_up)), self._catalog.tree
        changed = (path for path in self._changed if not (areas.is_between(path) and tree.resolve(path)))
        return all(caught_up[areas.of(path).hex()] for path in (*self._directories, *changed))

    def last_loss(self, since: int) -> str | None:
        """Return the message about the last file that was lost in it after the id `since`."""
        for when, message, node, directories in reversed(self._catalog.get(LOSSES)):
            if when > since and (
                node == self._catalog.node or any(self.has(bytes.fromhex(d)) for d in directories)
            ):
                return message
        return None
