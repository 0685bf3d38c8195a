"""Taking generations out of the tree and putting them back. The caller is inside `surveyed`."""

import os
import stat
import time
from dataclasses import replace
from typing import Any

from msgspec import structs

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import ROOT, Entry, Inode, join, lineage, show, split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.hot_repair import stamp
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.faults import FaultCode, code_of

NO_POINTER = "none"


class Changed(CkptfsError):
    """A checkpoint is no longer what the survey saw."""


def directory_at(store: Store, path: bytes) -> int:
    """Return the directory at `path`. Make it, and those above it, if need be."""
    tree, parent = store.catalog.tree, ROOT
    for each in lineage(path):
        found = tree.lookup(parent, split(each)[1])
        if found and not found.is_dir:
            raise UsageError(f"{show(each)} is not a directory. Move it away, or choose another path.")
        parent = (
            found.id
            if found
            else _add(store, parent, split(each)[1], _like(store, parent, stat.S_IFDIR | 0o755))
        )
    return parent


def _like(store: Store, directory: int, mode: int) -> Entry:
    """Return a new entry that belongs to the owner of `directory`."""
    found, now = store.catalog.tree.inode(directory), time.time_ns()
    assert found is not None
    return Entry(mode, found.uid, found.gid, 0, now, now, now)


def _add(store: Store, parent: int, name: bytes, entry: Entry) -> int:
    inode = store.catalog.tree.make(entry)
    store.catalog.tree.link(parent, name, inode, None)
    return inode


def unchanged(store: Store, generation: Generation) -> dict[bytes, Inode]:
    """Return a visible generation's inodes, by path below it. Raise Changed if it has since changed."""
    top = store.catalog.tree.resolve(generation.path)
    inodes = dict(store.catalog.tree.walk(top)) if top else {}
    versions = {name: inode.version for name, inode in inodes.items() if inode.is_file}
    if (
        not top
        or versions != generation.versions()
        or any(inode.is_being_written for inode in inodes.values())
    ):
        raise Changed(f"{show(generation.path)} is being written. Try again when the save is over.")
    return inodes


def take_out(store: Store, generation: Generation, state: State, **info: Any) -> Generation:
    """Remove a visible generation from the tree, and keep it in `state`."""
    catalog = store.catalog
    with catalog.write():
        unchanged(store, generation)
        parent, name = split(generation.path)
        catalog.tree.remove(directory_at(store, parent), name, time.time_ns())
        kept = replace(
            generation,
            state=state,
            state_at=time.time(),
            info=replace(generation.info, **info),
            evidence=structs.replace(generation.evidence, final=True),
        )
        catalog.generations.save(kept)
    return kept


def spare_copies(store: Store, generation: Generation, *, every: bool = False) -> dict[int, int | None]:
    """Copy the hot files that a generation shares with other inodes, so that it can be put back.

    Return each such version's copy, or None if it must be fetched. This is the slow half of `put_back`, and
    needs no transaction.
    """
    catalog, copies = store.catalog, dict[int, int | None]()
    for number in set(generation.versions().values()):
        version = catalog.versions[number]
        shares = version.hot is not None and (
            len(catalog.versions.on_hot_file(version.hot)) > 1
            or any(inode.work == version.hot for inode in catalog.tree.at_work())
            or (version.complete and (stamp(store.hot_files.path(version.hot)) or [0])[0] > version.size)
        )
        if (
            every
            or shares
            or catalog.tree.inode_of_version(number)
            or catalog.versions.shares_hot_file_elsewhere(number)
        ):
            if version.elsewhere:
                raise Changed(
                    f"{show(generation.path)} is still being uploaded. Try again after `ckptfs sync`."
                )
            copies[number] = None
            if version.hot and version.complete:
                try:
                    copies[number] = store.hot_files.copy(version.hot, version.size)
                except OSError:
                    if not version.stored and not version.damaged:
                        raise
    return copies


def put_back(store: Store, generation: Generation, copies: dict[int, int | None], path: bytes) -> Generation:
    """Show a generation at `path`, which must be free. Return the generation that is then there."""
    catalog = store.catalog
    with catalog.write():
        parent = directory_at(store, split(path)[0])
        if catalog.tree.lookup(parent, split(path)[1]):
            raise UsageError(f"{show(path)} is in the way. Move it, and try again.")
        renumbered = {version: catalog.versions.clone(version, hot) for version, hot in copies.items()}
        files, directories, by_version = {}, dict[bytes, int](), dict[int, int]()
        for name, kept in sorted(generation.files.items()):
            entry = files[name] = kept._replace(
                version=renumbered.get(kept.version or 0, kept.version), link=0
            )
            inode = by_version.get(entry.version or 0) or catalog.tree.make(entry)
            directory, leaf = (
                (directories[split(name)[0]], split(name)[1]) if name else (parent, split(path)[1])
            )
            catalog.tree.link(directory, leaf, inode, None if name else time.time_ns())
            if entry.version:
                by_version[entry.version] = inode
            else:
                directories[name] = inode
        if path == generation.path:
            catalog.generations.remove(generation.id)
        was = generation.info
        accepted = was.accepted if was.rolled_back else generation.state is State.QUARANTINED
        info = replace(was, pruned=False, pointers={}, accepted=accepted, rolled_back=0)
        info.fault = None if code_of(info.fault) is FaultCode.UNPROVEN else info.fault
        state, number = State.PARTIAL if info.fault else State.CURRENT, catalog.tick()
        seen = number if generation.evidence.seen else 0
        evidence = structs.replace(generation.evidence, seen=seen, final=True, deleted_by=0, run_removed=0)
        shown = Generation(number, path, files, state, time.time(), info, evidence)
        catalog.generations.save(shown)
    return shown


def restore_pointers(store: Store, generation: Generation) -> None:
    """Make the pointers that were turned away from a generation name it again, if their names are free."""
    for name, (kind, content) in generation.info.pointers.items():
        if not is_taken(store, path := join(generation.run, os.fsencode(name)), kind):
            write_pointer(store, path, kind, os.fsencode(content))


def is_taken(store: Store, path: bytes, kind: str) -> bool:
    """Whether writing a pointer of this kind at `path` would destroy something that is no such pointer."""
    if (there := store.catalog.tree.resolve(path)) is None or there.target is not None:
        return False
    return there.is_dir or kind == "link" or any(g.visible for g in store.catalog.generations.at(path))


def write_pointer(store: Store, path: bytes, kind: str, content: bytes) -> None:
    """Make `path` a link to `content`, or a file that holds it. The kind `NO_POINTER` removes it."""
    catalog, (run, name) = store.catalog, split(path)
    if kind == NO_POINTER:
        catalog.tree.remove(directory_at(store, run), name, time.time_ns())
        return
    hot = store.hot_files.new() if kind == "text" else None
    if hot:
        store.hot_files.path(hot).write_bytes(content)
        store.hot_files.sync(hot)
    with catalog.write():
        parent = directory_at(store, run)
        old = catalog.tree.lookup(parent, name)
        entry = _like(store, parent, old.mode if old and old.is_file else stat.S_IFREG | 0o644)
        if hot:
            entry = entry._replace(version=catalog.versions.add(len(content), hot, synced=1))
        else:
            entry = entry._replace(mode=stat.S_IFLNK | 0o777, target=content)
        catalog.tree.remove(parent, name, None)
        _add(store, parent, name, entry)
