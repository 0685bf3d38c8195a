"""Keep a checkpoint just before something in it is destroyed.

A job can finish a save and delete it before anybody has looked, so this runs inside the destroying call. A
sealed file in a checkpoint may go only once it belongs to a generation. If it does not, the checkpoint is
frozen as it stands, to be judged later. Temporary files are left out, since they belong to the next save.

Freezing costs as much as the checkpoint has files, so it is done about once a save. In particular, the steps
by which a save puts each of its own files in place do not count as destroying. drafts.py knows them.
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
from ckptfs_lifecycle.checkpoints import drafts, run_moves
from ckptfs_lifecycle.checkpoints.finding import Finder
from ckptfs_lifecycle.layouts import Found, Layouts, contents
from ckptfs_lifecycle.layouts.names import is_temporary
from ckptfs_lifecycle.layouts.pointer_files import follows_newest

LOST_POINTER = "link"
"""The layout of a generation that is no checkpoint, but a `last` link or a small file that was replaced."""
MAX_COMPANION = 4096
_MAX_LOOKS = 64


def freeze_before_losing(
    store: Store,
    layouts: Layouts,
    inode: Inode,
    path: bytes | None,
    to: bytes | None = None,
    *,
    thorough: bool = False,
) -> None:
    """Record the checkpoint around `inode` as a generation, unless one already keeps this file.

    Call it before the file is overwritten, or loses the name `path`, perhaps by a rename `to` another.
    With `thorough`, look at the checkpoint even if the file is kept, in case its save has grown.
    Raises NotReady while another node has closed a file of that checkpoint and made no version of it.
    """
    catalog = store.catalog
    if path and stat.S_ISLNK(inode.mode) and follows_newest(split(path)[1]):
        _remember_link(store, path, inode)
    if path and inode.is_dir:
        run_moves.note(catalog, path, to)
    elif inode.version is None:
        return
    finder = Finder(store, layouts)
    for each in [path] if path else catalog.tree.paths(inode.id):
        kept_as = catalog.generations.kept_as(inode.version) if inode.version else ()
        name = next((name for name in kept_as if _ends_with(each, name)), None)
        if name is not None and not (thorough or _is_first_tensors_lost(store, each, name, inode)):
            continue  # The usual case, which needs no search for the checkpoint.
        found = finder.locate(each, inode)
        if found is None and not to:
            _remember_companion(store, each, inode)
        if found is None or found.staging or _is_temporary(each, inode.is_dir):
            continue
        root = os.fsencode(found.path)
        if name is not None:
            _freeze(store, finder, found, inode, only_for_more=True)
        elif each == root or _may_lose_save(store, root, each, inode, to):
            _freeze(store, finder, found, inode)


def _is_first_tensors_lost(store: Store, path: bytes, name: bytes, inode: Inode) -> bool:
    """Whether the loss of these tensors begins another save in their directory.

    It does if they were written since the last save began. The generation that keeps them may be from the
    middle of that save, so the rest must be looked at now. It also does if the directory has been seen whole
    since then, as after healing or an edit. Otherwise a later file would pass for the start of a save, and
    from then on each save would be kept halfway through the next.
    """
    if not (name and inode.version and contents.holds_tensors(os.fsdecode(name), inode.size)):
        return False
    began = store.catalog.get(GUARD_LOOKS).get(path[: -len(name)].hex(), 0)
    return inode.version > began or store.catalog.generations.is_whole_since(inode.version, began)


def _note_look(store: Store, key: bytes, number: int) -> int | None:
    """Record `number`, an id of the catalog, as when a checkpoint was examined. Return the last one."""
    looks = dict(store.catalog.get(GUARD_LOOKS))
    last = looks.pop(key.hex(), None)
    store.catalog.set(GUARD_LOOKS, dict([*looks.items(), (key.hex(), number)][-_MAX_LOOKS:]))
    return last


def _may_lose_save(store: Store, root: bytes, path: bytes, inode: Inode, to: bytes | None) -> bool:
    """Whether changing `path` in the checkpoint `root` could destroy a save that is not yet kept."""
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
    catalog, last = store.catalog, _note_look(store, root, store.catalog.last_id())
    if last is None:
        return True
    emptied_at = empty.mtime if empty.mtime == empty.ctime != empty.atime else 0
    news = catalog.tree.paths_of_versions(catalog.tree.versions_after(last, emptied_at))
    return any(within(path, root) for paths in news.values() for path in paths)


def _is_kept(store: Store, name: bytes, version: int) -> bool:
    """Whether a generation keeps this version under its final name.

    One that has it only as a draft is of the save before.
    """
    return any(not drafts.is_draft_of(was, name) for was in store.catalog.generations.kept_as(version))


def _ends_with(path: bytes, name: bytes) -> bool:
    return not name or path.endswith(b"/" + name)


def _freeze(
    store: Store, finder: Finder, found: Found, struck: Inode, *, only_for_more: bool = False
) -> None:
    """Record the checkpoint as it stands, if it has files that no generation keeps.

    `struck` is the file that is about to go. With `only_for_more`, that file is already kept.
    """
    catalog, root = store.catalog, os.fsencode(found.path)
    catalog.require_alone()
    _capture_closed(store, root, but=struck.id)
    sighting = finder.sight(found)
    scaffolding = drafts.drafts_among(sighting.versions())
    sighting.files = {name: entry for name, entry in sighting.files.items() if name not in scaffolding}
    sighting.writing = {name for name in sighting.writing if not contents.is_extra(os.fsdecode(name))}
    now = sighting.versions()
    unkept = {name: version for name, version in now.items() if not _is_kept(store, name, version)}
    kept = _kept_before_sealing(store, struck, root, now) if unkept else None
    rest = _gone_since(store, kept, now) if kept else {}
    sighting.files |= rest
    names, looked = (os.fsdecode(name) for name in now if name and now[name] == struck.version), None
    if not rest and any(contents.holds_tensors(name, struck.size) for name in names):
        looked = _note_look(store, root + b"/", catalog.tick())
    if unkept and (not only_for_more or _has_more(store, struck, unkept, is_first_loss=looked is not None)):
        number = catalog.tick()
        seen = kept.order[0] if kept and rest else number  # It keeps its place before the next save's stages.
        catalog.generations.save(sighting.generation(number, State.FROZEN, seen))


def _has_more(store: Store, struck: Inode, unkept: dict[bytes, int], *, is_first_loss: bool) -> bool:
    """Whether a save has files besides those of the generation that keeps the file that is about to go.

    Files that were written again belong to the next save, except for tensors before that is known to begin.
    """
    keeper = store.catalog.generations.having([struck.version or 0])[-1]
    sizes = {version.id: version.size for version in store.catalog.versions.among(unkept.values())}
    again = (name for name in unkept if name in keeper.files)
    if any(contents.holds_tensors(os.fsdecode(name), sizes[unkept[name]]) for name in again):
        return is_first_loss
    return not unkept.keys() <= keeper.files.keys()


def _kept_before_sealing(store: Store, inode: Inode, root: bytes, now: dict[bytes, int]) -> Generation | None:
    """Return the generation that kept this file's save, if the file was sealed only afterwards."""
    catalog = store.catalog
    struck = [name for name, version in now.items() if version == inode.version]
    version = catalog.versions.find(inode.version)
    if not (version and version.hot and len(catalog.versions.on_hot_file(version.hot)) > 1):
        return None
    for kept in reversed(catalog.generations.at(root)):
        if kept.state is not State.PARTIAL and _resealed_names(store, kept, now).intersection(struck):
            return kept
    return None


