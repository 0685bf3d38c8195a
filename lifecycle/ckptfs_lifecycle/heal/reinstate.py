"""Bringing back a checkpoint that was set aside as damaged, once its data proves sound.

A remote may deny having an object for longer than a read can wait, and a lost pack may be put back.
"""

import os
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from ckptfs.catalog.repairs import Repairs
from ckptfs.errors import CkptfsError, Unreachable, UsageError
from ckptfs.model import join, show
from ckptfs.mount.vfs.rules import let_kernel_forget
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation, State
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, primary
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving, ranking
from ckptfs_lifecycle.checkpoints.losses import has_good_copy
from ckptfs_lifecycle.checkpoints.survey import surveyed

_MAX_SECONDS = 10


def reinstate(store: Store, tell: Notify) -> bool:
    """Look again at what was set aside as damaged, and bring back what is sound. Return whether any was."""
    catalog = store.catalog
    doubted = {version for g in _candidates(store) for version in g.versions().values()}
    doubted |= {version.id for version in catalog.versions.damaged() if version.stored}
    if not doubted:
        return False
    doubted -= _read_again(store, doubted)
    brought = False
    with surveyed(store):
        for generation in sorted(_candidates(store), key=ranking.by_time, reverse=True):
            with suppress(moving.Changed):
                if doubted.isdisjoint(generation.versions().values()):
                    brought |= _bring_back(store, generation, tell)
    if brought:
        store.catalog.sync()
        let_kernel_forget(store)
    return brought


def _candidates(store: Store) -> list[Generation]:
    """Those that were whole when they were set aside. One with NaNs was set aside because a user asked."""
    catalog = store.catalog

    def is_complete(generation: Generation) -> bool:
        """A snapshot leaves out of a generation the files that were lost before they were uploaded."""
        versions = {version.id: version for version in catalog.versions.among(generation.versions().values())}
        size = sum(versions[number].size for number in generation.versions().values())
        return size == generation.facts.size and all(v.stored and not v.nans for v in versions.values())

    with catalog.read():
        set_aside = ranking.checkpoints(catalog.generations.in_state(State.QUARANTINED))
        whole = (g for g in set_aside if not (g.facts.fault or g.facts.pruned) and is_complete(g))
        return [g for g in whole if (run := catalog.tree.resolve(g.run)) and run.is_dir]


def _read_again(store: Store, versions: set[int]) -> set[int]:
    """Read the chunks that are marked as bad, and withdraw the wrong marks. Return the sound versions."""
    catalog = store.catalog
    marked, cleared = catalog.chunks.with_bad_extents(versions), set()
    with suppress(Unreachable, UsageError):
        for version in filter(partial(has_good_copy, store), marked):
            catalog.versions.update(version, damaged=0)
            cleared.add(version)
        if cleared:
            _clear_chunks(store)
    undamaged = {version.id for version in catalog.versions.among(versions) if not version.damaged}
    return undamaged - (marked - cleared)


def _clear_chunks(store: Store) -> None:
    """Unmark the chunks that the primary has after all. `verify` does those that there is no time for."""
    from ckptfs.data.read.reader import ChunkReader

    chunks, repairs, deadline = store.catalog.chunks, Repairs(store.catalog), time.monotonic() + _MAX_SECONDS
    with closing(ChunkReader(chunks, [primary(store, retry_timeout=SHORT_RETRY_TIMEOUT)])) as reader:
        for pack in repairs.packs_with(bad=True):
            for hash in (chunk.hash for chunk in chunks.in_pack(pack) if chunk.bad):
                if time.monotonic() > deadline or isinstance(dict(reader.fetch([hash]))[hash], CkptfsError):
                    break
                repairs.mark_good([hash], pack)


def _bring_back(store: Store, generation: Generation, tell: Notify) -> bool:
    """If the job has saved since, this must not take the place of its newer work."""
    catalog, path = store.catalog, generation.path
    shown = [g for g in catalog.generations.in_run(generation.run) if g.visible]
    there = [g for g in shown if g.path == path]
    series = [g for g in shown if g.facts.series == generation.facts.series or g in there]
    if any(not g.whole for g in there) or any(g.facts.writing for g in series):
        return False
    is_last = all(g.mtime < generation.mtime for g in series)
    if not is_last and (there or generation in ranking.newest([generation, *series])):
        tell(f"{show(path)} was set aside and has proved sound. `ckptfs undelete` brings it back.")
        return False
    if not there and catalog.tree.resolve(path):
        return False
    copies = moving.spare_copies(store, generation)
    with catalog.write():
        for stand_in in there:
            moving.take_out(store, stand_in, State.DELETED)
        moving.put_back(store, replace(generation, state=State.DELETED), copies, path)
        for name, (kind, content) in generation.facts.pointers.items() if is_last else ():
            moving.write_pointer(store, join(generation.run, os.fsencode(name)), kind, os.fsencode(content))
    tell(f"Brought back {show(path)}, whose data has proved sound.")
    return True
