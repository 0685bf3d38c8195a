"""Frees the hot files of deleted checkpoints, since whoever deletes one expects to get the space back."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.hot import HotIndex
from ckptfs.catalog.locks import Lock
from ckptfs.errors import Unreachable
from ckptfs.model import show
from ckptfs.repository.generation import State
from ckptfs.repository.records import generation_key
from ckptfs.store.disposal import collect_garbage
from ckptfs.store.hot_files import HotFiles
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.survey import surveyed

log = logging.getLogger(__name__)
_RETRY_SECONDS = 60


class DeletedFiles:
    """Evicts what is both deleted and durable, unless the next upload will need it as a base."""

    def __init__(self, hot_files: HotFiles) -> None:
        self._hot_files = hot_files
        self._catalog = hot_files.catalog
        self._index = HotIndex(hot_files.catalog)
        self._cold: set[int] = set()
        self._seen: object = None

    def evict(self) -> None:
        catalog, deleted = self._catalog, self._index.deleted_generations()
        self._cold &= deleted
        now = (deleted, self._index.change_token(), time.monotonic() // _RETRY_SECONDS)
        if now == self._seen:
            return
        keyframes, awaiting = cache(catalog.chunks.keyframe_versions), cache(self._awaiting_successor)
        for each in sorted(deleted - self._cold):
            found = catalog.versions.among(self._index.hot_versions(each))
            hot = {v.hot: v for v in found if v.hot and not self._is_in_tree(v.hot)}
            if not hot or not (generation := catalog.generations.find(each)):
                self._cold.add(each)
            elif any(version.durable for version in hot.values()) and each not in awaiting(generation.run):
                serving = keyframes() if catalog.tree.resolve(generation.run) else set()
                for number, version in hot.items():
                    if version.id not in serving:
                        catalog.versions.evict(number)
        collect_garbage(self._hot_files)
        self._seen = now

    def _is_in_tree(self, hot: int) -> bool:
        return any(self._catalog.tree.inode_of_version(v.id) for v in self._catalog.versions.on_hot_file(hot))

    def _awaiting_successor(self, run: bytes) -> range:
        """Return the ids of a run's generations that are followed by a save still being uploaded.

        Which of their keyframes that save uses is known only once it has been packed.
        """
        shown = 0
        for generation in self._catalog.generations.latest_first(run):
            shown = shown or generation.id * generation.visible
            if generation.whole and self._catalog.published.has(generation_key(generation.id)):
                return range(generation.id, shown)
        return range(shown)


@contextmanager
def classified(store: Store) -> Iterator[None]:
    """Bring the checkpoints' states up to date, and hold them so.

    If that needs a remote that cannot be reached, go on with the earlier states.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(surveyed(store))
        except Unreachable:
            stack.enter_context(store.catalog.lock(Lock.SURVEY))
        yield


def drop_never_uploaded(catalog: Catalog, size: int) -> None:
    """Forget deleted checkpoints that the remote does not have, oldest first, to free `size` bytes.

    The caller is inside `classified`.
    """
    unnamed = HotIndex(catalog).unnamed_pending()
    last_good = cache(partial(ranking.last_good, catalog))

    def being_freed() -> int:
        """Return the bytes that no generation keeps. An upload may refer to them a while longer."""
        return sum(taken for version, taken in unnamed.items() if not catalog.generations.keeps(version))

    for generation in catalog.generations.in_state(State.DELETED) if unnamed else ():
        if generation.is_kept or unnamed.keys().isdisjoint(generation.versions().values()):
            continue
        if being_freed() >= size:
            break
        if generation.id not in last_good(generation.run):
            catalog.generations.remove(generation.id)
            log.info("Dropped %s for room. It was deleted before it was uploaded.", show(generation.path))