def _gone_since(store: Store, kept: Generation, now: dict[bytes, int]) -> dict[bytes, Entry]:
    """Return the files of a kept save that have gone since.

    What stands in their place is the next save's, which must not count as kept before it is finished.
    """
    same = _resealed_names(store, kept, now)
    return {name: entry for name, entry in kept.files.items() if name not in same}


def _resealed_names(store: Store, kept: Generation, now: dict[bytes, int]) -> set[bytes]:
    return {name for name, was in kept.versions().items() if is_resealed(store, now.get(name), was)}


def is_resealed(store: Store, now: int | None, was: int) -> bool:
    """Whether `was` is a file as it was captured when it was closed, and `now` the same as it was sealed."""
    versions = store.catalog.versions
    if now is None or now <= was or not versions.share_a_file(now, was):
        return False
    return versions[now].size == versions[was].size


def _capture_closed(store: Store, checkpoint: bytes, *, but: int) -> None:
    """Make versions of a checkpoint's files that are closed and not yet sealed.

    Otherwise the save would be frozen with a file of the save before, and that mix would pass for whole.
    """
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
            store.hot_files, other.id, even_empty=contents.is_done_marker(os.fsdecode(split(path)[1]))
        )


def _is_temporary(path: bytes, is_dir: bool) -> bool:
    return not is_dir and is_temporary(os.fsdecode(path))


def _remember_link(store: Store, path: bytes, inode: Inode) -> None:
    for earlier in store.catalog.generations.at(path):
        if earlier.info.layout == LOST_POINTER:
            store.catalog.generations.remove(earlier.id)
    _remember(store, path, inode, State.DELETED)


def _remember_companion(store: Store, path: bytes, inode: Inode) -> None:
    """Keep a small file until the next survey, which finds out whether it names a checkpoint."""
    name = os.fsdecode(split(path)[1])
    if 0 < inode.size <= MAX_COMPANION and not (contents.is_extra(name) or Layouts.is_pointer_name(name)):
        _remember(store, path, inode, State.FROZEN)


def _remember(store: Store, path: bytes, inode: Inode, state: State) -> None:
    files, info = {b"": inode.entry()}, CheckpointInfo(LOST_POINTER)
    store.catalog.generations.save(Generation(store.catalog.tick(), path, files, state, time.time(), info))
