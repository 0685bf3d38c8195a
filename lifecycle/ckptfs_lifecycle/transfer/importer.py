"""Copy files into a volume without a mount. They are uploaded from the source, and get no local copy."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptfs.catalog.changes import ATTRIBUTES
from ckptfs.catalog.graft import Graft
from ckptfs.catalog.jobs import new_id, origin_fields
from ckptfs.catalog.limits import MAX_SHARED_DIRECTORY_BYTES
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.versions import IMPORT_HOLDER
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.formats import ReadAt, base
from ckptfs.linux import mounttable
from ckptfs.model import Entry, Inode, is_valid_name, join, show, split
from ckptfs.mount.vfs.rules import NotReady, let_kernel_forget
from ckptfs.progress import Progress, counting
from ckptfs.repository.evidence import Ending, Mark, Origin
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.guard import freeze_before_losing
from ckptfs_lifecycle.checkpoints.moving import directory_at
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.session.writer import Writer

if TYPE_CHECKING:
    from ckptfs.data.write import Source


class Item(NamedTuple):
    path: bytes
    source: str
    """Its path or its URL."""
    status: os.stat_result
    read: ReadAt | None = None
    """How to read it, if it is no local file."""

    @property
    def identity(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino


Changed = Callable[[Iterable[Item]], Iterable[str]]
"""Names the sources that are no longer as they were."""


def check_source(store: Path, source: Path) -> None:
    if not os.path.lexists(source):
        raise UsageError(f"{source} does not exist. Check the path.")
    mount = mounttable.containing(source.resolve())
    if store.is_relative_to(source.resolve()) or (mount and mount.source == str(store)):
        raise UsageError(f"{source} overlaps the store {store} or its mount. Import from somewhere else.")


def _scan(source: Path, path: bytes) -> Iterator[Item]:
    stack = [Item(path, str(source), source.stat())]
    while stack:
        item = stack.pop()
        if item.path and not is_valid_name(split(item.path)[1]):
            raise UsageError(f"{show(item.path)} is not a name that a volume can hold. Choose another.")
        yield item
        if stat.S_ISDIR(item.status.st_mode):
            children = sorted(Path(item.source).iterdir(), reverse=True)
            stack += [Item(join(item.path, os.fsencode(c.name)), str(c), c.lstat()) for c in children]


def import_tree(
    writer: Writer, source: Path, path: bytes, progress: Progress | None = None
) -> tuple[int, int]:
    """Make `path` a copy of `source`, merging directories and replacing files. Return its files and bytes."""
    if not source.is_dir() and (there := writer.store.catalog.tree.resolve(path)) and there.is_dir:
        path = join(path, os.fsencode(source.name))
    return import_items(writer, list(_scan(source, path)), _changed_files, progress)


def _changed_files(items: Iterable[Item]) -> Iterator[str]:
    for item in items:
        now = os.stat(item.source)
        if (now.st_size, now.st_mtime_ns) != (item.status.st_size, item.status.st_mtime_ns):
            yield item.source


def import_items(
    writer: Writer, items: list[Item], changed: Changed, progress: Progress | None
) -> tuple[int, int]:
    """Store these items and put them in place. The first is the top, and each follows its parent."""
    store, catalog, path = writer.store, writer.store.catalog, items[0].path
    _check_places(store, items)
    files = {item.identity: item for item in items if stat.S_ISREG(item.status.st_mode)}
    with store.catalog.lock(Lock.IMPORT):
        origin, started = Origin(new_id(), os.getpid(), Mark.COPIED.value), catalog.tick()
        try:
            versions = _store_files(writer, files, origin, progress)
            _require_stored(store, files, versions, changed)
            entries = [_entry(item, versions.get(item.identity)) for item in items]
            with catalog.write():  # All at once, so that no snapshot has a marker without its files.
                _place(store, items, entries, origin)
                catalog.jobs.record(origin.job, Ending.IMPORTED, started=started)
        except NotReady:
            raise CkptfsError(f"Another node is saving in {show(path)}. Try again when it is done.") from None
        finally:
            catalog.versions.release(IMPORT_HOLDER)
    writer.sync()
    let_kernel_forget(store)
    return len(files), sum(item.status.st_size for item in files.values())


def _existing(store: Store, items: list[Item]) -> dict[bytes, Inode]:
    """Look up the items' paths in the volume. The first item is the top, and each follows its parent."""
    tree, names = store.catalog.tree, defaultdict(list)
    for directory, name in (split(item.path) for item in items[1:]):
        names[directory].append(name)
    found = {items[0].path: top} if (top := tree.resolve(items[0].path)) else {}
    for directory, wanted in names.items():
        if parent := found.get(directory):
            found |= {join(directory, n): inode for n, inode in tree.lookup_all(parent.id, wanted).items()}
    return found


