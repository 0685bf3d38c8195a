"""Find the checkpoints that no policy may delete, and say why."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptfs.catalog.garbage import Garbage
from ckptfs.model import Inode, join, lineage, show
from ckptfs.repository.generation import Generation, State
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving, ranking
from ckptfs_lifecycle.checkpoints.finding import listing
from ckptfs_lifecycle.checkpoints.pointing import Links, pointers_in, reached_by
from ckptfs_lifecycle.layouts import Node
from ckptfs_lifecycle.layouts.contents import is_optimizer, json_object
from ckptfs_lifecycle.layouts.frameworks import ray
from ckptfs_lifecycle.layouts.pointer_files import may_be_text_pointer
from ckptfs_lifecycle.publish.open_files import still_open
from ckptfs_lifecycle.retention.shrinking import larger_before

_RUN_STATE = b"trainer_state.json"


def links_in(store: Store) -> Links:
    catalog = store.catalog
    with catalog.read():
        found = Garbage(catalog).symlinks()
        return reached_by({path: target for inode, target in found for path in catalog.tree.paths(inode)})


def pointer_candidates(store: Store, run: bytes) -> dict[bytes, tuple[int | None, bytes | None]]:
    """List a run's possible pointers. This is cheap enough to repeat in the transaction that deletes."""

    def may_point(name: bytes, inode: Inode) -> bool:
        return stat.S_ISLNK(inode.mode) or (inode.is_file and may_be_text_pointer(name, inode.size))

    tree = store.catalog.tree
    directory = tree.resolve(run)
    children = tree.children(directory.id) if directory else []
    return {name: (inode.version, inode.target) for _, name, inode in children if may_point(name, inode)}


def protections(
    store: Store, contents: Contents, run: bytes, shown: Sequence[Generation], links: Links
) -> dict[bytes, tuple[str, ...]]:
    """Return the reasons to keep each of a run's visible generations, by path."""
    catalog, reasons = store.catalog, defaultdict[bytes, list[str]](list)
    for pointer in pointers_in(store, contents, run):
        name = show(join(run, os.fsencode(pointer.name)))
        reasons[join(run, os.fsencode(pointer.target))].append(f"named by {name}")
    if snapshot := _file(store, contents, path := join(run, ray.SNAPSHOT.encode())):
        for name in ray.listed(snapshot):
            reasons[join(run, os.fsencode(name))].append(f"named by {show(path)}")
    best = _best_of_run(store, contents, run)
    good_by_series, known = [], catalog.generations.in_run(run)
    for series in ranking.in_series(g for g in shown if g.run == run):
        good_by_series.append(good := [g for g in series if ranking.is_good(catalog, g, known)])
        durable = ranking.newest_durable(catalog, good)
        for g in durable:
            reasons[g.path].append("newest durable")
        for g in ranking.newest(good):
            reasons[g.path].append("newest good")
        for g in ranking.newest(g for g in good if any(map(is_optimizer, g.evidence.wrote)))[-1:]:
            reasons[g.path] += [] if reasons[g.path] else ["newest saved with an optimizer"]
        heads = list({g.id: g for g in durable + ranking.newest(good)}.values())
        for g, smaller in larger_before(catalog.versions, good, heads):
            reasons[g.path].append(f"larger than {show(smaller.path)}")
        # Each save names the best so far, often itself. Only the saves that a job could resume from count.
        best += [name for g in heads + ranking.newest(series) for name in g.info.best]
    for name in best:
        reasons[join(run, os.fsencode(name))].append("best model")
    for g, partner in _still_paired(good_by_series):
        reasons[g.path].append(f"saved with {show(partner.path)}")
    open_under = {above for path in still_open(store) for above in lineage(path)}
    for g in shown:
        saving = g.path in open_under or _in_progress(store, g)
        reasons[g.path] += ["pinned"] * _is_pinned(store, g) + ["being saved"] * saving
        reasons[g.path] += [f"named by {show(link)}" for link in links.get(g.path, ())[:3]]
    return {g.path: tuple(dict.fromkeys(reasons[g.path])) for g in shown}


def _still_paired(good_by_series: Sequence[Sequence[Generation]]) -> Iterator[tuple[Generation, Generation]]:
    """Pair each series' second newest save with the newest of another series that is still at that step.

    `netG-N.pt` and `netD-N.pt` may be of no use without each other, although no name says so.
    """
    counted = ([g for g in good if g.info.step is not None and g.has_step_name] for good in good_by_series)
    ordered = [sorted(series, key=ranking.by_step) for series in counted if series]
    heads = {series[-1].info.step: series[-1] for series in ordered}
    for *_, before, last in (series for series in ordered if len(series) > 1):
        if before.info.step != last.info.step and (partner := heads.get(before.info.step)):
            yield before, partner


def _is_pinned(store: Store, generation: Generation) -> bool:
    """Whether the save is pinned, or is an edited form of a pinned save."""
    now = generation.versions().items()
    pins = (g for g in store.catalog.generations.at(generation.path) if g.info.pinned)
    return generation.info.pinned or any(not now.isdisjoint(g.versions().items()) for g in pins)


def _file(store: Store, contents: Contents, path: bytes) -> Node | None:
    inode = store.catalog.tree.resolve(path)
    return listing(store, contents, {b"": inode.entry()})[""] if inode and inode.version else None


def _best_of_run(store: Store, contents: Contents, run: bytes) -> list[str]:
    """Read the best checkpoint from the state that Hugging Face's `save_state` writes into the run."""
    state = json_object(_file(store, contents, join(run, _RUN_STATE))) or {}
    best = state.get("best_model_checkpoint")
    return [os.path.basename(best.rstrip("/"))] if isinstance(best, str) and best.isprintable() else []


def _in_progress(store: Store, generation: Generation) -> bool:
    fresh = time.time() - generation.changed_at < store.settings.settle_time
    return generation.info.writing or generation.info.staging or (generation.state is State.PARTIAL and fresh)


def require_same_pointers(store: Store, run: bytes, before: object) -> None:
    if pointer_candidates(store, run) != before:
        raise moving.Changed("A pointer has just changed.")
