"""Keeping a checkpoint just before something in it is destroyed.

A job can finish a save and delete it before anybody has looked, so this runs inside the destroying
call. Its one rule: a sealed file in a checkpoint may go only once it belongs to a generation. If it
does not, the checkpoint is frozen as it stands, to be judged later. So each save is frozen once,
by the first blow to it. Temporary files are left out: they belong to the save that strikes the blow.

Freezing costs as much as the checkpoint has files, so the steps by which a save puts each of its own
files in place must not count as blows. drafts.py knows them.
"""

import os
import stat
import time
from functools import partial

from ckptfs.catalog.state import GUARD_LOOKS
from ckptfs.model import Entry, Inode, split, within
from ckptfs.mount.vfs.rules import NotReady
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.store import seal
from ckptfs.store.peer_wait import await_closing
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drafts
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.layouts import Found, Layouts
from ckptfs_lifecycle.layouts.contents import is_done_marker
from ckptfs_lifecycle.layouts.names import is_temporary
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

LOST_LINK = "link"
"""The layout of a generation that is only a removed `last` link: it is replaced in two steps."""
_MAX_LOOKS = 64


def freeze_before_losing(
    store: Store, layouts: Layouts, inode: Inode, path: bytes | None, to: bytes | None = None
) -> None:
    """`inode` is about to be overwritten, or to lose the name `path`, perhaps for the name `to`.

    Raises NotReady while another node has closed a file of that checkpoint and made no version of it.
    """
    catalog = store.catalog
    if path and stat.S_ISLNK(inode.mode) and follows_newest(split(path)[1]):
        _remember_link(store, path, inode)
    if not inode.is_dir and inode.version is None:
        return
    finder = Finder(store, layouts)
    for each in [path] if path else catalog.tree.paths(inode.id):
        if inode.version and any(
            _ends_with(each, name) for name in catalog.generations.kept_as(inode.version)
        ):
            continue  # The usual case, which needs no search for the checkpoint.
        found = finder.locate(each, inode)
        if found is None or found.staging or _is_temporary(each, inode.is_dir):
            continue
        root = os.fsencode(found.path)
        if each == root or _may_lose_save(store, root, each, inode, to):
            _freeze(store, finder, found, inode)


def _may_lose_save(store: Store, root: bytes, path: bytes, inode: Inode, to: bytes | None) -> bool:
    """Whether a blow inside the checkpoint `root` calls for a look at all of it."""
    name = path[len(root) + 1 :]
    if to and within(to, root) and drafts.is_draft_of(name, to[len(root) + 1 :]):
        return False
    if not inode.is_dir and not inode.size and drafts.is_placeholder(name):
        return False
    struck = {each: file for each, file in store.catalog.tree.walk(inode, name) if file.is_file}
    if not struck:
        return not drafts.is_scratch_directory(name) and _has_news(store, root, inode)
    return not all(
        file.version and _is_kept(store, each, file.version) and not (inode.is_dir and file.is_being_written)
        for each, file in struck.items()
        if not _is_temporary(each, False)
    )


def _has_news(store: Store, root: bytes, empty: Inode) -> bool:
    """Whether a checkpoint may have gained a file since it lost an empty directory, or a file of this one."""
    catalog, key = store.catalog, root.hex()
    looks: dict[str, int] = catalog.get(GUARD_LOOKS)
    last = looks.pop(key, None)
    catalog.set(GUARD_LOOKS, dict([*looks.items(), (key, catalog.last_id())][-_MAX_LOOKS:]))
    if last is None:
        return True
    emptied_at = empty.mtime if empty.mtime == empty.ctime != empty.atime else 0
    news = catalog.tree.paths_of_versions(catalog.tree.versions_after(last, emptied_at))
    return any(within(path, root) for paths in news.values() for path in paths)


def _is_kept(store: Store, name: bytes, version: int) -> bool:
    """A generation that has a file only as a draft is of the save before that file's."""
    return any(not drafts.is_draft_of(was, name) for was in store.catalog.generations.kept_as(version))


def _ends_with(path: bytes, name: bytes) -> bool:
    return not name or path.endswith(b"/" + name)


def _freeze(store: Store, finder: Finder, found: Found, struck: Inode) -> None:
    catalog, root = store.catalog, os.fsencode(found.path)
    _capture_closed(store, root, but=struck.id)
    sighting = finder.sight(found)
    seen = sighting.files.items()
    sighting.files = {name: entry for name, entry in seen if not _is_temporary(name, not entry.version)}
    if not all(_is_kept(store, name, version) for name, version in sighting.versions().items()):
        files = sighting.files | _rest_of_save(store, struck, root, sighting.versions())
        catalog.generations.save(
            Generation(catalog.tick(), root, files, State.FROZEN, time.time(), sighting.facts())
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
    top = tree.resolve(checkpoint)
    assert top is not None
    files = tree.walk(top, checkpoint)
    closed = [(path, file) for path, file in files if file.closed_at and file.is_being_written]
    for path, other in sorted(closed, key=lambda pair: pair[1].closed_at or 0):
        if other.id == but:
            continue
        if other.elsewhere and other.closing_size is not None:
            raise NotReady(partial(await_closing, store, other))
        seal.capture_if_closed(
            store.hot_files, other.id, even_empty=is_done_marker(os.fsdecode(split(path)[1]))
        )


def _is_temporary(path: bytes, is_dir: bool) -> bool:
    return not is_dir and is_temporary(os.fsdecode(path))


def _remember_link(store: Store, path: bytes, inode: Inode) -> None:
    generations = store.catalog.generations
    for earlier in generations.at(path):
        if earlier.facts.layout == LOST_LINK:
            generations.remove(earlier.id)
    files = {b"": inode.entry()}
    generations.save(
        Generation(store.catalog.tick(), path, files, State.DELETED, time.time(), CheckpointInfo(LOST_LINK))
    )