def _check_places(store: Store, items: list[Item]) -> dict[bytes, Inode]:
    with store.catalog.read():
        existing = _existing(store, items)
        for item in items:
            directory = item.path if stat.S_ISDIR(item.status.st_mode) else split(item.path)[0]
            if store.catalog.shared and len(directory) > MAX_SHARED_DIRECTORY_BYTES:
                raise UsageError(
                    f"{show(directory):.100}... is too deep: in a cluster, a directory's path may have "
                    f"{MAX_SHARED_DIRECTORY_BYTES:,} bytes. Choose shorter names."
                )
            there = existing.get(item.path)
            if there and there.is_dir != stat.S_ISDIR(item.status.st_mode):
                raise UsageError(
                    f"{show(item.path)} is in the way of {item.source}. Remove it, or choose another path."
                )
            if there and there.is_being_written:
                raise CkptfsError(f"{show(item.path)} is being written. Try again when it is closed.")
    return existing


def _store_files(
    writer: Writer, files: dict[tuple[int, int], Item], origin: Origin, progress: Progress | None
) -> dict[tuple[int, int], int]:
    catalog, versions = writer.store.catalog, {}
    order = sorted(files.values(), key=lambda item: item.status.st_mtime_ns)  # As they were saved.
    for item in order:
        with catalog.write():
            versions[item.identity] = catalog.versions.add(item.status.st_size, None, None, origin, synced=1)
            catalog.versions.add_refs(IMPORT_HOLDER, [versions[item.identity]])
    packer, step = writer.publisher().packer(), counting(progress, sum(i.status.st_size for i in order))
    streams = {item.path: base.Source(item.read, item.status.st_size) for item in order if item.read}
    for _ in range(3):  # gc may take a chunk that nothing refers to yet.
        order = [item for item in order if not catalog.versions[versions[item.identity]].stored]
        sources = [_source(item, versions[item.identity], streams) for item in order]
        for error in packer.pack(sources, step).values() if sources else ():
            raise CkptfsError(f"Nothing was imported. {error}")
    return versions


def _source(item: Item, version: int, streams: dict[bytes, base.Source]) -> "Source":
    from ckptfs.data.write import Source

    if item.read:
        return Source.streamed(version, item.path, streams)
    return Source(version, None, Path(item.source), item.status.st_size, item.path)


def _require_stored(
    store: Store, files: dict[tuple[int, int], Item], versions: dict[tuple[int, int], int], changed: Changed
) -> None:
    unstored = (
        item.source for key, item in files.items() if not store.catalog.versions[versions[key]].stored
    )
    for source in chain(changed(files.values()), unstored):
        raise CkptfsError(f"{source} changed while it was read, so nothing was imported. Try again.")


def _entry(item: Item, version: int | None) -> Entry:
    status = item.status
    target = os.readlink(os.fsencode(item.source)) if stat.S_ISLNK(status.st_mode) else None
    owner = (status.st_uid, status.st_gid) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    times = status.st_atime_ns, status.st_mtime_ns, time.time_ns()
    return Entry(status.st_mode, *owner, status.st_rdev, *times, target, version)


def _place(store: Store, items: list[Item], entries: list[Entry], origin: Origin) -> None:
    """Put the items into the tree. Every save waits for this, so new entries are inserted in bulk."""
    catalog, layouts = store.catalog, Layouts(store.settings.layouts)
    existing, graft = _check_places(store, items), Graft(catalog, origin)
    above = split(items[0].path)[0]
    directories = {above: directory_at(store, above)}
    made: dict[tuple[int, int], int] = {}
    for item, entry in zip(items, entries, strict=True):
        (directory, name), there = split(item.path), existing.get(item.path)
        if there and there.is_dir:
            fields = {"mode": entry.mode, "mtime": entry.mtime, "ctime": entry.ctime} | origin_fields(origin)
            catalog.tree.update(there.id, ATTRIBUTES, **fields)
            directories[item.path] = there.id
            continue
        if there:
            freeze_before_losing(store, layouts, there, item.path)
            catalog.tree.remove(directories[directory], name, None)
        if stat.S_ISDIR(entry.mode):
            made[item.identity] = directories[item.path] = graft.make(entry)
        elif item.identity not in made:
            made[item.identity] = graft.make(entry)
        graft.link(directories[directory], name, made[item.identity])
    graft.write()
