"""Choose the files that a restore or an export takes: from the tree or from what was deleted, all or some."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.locks import Lock
from ckptfs.errors import Damaged, UsageError
from ckptfs.model import Entry, join, lineage, show, split, within
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation
from ckptfs.store.contents import Contents
from ckptfs.store.holding import holding
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import archive, ranking
from ckptfs_lifecycle.checkpoints.finding import found_of, listing, no_such_path
from ckptfs_lifecycle.checkpoints.finished import for_readers, fullest, is_finished, last_gone, save_of
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.layouts.contents import is_optimizer, is_training_state, may_be_state

Entries = dict[bytes, Entry]
ANY_SAVE = 0
_MAX_LINKS = 40


@dataclass(frozen=True)
class Selection:
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    weights_only: bool = False
    deleted: bool = False
    """Take what `undelete` would bring back."""
    save: int | None = None
    """Take this save of a checkpoint, even if it has been deleted. ANY_SAVE is the path's last one."""
    step: int | None = None
    """Take the checkpoints of this step, wherever they are."""

    @property
    def is_partial(self) -> bool:
        return bool(self.include or self.exclude or self.weights_only)


EVERYTHING = Selection()


def matches(name: bytes, pattern: str) -> bool:
    """Whether a glob names this file, or a directory above it. One without a `/` does so at any depth."""
    glob = os.fsencode(pattern).rstrip(b"/")
    places = lineage(name) if b"/" in glob else name.split(b"/")
    return any(fnmatchcase(place, glob.removeprefix(b"./").lstrip(b"/")) for place in places)


def without_links(lookup: Callable[[bytes], Entry | None], path: bytes) -> bytes | None:
    """Follow the symbolic links in a path. Return None if they loop, or lead out of the volume."""
    place, parts, followed = b"", path.split(b"/")[::-1], 0
    while parts:
        if (part := parts.pop()) == b"..":
            if not place:
                return None
            place = split(place)[0]
        elif part not in (b"", b"."):
            entry = lookup(join(place, part))
            if entry is None or entry.target is None:
                place = join(place, part)
            elif (followed := followed + 1) > _MAX_LINKS or entry.target.startswith(b"/"):
                return None
            else:
                parts += entry.target.split(b"/")[::-1]
    return place


def entry_at(catalog: Catalog, path: bytes) -> Entry | None:
    inode = catalog.tree.resolve(path)
    return inode and inode.entry()


def link_target(catalog: Catalog, path: bytes) -> bytes:
    if (found := without_links(lambda place: entry_at(catalog, place), path)) is None:
        raise UsageError(f"{show(path)} is a link that loops or leaves the volume. Name what it stands for.")
    return found


@contextmanager
def selected(store: Store, path: bytes, selection: Selection, tell: Notify) -> Iterator[Entries]:
    """Yield the entries by their paths below `path`, in order. Their versions last until the block ends."""
    catalog = store.catalog
    with holding(catalog) as hold:
        survey(store)
        with catalog.lock(Lock.REAP):
            with catalog.read():
                entries, checkpoints = _take(catalog, path, selection, tell)
            hold(entry.version for entry in entries.values() if entry.version)
        _check_places(path, entries)
        if selection.is_partial:
            dropped = _training_state(store, checkpoints, tell) if selection.weights_only else set()
            entries = _filtered(path, entries, selection, dropped)
        yield {name[len(path) :].lstrip(b"/"): entry for name, entry in sorted(entries.items())}


def _take(
    catalog: Catalog, path: bytes, selection: Selection, tell: Notify
) -> tuple[Entries, list[Generation]]:
    """Return the entries at and below `path`, and the checkpoints that they are part of."""
    above = (g for place in lineage(path)[:-1] for g in catalog.generations.at(place))
    known = ranking.checkpoints([*above, *catalog.generations.under(path)])
    top = catalog.tree.resolve(path)
    intact = _before_deletion_began(for_readers([g for g in known if g.path == path]))
    kept = archive.to_restore(known, selection.step)
    if selection.step is not None or (top is None and not (selection.deleted or selection.save) and kept):
        chosen = kept
        step = "" if selection.step is None else f" of step {selection.step}"
        absent = f"No checkpoint{step} has {show(path)}. `ckptfs ls` lists them."
    elif intact and selection.save == ANY_SAVE:
        chosen, absent = [intact], ""
    elif selection.deleted or (selection.save == ANY_SAVE and top is None):
        chosen = _last_deleted(known)
        absent = f"No deleted checkpoint has {show(path)}. `ckptfs ls --deleted` lists them."
    elif selection.save:
        chosen = [*filter(None, [fullest((g for g in known if within(path, g.path)), selection.save)])]
        absent = f"That checkpoint has no {show(path)}, or was deleted and its grace time is over."
    elif top is None or (top.is_file and top.version is None):
        if _files_of(_last_deleted(known), path):
            raise UsageError(f"{show(path)} was deleted. Add --deleted to restore it all the same.")
        raise no_such_path(path)
    else:
        if intact:
            tell(f"{show(path)} has lost files, as in a rotation. Add --deleted to restore it as it was.")
        inodes = catalog.tree.walk(top, path)
        entries = {name: inode.entry() for name, inode in inodes if inode.version or not inode.is_file}
        return _with_stand_ins(catalog, path, entries, [g for g in known if g.visible], tell)
    if not (entries := _files_of(chosen, path)):
        raise UsageError(absent)
    for torn in (g for g in chosen if g.info.fault):
        tell(_not_whole(torn))
    now = time.time_ns()
    made = Entry(stat.S_IFDIR | 0o755, os.geteuid(), os.getegid(), 0, now, now, now)
    for place in {place for g in chosen for place in (b"", *lineage(g.run)) if within(place, path)}:
        there = entry_at(catalog, place)
        entries[place] = there if there and stat.S_ISDIR(there.mode) else made
    return entries, chosen


