"""Keeping a checkpoint just before something in it is destroyed.

A job can finish a save and delete it before anybody has looked, so this runs inside the destroying
call. Its one rule: a sealed file in a checkpoint may go only once it belongs to a generation. If it
does not, the checkpoint is frozen as it stands, to be judged later. So each save is frozen once,
by the first blow to it. Temporary files are left out: they belong to the save that strikes the blow.
"""

import os
import stat
import time
from functools import partial

from ckptfs import sealing
from ckptfs.awaiting import await_closing
from ckptfs.catalog.generations import Facts, Generation, State
from ckptfs.model import Entry, Inode, split, within
from ckptfs.mount.rules import NotReady
from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.layouts.contents import is_done_marker
from ckptfs_lifecycle.layouts.names import is_temporary

LOST_LINK = "link"
"""The layout of a generation that is only a removed `last` link: it is replaced in two steps."""


def follows_newest(name: bytes) -> bool:
    """Whether a pointer or file of this name is meant to be the run's newest checkpoint."""
    return name.lower().startswith((b"last", b"latest"))


def freeze_before_losing(store: Store, layouts: Layouts, inode: Inode, path: bytes | None) -> None:
    """Raises NotReady while another node has closed a file of that checkpoint and made no version of it."""
    catalog = store.catalog
    if path and stat.S_ISLNK(inode.mode) and follows_newest(split(path)[1]):
        _remember_link(store, path, inode)
    if not inode.is_dir and (inode.version is None or catalog.generations.keeps(inode.version)):
        return
    finder = Finder(store, layouts)
    for each in [path] if path else catalog.tree.paths(inode.id):
        found = finder.locate(each, inode)
        if found is None or found.staging or _is_temporary(each, inode.is_dir):
            continue
        _capture_closed(store, os.fsencode(found.path), but=inode.id)
        sighting = finder.sight(found)
        seen = sighting.files.items()
        sighting.files = {name: entry for name, entry in seen if not _is_temporary(name, not entry.version)}
        if not all(map(catalog.generations.keeps, sighting.versions().values())):
            root, facts = os.fsencode(found.path), sighting.facts()
            files = sighting.files | _rest_of_save(store, inode, root, sighting.versions())
            catalog.generations.save(
                Generation(catalog.tick(), root, files, State.FROZEN, time.time(), facts)
            )


def _rest_of_save(store: Store, inode: Inode, root: bytes, now: dict[bytes, int]) -> dict[bytes, Entry]:
    """If this file was sealed only after its save was kept: the files of that save that have gone since.

    What stands in their place is the next save's, which must not count as kept before it is finished.
    """
    catalog = store.catalog
    struck = [name for name, version in now.items() if version == inode.version]
    version = catalog.versions.find(inode.version)
    if not (version and version.hot and len(catalog.versions.on_hot_file(version.hot)) > 1):
        return {}
    for kept in (g for g in reversed(catalog.generations.at(root)) if g.state is not State.PARTIAL):
        same = {name for name, was in kept.versions().items() if is_resealed(store, now.get(name), was)}
        if same.intersection(struck):
            return {name: entry for name, entry in kept.files.items() if name not in same}
    return {}


def is_resealed(store: Store, now: int | None, was: int) -> bool:
    """Whether `was` is a file as it was captured when it was closed, and `now` the same as it was sealed."""
    versions = store.catalog.versions
    if now is None or now <= was or not versions.share_a_file(now, was):
        return False
    return versions[now].size == versions[was].size


def _capture_closed(store: Store, checkpoint: bytes, *, but: int) -> None:
    """Else the save would be frozen with a file of the one before, and the next mix would pass for whole."""
    tree = store.catalog.tree
    for other in (found for found in tree.at_work(anywhere=True) if found.closed_at and found.id != but):
        for path in (path for path in tree.paths(other.id) if within(path, checkpoint)):
            if other.elsewhere and other.closing_size is not None:
                raise NotReady(partial(await_closing, store, other))
            sealing.capture_if_closed(store, other.id, even_empty=is_done_marker(os.fsdecode(split(path)[1])))


def _is_temporary(path: bytes, is_dir: bool) -> bool:
    return not is_dir and is_temporary(os.fsdecode(path))


def _remember_link(store: Store, path: bytes, inode: Inode) -> None:
    generations = store.catalog.generations
    for earlier in generations.at(path):
        if earlier.facts.layout == LOST_LINK:
            generations.remove(earlier.id)
    files = {b"": inode.entry()}
    generations.save(
        Generation(store.catalog.tick(), path, files, State.DELETED, time.time(), Facts(LOST_LINK))
    )
