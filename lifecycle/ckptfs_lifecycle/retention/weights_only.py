"""Thin a checkpoint, which means dropping its optimizer state.

What is left moves to RUN/weights-only/, since a framework would resume from it with a fresh optimizer.
There it is a checkpoint of that directory, so it can be listed, pinned and undeleted like any other,
but it stays under RUN's policy.
"""

import os
import time
from dataclasses import replace

from ckptfs.model import join, show, split
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving
from ckptfs_lifecycle.checkpoints.finding import found_of, listing
from ckptfs_lifecycle.checkpoints.ranking import WEIGHTS_ONLY
from ckptfs_lifecycle.layouts import Layouts


def governing_run(run: bytes) -> bytes:
    """Return the run whose policy governs the checkpoints in this directory."""
    above, name = split(run)
    return above if name == WEIGHTS_ONLY else run


def thinned_path(generation: Generation) -> bytes:
    return join(join(generation.run, WEIGHTS_ONLY), split(generation.path)[1])


def optimizer_files(store: Store, contents: Contents, generation: Generation) -> list[bytes]:
    """List the files that thinning would drop. There are none if the new name is taken."""
    tree, path = store.catalog.tree, thinned_path(generation)
    directory = tree.resolve(split(path)[0])
    if tree.resolve(path) or (directory and not directory.is_dir):
        return []
    files = listing(store, contents, generation.files)
    names = Layouts(store.settings.layouts).optimizer_files(found_of(generation), files)
    return [os.fsencode(name) for name in names]


def thin(store: Store, generation: Generation, dropped: list[bytes]) -> None:
    """Move the weights to weights-only/. The caller must be inside `surveyed`.

    The full checkpoint counts as pruned, and can be undeleted.
    """
    catalog, tree, path = store.catalog, store.catalog.tree, thinned_path(generation)
    with catalog.write():
        inodes = moving.unchanged(store, generation)
        top = inodes[b""]
        if tree.resolve(path):
            raise moving.Changed(f"{show(path)} is in the way.")
        now, info = time.time(), generation.info
        catalog.generations.save(
            replace(
                generation, state=State.DELETED, state_at=now, info=replace(info, pruned=True, archived=False)
            )
        )
        for directory, name in map(split, dropped):
            tree.remove(inodes[directory].id, name, None)
        name = split(path)[1]
        tree.unlink(moving.directory_at(store, generation.run), name, top.id, time.time_ns())
        tree.link(moving.directory_at(store, split(path)[0]), name, top.id, time.time_ns())
        files = {name: inode.entry() for name, inode in tree.walk(tree.inode(top.id) or top)}
        size = info.size - sum(inodes[name].size for name in dropped if name in inodes)
        catalog.generations.save(
            Generation(
                catalog.tick(),
                path,
                files,
                State.CURRENT,
                now,
                replace(info, size=size, archived=False),
                generation.evidence,
            )
        )
