"""Sort out what the directory has at a start: what the volume has too, what is newer, what is in doubt."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

from ckptfs.linux.processes import boot_id
from ckptfs.model import Inode, lineage, split
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.layouts import Layouts, contents
from ckptfs_lifecycle.plain.directory import Directory, Stamp
from ckptfs_lifecycle.plain.journal import is_side_file
from ckptfs_lifecycle.plain.planner import Group
from ckptfs_lifecycle.plain.record import Known, Record


@dataclass
class Sorted:
    newer: set[bytes] = field(default_factory=set)
    """The volume has nothing that these would wrongly replace or outrank, so they are taken in."""
    in_doubt: set[bytes] = field(default_factory=set)


def sort_out(store: Store, directory: Directory, record: Record) -> Sorted:
    """Make the record list what the directory has in common with the volume, and return the rest."""
    root = store.catalog.tree.resolve(b"")
    assert root is not None
    tree, local, before = dict(store.catalog.tree.walk(root)), dict(directory.walk()), dict(record.known)
    earlier = record.earlier
    crashed, rebooted = not record.is_closed, earlier is not None and earlier.boot != boot_id()
    alike = {
        path: known
        for path, stamp in local.items()
        if (known := _alike(store, directory, path, stamp, before.get(path), tree.get(path), check=rebooted))
    }
    with record.changing():
        for path in before.keys() - alike.keys():  # What is gone from the directory is not deleted.
            record.forget(path)
        for path, known in alike.items():
            if known != before.get(path):
                record.put(path, known)

    @cache
    def has_moved_on(run: bytes) -> bool:
        """Whether the volume has a save in this run of which the directory knows nothing."""
        shown = [g for g in ranking.checkpoints(store.catalog.generations.in_run(run)) if g.visible]
        return any(max(g.versions().values(), default=0) > (earlier.last_id if earlier else 0) for g in shown)

    locate = directory.locator(Layouts(store.settings.layouts))
    result, groups, pointers = Sorted(), defaultdict[Group, list[bytes]](list), []
    for path in local.keys() - alike.keys():
        stamp, was, there, text = local[path], before.get(path), tree.get(path), os.fsdecode(path)
        is_newer = there is None or bool(was and was.is_in(there) and _is_later(stamp, was.stamp))
        is_newer &= not (there and there.is_dir)
        if there and crashed and rebooted:  # Its new bytes may not have reached the disk.
            is_newer &= is_side_file(path) and stamp.size > there.size
        (result.newer if is_newer else result.in_doubt).add(path)
        is_link = not (stamp.is_dir or stamp.is_file)
        if found := locate(split(path)[0], True) if is_link else locate(path, stamp.is_dir):
            is_loose = found.path == text and stamp.is_file
            if is_loose or not contents.is_extra(text[len(found.path) + 1 :]):
                groups[Group.of(found, is_loose=is_loose)].append(path)
        elif is_link or Layouts.is_pointer_name(os.fsdecode(split(path)[1])):
            pointers.append(path)
    doubted_runs = set[bytes]()
    for group, paths in groups.items():
        # After a crash, nobody saw whether one save had been overwritten in part by the next.
        may_be_mixed = group.is_fixed and (isinstance(group.key, bytes) or len(paths) > 1)
        is_torn = crashed and (rebooted or may_be_mixed)
        if is_torn or has_moved_on(group.run) or not result.in_doubt.isdisjoint(paths):
            result.in_doubt.update(paths)
            doubted_runs.add(group.run)
    result.in_doubt.update(path for path in pointers if split(path)[0] in doubted_runs)
    result.in_doubt.update([path for path in result.newer if not result.in_doubt.isdisjoint(lineage(path))])
    result.newer -= result.in_doubt
    return result


def _is_later(now: Stamp, was: Stamp) -> bool:
    """Say whether a file was changed since. One that only lost bytes to a power cut has no later ctime."""
    return now.mtime >= was.mtime and now.ctime > was.ctime


def _alike(
    store: Store,
    directory: Directory,
    path: bytes,
    stamp: Stamp,
    was: Known | None,
    there: Inode | None,
    *,
    check: bool,
) -> Known | None:
    """Return the record of a name that has what the volume has or had. With `check`, no stamp is trusted."""
    if stamp.is_dir:
        return Known(stamp) if (there and there.is_dir) or (was and was.stamp.is_dir) else None
    if not stamp.is_file:
        known = Known(stamp, None, os.fsdecode(os.readlink(directory / path)))
        return known if known.is_in(there) or known == was else None
    if was and was.stamp == stamp and (not check or directory.holds(path, store, was.version)):
        return was
    if there and there.is_file and directory.holds(path, store, there.version):
        return Known(stamp, there.version)
    return None
