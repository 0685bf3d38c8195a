"""What a reader sees of a run that goes on: a read-only mount does, and so does the fsspec file system.

A checkpoint that was rotated away is in no listing, but a reader that has begun it can still reach its files
by name, for as long as its generation lasts. With `whole_only` any reader can, and no save in progress shows.
"""

import os
from collections.abc import Iterator
from functools import lru_cache

from ckptfs.catalog.state import ATTEMPTED
from ckptfs.model import Entry, Inode, lineage, split
from ckptfs.repository.generation import Generation
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.checkpoints.finished import for_readers, fullest, is_finished, save_of
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.layouts import Layouts, names

_CACHED_PATHS = 256
_REMEMBERED_OPENS = 100_000


class Showing:
    """The `View` of mount/vfs/read_only_names.py. Ask inside one view of the catalog."""

    def __init__(self, store: Store, *, whole_only: bool) -> None:
        self._store, self._catalog, self._whole_only = store, store.catalog, whole_only
        self._opened: dict[int, None] = {}
        self._cached_history = lru_cache(_CACHED_PATHS)(self._read_history)

    def note_open(self, version: int) -> None:
        self._opened[version] = None
        if len(self._opened) > _REMEMBERED_OPENS:
            del self._opened[next(iter(self._opened))]

    def at(self, path: bytes, inode: Inode | None) -> Inode | Entry | None:
        if inode and not self._hides(path, inode):
            return inode
        return next((g.files[name] for g, name in self._kept(path)), None)

    def listed(self, path: bytes, inode: Inode) -> Inode | Entry | None:
        if not self._hides(path, inode):
            return inode
        return next((g.files[name] for g, name in self._kept(path) if not g.has_step_name), None)

    def kept_children(self, directory: bytes) -> dict[bytes, Entry]:
        for g, top in self._kept(directory):
            return {split(name)[1]: e for name, e in g.files.items() if name and split(name)[0] == top}
        return {}

    def _histories(self, path: bytes) -> list[list[Generation]]:
        """Return the generations at `path` and at each directory above it, outermost first."""
        moment = self._catalog.get(ATTEMPTED), self._catalog.changes.newest()
        return [found for place in lineage(path) if (found := self._cached_history(place, moment))]

    def _read_history(self, path: bytes, _moment: object) -> list[Generation]:
        return for_readers(ranking.checkpoints(self._catalog.generations.at(path)))

    def _hides(self, path: bytes, inode: Inode) -> bool:
        if not self._whole_only or not path:
            return False
        if shown := next((g for history in self._histories(path) for g in history if g.visible), None):
            return not is_finished(shown)
        return self._may_start_a_save(path, inode)

    def _may_start_a_save(self, path: bytes, inode: Inode) -> bool:
        """Whether something that is in no checkpoint is named as the first files of a save are."""
        name = os.fsdecode(split(path)[1])
        if not inode.is_dir:
            return names.is_temporary(name)
        if self._catalog.generations.any_below(path):
            return False
        parsed = names.parse(names.final_name(name))
        found = Finder(self._store, Layouts(self._store.settings.layouts)).locate(path, inode)
        is_step = parsed.step is not None and names.has_step_word(name)
        return is_step or (found is not None and os.fsencode(found.path) == path)

    def _kept(self, path: bytes) -> Iterator[tuple[Generation, bytes]]:
        """Yield the generation that keeps `path`, if one does, with the name that it has there."""
        for history in self._histories(path):
            fit = [g for g in history if (is_finished(g) if self._whole_only else g.whole)]
            shown = next((g for g in history if g.visible), None)
            last = shown if shown in fit else fit[-1] if fit else None
            if not (kept := last and fullest(fit, save_of(last))) or kept.visible:
                continue
            name = path[len(kept.path) + 1 :]
            if name in kept.files and (self._whole_only or self._is_being_finished(kept, shown)):
                yield kept, name

    def _is_being_finished(self, kept: Generation, shown: Generation | None) -> bool:
        """Whether a reader has begun it, and the tree shows no other save in its place."""
        if shown and not shown.versions().items() <= kept.versions().items():
            return False
        run = self._catalog.generations.in_run(kept.run) if is_loose(kept) else [kept]
        save = (g for g in run if save_of(g) == save_of(kept))
        return any(version in self._opened for g in save for version in g.versions().values())
