"""Turn a run's generations into what a policy decides on: series of candidates."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from ckptfs.formats import find_tensors
from ckptfs.repository.generation import Generation
from ckptfs.repository.judgement import Verdict
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.finding import found_of, listing
from ckptfs_lifecycle.checkpoints.policy import Candidate
from ckptfs_lifecycle.checkpoints.saves import is_loose
from ckptfs_lifecycle.layouts import Layouts, names
from ckptfs_lifecycle.retention import steps


def as_configured(layouts: Layouts, generation: Generation) -> Generation:
    """Give it the series and step that the user's layouts give it now. One may be newer than the save."""
    found = layouts.described(os.fsdecode(generation.path), not is_loose(generation))
    if found is None:
        return generation
    step = generation.info.step if found.step is None else found.step
    return replace(generation, info=replace(generation.info, series=found.series, step=step))


def series_of(
    store: Store, run: bytes, shown: Sequence[Generation], protected: Mapping[bytes, tuple[str, ...]]
) -> list[list[Candidate]]:
    layouts, series = Layouts(store.settings.layouts), defaultdict[Hashable, list[Candidate]](list)
    known = [*shown, *_gone(store, run)]
    settings, whole = steps.settings({g.name for g in known}), {g.path for g in known if g.whole}
    for g in shown:
        info, good = g.info, ranking.is_good(store.catalog, g, known)
        series[info.series, *settings.get(g.name, ())].append(
            Candidate(
                *(os.fsdecode(g.path), info.step, g.saved_at / 1e9, info.size, info.metrics, good),
                protected=protected[g.path],
                weights_only=g.run != run,
                may_be_good=not g.whole and (g.path in whole or _may_load(g)),
                save=_save_of(layouts, g),
            )
        )
    return list(series.values())


def unsure(store: Store, contents: Contents, run: bytes, shown: Sequence[Generation]) -> list[Generation]:
    """Return those of a run's visible generations whose names may count something other than steps."""
    layouts, known = Layouts(store.settings.layouts), defaultdict[str, list[Generation]](list)
    for g in (*_gone(store, run), *shown):
        # DeepSpeed's tags are one series whatever their names, and record their steps.
        if g.info.layout != "deepspeed" and not layouts.described(os.fsdecode(g.path), not is_loose(g)):
            known[g.info.series].append(g)
    found: list[Generation] = []
    for series in known.values():
        visible = {g.name: g for g in series if g.visible}

        def records_step(name: str, visible: Mapping[str, Generation] = visible) -> bool:
            g = visible.get(name)
            named = g and found_of(g)._replace(step=names.parse(name).step)
            return bool(
                g and named and layouts.inspect(named, listing(store, contents, g.files)).records_step
            )

        def tensor_names(name: str, visible: Mapping[str, Generation] = visible) -> list[str]:
            file = listing(store, contents, visible[name].files)[""] if name in visible else None
            return [tensor.name for tensor in find_tensors(file.read, file.size)] if file else []

        if visible and not steps.counts_steps([_saved(g) for g in series], records_step, tensor_names):
            found += visible.values()
    return found


def _gone(store: Store, run: bytes) -> list[Generation]:
    history = ranking.in_history(ranking.checkpoints(store.catalog.generations.in_run(run)))
    return [g for g in history if not g.visible]


def _may_load(generation: Generation) -> bool:
    """Whether what is wrong with it is unproved, or is how a job that ended well meant to leave it."""
    evidence = generation.evidence
    return evidence.verdict is Verdict.UNCONFIRMED or evidence.ending.is_good


def _saved(g: Generation) -> steps.Saved:
    files = g.evidence.files.values()
    jobs, pids = frozenset(file.job for file in files), frozenset(file.pid for file in files)
    return steps.Saved(g.name, is_loose(g), g.saved_at / 1e9, g.info.size, jobs, pids)


def _save_of(layouts: Layouts, generation: Generation) -> Hashable:
    """Return what the loose files of one save have in common, or None for a directory.

    Names alone decide, whoever wrote the files, since keeping too much together does no harm.
    """
    if not is_loose(generation):
        return None
    name = generation.name
    key, step = names.family(name).key, names.parse(name).step
    if layouts.described(os.fsdecode(generation.path), False) and generation.info.step is not None:
        return steps.shape(key), generation.info.step
    # A second number with no word before it may be a rank, as in ckpt_1000_3.pt.
    return key if step is None else (re.sub(r"(^|-)\d+", "", key), step)
