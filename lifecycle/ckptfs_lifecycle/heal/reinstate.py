"""Bringing back a checkpoint that was set aside as damaged, once its data proves sound.

A remote may deny having an object for longer than a read can wait, and a lost pack may be put back.
"""

import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import MISSED_A_PART
from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.model import show, within
from ckptfs.mount.vfs.rules import let_kernel_forget
from ckptfs.progress import Notify
from ckptfs.repository.generation import Generation, State
from ckptfs.store.remotes import SHORT_RETRY_TIMEOUT, primary
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import job_history, moving, ranking
from ckptfs_lifecycle.checkpoints.losses import is_in_a_remote
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.checkpoints.survey import surveyed

_MAX_SECONDS = 10
_SAME_HEALING_SECONDS = 0.1
"""Healing may put an earlier save in place a moment after it has set one aside."""


def reinstate(
    store: Store, tell: Notify, top: bytes = b"", *, dry_run: bool = False, starting: bool = False
) -> bool:
    """Look again at what was set aside as damaged, and bring back what a remote has. Return whether any was.

    A node that is `starting` beside others cannot tell whether their jobs have resumed.
    """
    catalog = store.catalog
    doubted = {version for g in _candidates(store) for version in g.versions().values()}
    doubted |= {version.id for version in catalog.versions.damaged() if version.stored}
    if not doubted:
        return False
    doubted -= _read_again(store, doubted, record=not dry_run)
    has_jobs = bool(job_history.live_jobs(store) or (starting and catalog.nodes.others()))
    brought = False
    with surveyed(store):
        sound = [g for g in _candidates(store) if doubted.isdisjoint(g.versions().values())]
        ids, set_aside = {g.id for g in sound}, catalog.generations.in_state(State.QUARANTINED)
        sound = [
            g for g in sound if within(g.run, top) and all(h.id in ids for h in set_aside_with(g, set_aside))
        ]
        idle = {g.run for g in sound if not has_jobs and _is_untouched(store, g.run)}
        for generation in sorted(sound, key=ranking.by_time, reverse=True):
            with suppress(moving.Changed):
                brought |= _bring_back(
                    store, generation, tell, is_idle=generation.run in idle, dry_run=dry_run
                )
    if brought and not dry_run:
        catalog.sync()
        let_kernel_forget(store)
    return brought


def set_aside_with(generation: Generation, among: Iterable[Generation]) -> list[Generation]:
    """Return the loose files of its save that were set aside, if it was."""
    if generation.state is not State.QUARANTINED or not (generation.evidence.save and is_loose(generation)):
        return []
    save = generation.run, generation.evidence.save, generation.state
    return [g for g in among if (g.run, g.evidence.save, g.state) == save]


def _candidates(store: Store) -> list[Generation]:
    """Return the checkpoints that were whole when healing set them aside.

    One with NaNs is left out, since it was set aside because a user asked.
    """
    catalog = store.catalog

    def is_complete(generation: Generation) -> bool:
        """A snapshot leaves out of a generation the files that were lost before they were uploaded."""
        versions = {version.id: version for version in catalog.versions.among(generation.versions().values())}
        size = sum(versions[number].size for number in generation.versions().values())
        return size == generation.info.size and all(v.stored and not v.nans for v in versions.values())

    with catalog.read():
        set_aside = ranking.checkpoints(catalog.generations.in_state(State.QUARANTINED))
        healed = (g for g in set_aside if not g.info.rolled_back)
        whole = (g for g in healed if not (g.info.fault or g.info.pruned) and is_complete(g))
        return [g for g in whole if (run := catalog.tree.resolve(g.run)) and run.is_dir]


def _read_again(store: Store, versions: set[int], *, record: bool) -> set[int]:
    """Read the chunks that are marked as bad, and withdraw the wrong marks. Return the sound versions."""
    catalog = store.catalog
    with suppress(Unreachable):
        if not catalog.chunks.parts.is_whole():
            catalog.chunks.load_versions(versions, store.sources(SHORT_RETRY_TIMEOUT))
    marked, sound = catalog.chunks.with_bad_extents(versions), catalog.chunks.sound_among(versions)
    cleared = set(filter(partial(is_in_a_remote, store), marked))
    if cleared and record:
        for version in cleared:
            catalog.versions.update(version, damaged=0)
        _clear_chunks(store)
    if not catalog.get(MISSED_A_PART):
        return cleared | {version.id for version in catalog.versions.among(sound) if not version.damaged}
    if record:
        with catalog.write() as tx:
            for version in sound:
                catalog.versions.update(version, damaged=0)
            tx.set(MISSED_A_PART, not catalog.chunks.parts.is_whole())
    return cleared | sound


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


def _is_untouched(store: Store, run: bytes) -> bool:
    """Whether no name in a run's directory has come or gone since healing last set something aside there."""
    directory, generations = store.catalog.tree.resolve(run), store.catalog.generations.in_run(run)
    healed_at = max(
        g.state_at for g in generations if g.state is State.QUARANTINED and not g.info.rolled_back
    )
    return directory is not None and directory.mtime / 1e9 <= healed_at + _SAME_HEALING_SECONDS


def _bring_back(store: Store, generation: Generation, tell: Notify, *, is_idle: bool, dry_run: bool) -> bool:
    """Put a checkpoint back, unless it could get in the way of a job or of a decision to start again.

    It becomes the one to resume from only if its run `is_idle`, and has had no save since. Otherwise it may
    only join the older checkpoints of the same experiment.
    """
    catalog, path = store.catalog, generation.path
    shown = [g for g in catalog.generations.in_run(generation.run) if g.visible]
    there = [g for g in shown if g.path == path]
    series = [g for g in shown if g.info.series == generation.info.series or g in there]
    is_last = is_idle and all(g.mtime < generation.mtime and not g.info.writing for g in series)
    is_older = generation not in ranking.newest([generation, *series]) and any(
        g.mtime / 1e9 < generation.state_at for g in series
    )
    is_free = catalog.tree.resolve(path) is None
    if not ((is_last and (is_free or any(g.whole for g in there))) or (is_older and is_free)):
        tell(f"{show(path)} was set aside and has proved sound. `ckptfs undelete` brings it back.")
        return False
    if not dry_run:
        copies = moving.spare_copies(store, generation)
        with catalog.write():
            for stand_in in there:
                moving.take_out(store, stand_in, State.DELETED)
            moving.put_back(store, replace(generation, state=State.DELETED), copies, path)
            if is_last:
                moving.restore_pointers(store, generation)
    tell(f"{'Would bring' if dry_run else 'Brought'} back {show(path)}, whose data has proved sound.")
    return True