def _before_deletion_began(history: list[Generation]) -> Generation | None:
    """Return the finished checkpoint of which the tree shows only a part, which is not finished."""
    shown = next((g for g in history if g.visible), None)
    before = fullest(history, save_of(shown)) if shown and not is_finished(shown) else None
    if shown and before and is_finished(before) and shown.versions().items() < before.versions().items():
        return before
    return None


def _with_stand_ins(
    catalog: Catalog, path: bytes, entries: Entries, shown: list[Generation], tell: Notify
) -> tuple[Entries, list[Generation]]:
    """Show the tree as a snapshot would: a checkpoint that is partly overwritten, as it was before."""
    for position, torn in enumerate(shown):
        if torn.whole or not within(torn.path, path):
            continue
        if before := ranking.overwritten(catalog.generations.at(torn.path)):
            tell(f"{show(torn.path)} is only partly overwritten, so the save before it is restored.")
            entries = {name: entry for name, entry in entries.items() if not within(name, torn.path)}
            entries |= _files_of([before], path)
            shown[position] = before
        else:
            tell(_not_whole(torn))
    return entries, shown


def _not_whole(torn: Generation) -> str:
    return f"{show(torn.path)} is not a whole checkpoint: {str(torn.info.fault).rstrip('.')}."


def _files_of(generations: Sequence[Generation], top: bytes) -> Entries:
    every = ((join(g.path, name), entry) for g in generations for name, entry in g.files.items())
    return {path: entry for path, entry in every if within(path, top)}


def _last_deleted(known: Sequence[Generation]) -> list[Generation]:
    """Return, for each path, the checkpoint that was last deleted, overwritten or set aside there."""
    histories = defaultdict[bytes, list[Generation]](list)
    for generation in known:
        histories[generation.path].append(generation)
    lasts, found = {path: last for path, each in histories.items() if (last := last_gone(each))}, []
    for path, last in lasts.items():
        if lasts.keys().isdisjoint(lineage(path)[:-1]):
            stages = (g for g in histories[path] if not g.visible and g.rounding == last.rounding)
            found.append((last.whole and fullest(stages, save_of(last))) or last)
    return found


def _check_places(top: bytes, entries: Entries) -> None:
    directories = {name for name, entry in entries.items() if stat.S_ISDIR(entry.mode)}
    for name in entries:
        if name != top and split(name)[0] not in directories:
            raise Damaged(
                f"{show(name)} is not in a directory, so nothing was restored. Run `ckptfs verify`."
            )


def _training_state(store: Store, checkpoints: Sequence[Generation], tell: Notify) -> set[bytes]:
    """Return the files that only a resume needs. One that may hold weights too is not among them."""
    layouts, found, inseparable = Layouts(store.settings.layouts), set[bytes](), list[bytes]()
    with Contents(store) as contents:
        for g in checkpoints:
            names = [os.fsdecode(name or split(g.path)[1]) for name in g.versions()]
            state = {name for name in names if is_training_state(name) and may_be_state(name)}
            if b"" in g.versions():
                found.update([g.path] if state else ())
            else:
                removable = layouts.optimizer_files(found_of(g), listing(store, contents, g.files))
                state = {name for name in state if name in removable or not is_optimizer(name)}
                found.update(join(g.path, os.fsencode(name)) for name in state)
            if g.evidence.has_optimizer and not any(map(is_optimizer, state)):
                inseparable.append(g.path)
    if inseparable:
        others = f" and {len(inseparable) - 1} more" if inseparable[1:] else ""
        tell(
            f"In {show(inseparable[0])}{others} the optimizer's state shares files with the weights, "
            "so it is copied too."
        )
    return found


def _filtered(top: bytes, entries: Entries, selection: Selection, dropped: set[bytes]) -> Entries:
    """Keep the files that are wanted, and the directories that lead to them."""

    def is_wanted(path: bytes) -> bool:
        name = path[len(top) :].lstrip(b"/") or split(top)[1]
        included = not selection.include or any(matches(name, each) for each in selection.include)
        return included and path not in dropped and not any(matches(name, each) for each in selection.exclude)

    files = [path for path, entry in entries.items() if not stat.S_ISDIR(entry.mode) and is_wanted(path)]
    if not files:
        raise UsageError(f"No file in {show(top)} is selected. `ckptfs show` lists a checkpoint's files.")
    kept = {top, *(place for path in files for place in lineage(path))}
    return {path: entry for path, entry in entries.items() if path in kept}
